# What runs on every node.
apiVersion: v1
kind: Namespace
metadata:
  name: monitoring
---
# Without a priority, waiting pods could take a new node's room before its agents arrive.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: node-agent
value: 1000000
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: log-shipper
  namespace: monitoring
spec:
  selector:
    matchLabels: {app: log-shipper}
  template:
    metadata:
      labels: {app: log-shipper}
    spec:
      priorityClassName: node-agent
      tolerations:
        - {key: shop.example/steady, operator: Exists}
      containers:
        - name: log-shipper
          image: monitoring.example/log-shipper:1.0
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-metrics
  namespace: monitoring
spec:
  selector:
    matchLabels: {app: node-metrics}
  template:
    metadata:
      labels: {app: node-metrics}
    spec:
      priorityClassName: node-agent
      tolerations:
        - {key: shop.example/steady, operator: Exists}
      containers:
        - name: node-metrics
          image: monitoring.example/node-metrics:1.0
          ports:
            - {containerPort: 9100, hostPort: 9100}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
