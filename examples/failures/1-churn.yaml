# Pods of 2, 3 and 3 CPU fit into holes of 2.8 and 6.8, but only if the large ones go first. Evicted together, one is
# stranded and a node is bought back. nodesmith evicts them in two waves, and buys nothing.
#   nodesmith simulate -f examples/failures/1-churn.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: 1-churn
spec:
  duration: 30m
  nodes:
    - {name: full, nodePool: default, instanceType: m6i.4xlarge, pods: {deployment/database: 1}}
    - {name: half, nodePool: default, instanceType: m6i.4xlarge, pods: {deployment/search: 1}}
    - {name: spare, nodePool: default, instanceType: m6i.4xlarge, pods: {deployment/api: 1, deployment/worker: 2}}
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: default
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  disruption:
    consolidateAfter: 30s
    budgets: [{nodes: 100%}]
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.4xlarge]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: database
spec:
  replicas: 1
  selector:
    matchLabels: {app: database}
  template:
    metadata:
      labels: {app: database}
    spec:
      containers:
        - name: database
          image: example/database:1.0
          resources:
            requests: {cpu: 13090m, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: search
spec:
  replicas: 1
  selector:
    matchLabels: {app: search}
  template:
    metadata:
      labels: {app: search}
    spec:
      containers:
        - name: search
          image: example/search:1.0
          resources:
            requests: {cpu: 9090m, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 1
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
            requests: {cpu: 2, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: worker
          image: example/worker:1.0
          resources:
            requests: {cpu: 3, memory: 256Mi}
