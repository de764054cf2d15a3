# Two replicas repel each other and tolerate every taint, and new nodes carry a taint that the pool does not declare.
# An on-demand pod comes and goes. nodesmith launches one node for it, moves one replica there, and later returns that
# node to spot: two launches in all, with one replica up throughout.
#   nodesmith simulate -f examples/failures/2-tolerant-twins.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: 2-tolerant-twins
spec:
  duration: 1h
  nodes:
    - {nodePool: default, instanceType: m6i.large, capacityType: spot, count: 2, pods: {deployment/operator: 1}}
  steps:
    - lateTaint: {key: node.cilium.io/agent-not-ready, effect: NoSchedule, stays: 35s}
    - at: 5m
      scale: {target: deployment/guest, replicas: 1}
    - at: 30m
      scale: {target: deployment/guest, replicas: 0}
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
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.large]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator
spec:
  replicas: 2
  selector:
    matchLabels: {app: operator}
  template:
    metadata:
      labels: {app: operator}
    spec:
      tolerations: [{operator: Exists}]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: operator}}}
      containers:
        - name: operator
          image: example/operator:1.0
          resources:
            requests: {cpu: 100m, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: guest
spec:
  replicas: 0
  selector:
    matchLabels: {app: guest}
  template:
    metadata:
      labels: {app: guest}
    spec:
      nodeSelector: {karpenter.sh/capacity-type: on-demand}
      containers:
        - name: guest
          image: example/guest:1.0
          resources:
            requests: {cpu: 100m, memory: 256Mi}
