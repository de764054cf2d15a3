# Two nodes that other autoscalers keep for ever. `spare` is empty, but a pod that its PDB will never release sits on a
# deleted node and seems to need it. `busy` is nearly idle, but a small pod comes or goes every minute. nodesmith
# removes the first and replaces the second with a small node.
#   nodesmith simulate -f examples/failures/3-false-pins.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: 3-false-pins
spec:
  duration: 30m
  nodes:
    - {name: old, nodePool: default, instanceType: m6i.large, zone: us-east-1a, pods: {deployment/ledger: 1}}
    - {name: spare, nodePool: default, instanceType: m6i.16xlarge, zone: us-east-1a}
    - {name: busy, nodePool: default, instanceType: m6i.16xlarge, zone: us-east-1b, pods: {deployment/web: 2}}
  steps:
    - delete: {target: node/old}
    - every: 1m
      scale: {target: deployment/blip, replicas: [1, 0]}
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
    consolidateAfter: 90s
    budgets: [{nodes: 100%}]
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.large, m6i.16xlarge]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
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
      nodeSelector: {topology.kubernetes.io/zone: us-east-1a}
      containers:
        - name: ledger
          image: example/ledger:1.0
          resources:
            requests: {cpu: 1, memory: 256Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ledger
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: ledger}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: us-east-1b}
      containers:
        - name: web
          image: example/web:1.0
          resources:
            requests: {cpu: 250m, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: blip
spec:
  replicas: 0
  selector:
    matchLabels: {app: blip}
  template:
    metadata:
      labels: {app: blip}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: us-east-1b}
      containers:
        - name: blip
          image: example/blip:1.0
          resources:
            requests: {cpu: 100m, memory: 256Mi}
