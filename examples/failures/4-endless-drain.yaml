# The first evicted pod's successor cannot pull its image, so the PDB never releases the second. After `drain-timeout`
# nodesmith returns the node to service with its healthy replica. `locked` has a PDB that allows nothing, so its drain
# is never started.
#   nodesmith simulate -f examples/failures/4-endless-drain.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: 4-endless-drain
spec:
  duration: 30m
  nodes:
    - {name: source, nodePool: default, instanceType: m6i.xlarge, pods: {deployment/api: 2}}
    - {name: locked, nodePool: default, instanceType: m6i.xlarge, pods: {deployment/ledger: 1}}
    - name: target
      nodePool: default
      instanceType: m6i.xlarge
      annotations: {karpenter.sh/do-not-disrupt: "true"}
  steps:
    - breakImage: {image: "example/api:1.0"}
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
  annotations: {nodesmith.dev/drain-timeout: 5m}
spec:
  disruption:
    consolidateAfter: 30s
    budgets: [{nodes: 100%}]
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.xlarge]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 2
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
            requests: {cpu: 500m, memory: 256Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ledger
spec:
  replicas: 1
  selector:
    matchLabels: {app: ledger}
  template:
    metadata:
      labels: {app: ledger}
    spec:
      containers:
        - name: ledger
          image: example/ledger:1.0
          resources:
            requests: {cpu: 500m, memory: 256Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ledger
spec:
  maxUnavailable: 0
  selector:
    matchLabels: {app: ledger}
