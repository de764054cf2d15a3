# A cluster that starts with more nodes than it needs. It stands alone:
#   nodesmith simulate -f examples/scenarios/half-empty.yaml
apiVersion: nodesmith.dev/v1alpha1
kind: Scenario
metadata:
  name: half-empty
spec:
  duration: 30m
  nodes:
    - nodePool: default
      instanceType: m6i.2xlarge
      zone: us-east-1a
      count: 3
      pods: {deployment/api: 2}
    - name: spare
      nodePool: default
      instanceType: m6i.xlarge
      zone: us-east-1b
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
    consolidateAfter: 1m
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 6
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
            requests: {cpu: 1, memory: 2Gi}
