# A template edit drifts 20 nodes, half of them empty, and the Drifted budget is 1. The empty ones do not queue behind
# the roll, nor wait out consolidateAfter: they go at once under the Empty budget.
#   nodesmith simulate -f examples/failures/5-empty-behind-drift.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: 5-empty-behind-drift
spec:
  duration: 30m
  nodes:
    - {name: used, nodePool: default, instanceType: m6i.large, count: 10, pods: {deployment/worker: 1}}
    - {name: empty, nodePool: default, instanceType: m6i.large, count: 10}
  steps:
    - at: 1m
      patch: {target: nodepool/default, merge: {spec: {template: {metadata: {labels: {image: v2}}}}}}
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
    consolidateAfter: Never
    budgets:
      - {nodes: "1", reasons: [Drifted]}
      - {nodes: "10", reasons: [Empty]}
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.large]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 10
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
            requests: {cpu: 1500m, memory: 256Mi}
