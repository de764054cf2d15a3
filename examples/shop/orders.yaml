# On steady nodes, even across zones, with a sidecar.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: checkout
  namespace: shop
spec:
  replicas: 3
  selector:
    matchLabels: {app: checkout}
  template:
    metadata:
      labels: {app: checkout}
    spec:
      nodeSelector:
        karpenter.sh/nodepool: steady
      tolerations:
        - {key: shop.example/steady, operator: Exists}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: checkout}
      initContainers:
        - name: proxy
          image: shop.example/proxy:1.0
          restartPolicy: Always
          resources:
            requests: {cpu: 100m, memory: 128Mi}
      containers:
        - name: checkout
          image: shop.example/checkout:1.0
          resources:
            requests: {cpu: 500m, memory: 768Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: checkout
  namespace: shop
spec:
  minAvailable: 2
  selector:
    matchLabels: {app: checkout}
---
# Queue consumers, which can run anywhere.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fulfilment
  namespace: shop
spec:
  replicas: 8
  selector:
    matchLabels: {app: fulfilment}
  template:
    metadata:
      labels: {app: fulfilment}
    spec:
      containers:
        - name: fulfilment
          image: shop.example/fulfilment:1.0
          resources:
            requests: {cpu: 300m, memory: 384Mi}
---
# One replica to a zone, each with a disk of the default storage class.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orders-db
  namespace: shop
spec:
  replicas: 3
  serviceName: orders-db
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: orders-db}
  template:
    metadata:
      labels: {app: orders-db}
    spec:
      nodeSelector:
        karpenter.sh/nodepool: steady
      tolerations:
        - {key: shop.example/steady, operator: Exists}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: topology.kubernetes.io/zone
              labelSelector:
                matchLabels: {app: orders-db}
      containers:
        - name: orders-db
          image: shop.example/orders-db:1.0
          resources:
            requests: {cpu: 1, memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orders-db
  namespace: shop
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: orders-db}
