# A static pool, a buffer, an overlay and a repair. It stands alone:
#   nodesmith simulate -f examples/scenarios/features.yaml \
#     --feature-gates StaticCapacity=true,CapacityBuffer=true,NodeOverlay=true,NodeRepair=true
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: features
spec:
  duration: 6h
  steps:
    - at: 10m  # the new pods take the buffer's room at once, and it is bought again
      scale: {target: deployment/api, replicas: 6}
    - at: 20m  # a discount makes another family the cheapest, and each node is replaced once that pays
      apply:
        objects:
          - apiVersion: karpenter.sh/v1alpha1
            kind: NodeOverlay
            metadata:
              name: savings-plan
            spec:
              requirements:
                - {key: karpenter.k8s.aws/instance-family, operator: In, values: [m6i]}
              priceAdjustment: -40%
    - at: 35m
      scale: {target: nodepool/system, replicas: 3}
    - at: 45m  # it is replaced 30 min later
      unhealthy: {nodePool: system, condition: KernelReady, status: "False"}
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: default
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: system
spec:
  replicas: 2
  limits: {nodes: 4}
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      taints:
        - {key: CriticalAddonsOnly, effect: NoSchedule}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6a.large]}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  disruption:
    consolidateAfter: 1m
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-family, operator: In, values: [c6a, m6i]}
---
apiVersion: autoscaling.x-k8s.io/v1beta1
kind: CapacityBuffer
metadata:
  name: api
spec:
  scalableRef: {apiGroup: apps, kind: Deployment, name: api}
  replicas: 3
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 3
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      containers:
        - name: api
          image: example/api:1.0
          resources:
            requests: {cpu: 1, memory: 1Gi}
