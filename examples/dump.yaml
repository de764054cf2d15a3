# A small cluster on EKS for `nodesmith plan` and `nodesmith explain`: made up, and cut down to the fields that matter.
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: default}
spec:
  role: KarpenterNodeRole-shop
  amiSelectorTerms:
  - {alias: al2023@v20260710}
  subnetSelectorTerms:
  - tags: {karpenter.sh/discovery: shop}
  securityGroupSelectorTerms:
  - tags: {karpenter.sh/discovery: shop}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: general}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      expireAfter: Never
      requirements:
      - key: karpenter.sh/capacity-type
        operator: In
        values: [on-demand]
      - key: karpenter.k8s.aws/instance-family
        operator: In
        values: [c6i, m6i, r6i]
  disruption:
    consolidateAfter: 5m
    budgets:
    - {nodes: '2'}
    - nodes: '0'
      reasons: [Drifted]
      schedule: 0 18 * * *
      duration: 4h
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: search}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      expireAfter: Never
      requirements:
      - key: karpenter.sh/capacity-type
        operator: In
        values: [on-demand]
      - key: node.kubernetes.io/instance-type
        operator: In
        values: [m6i.4xlarge]
      taints:
      - {key: search, effect: NoSchedule}
  disruption:
    consolidateAfter: 5m
    budgets:
    - {nodes: '1'}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: batch}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      expireAfter: Never
      requirements:
      - key: karpenter.sh/capacity-type
        operator: In
        values: [spot]
      - key: karpenter.k8s.aws/instance-family
        operator: In
        values: [c6i, m6i]
      taints:
      - {key: batch, effect: NoSchedule}
  disruption:
    consolidationPolicy: WhenEmpty
    consolidateAfter: 1m
    budgets:
    - {nodes: 50%}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: log-agent, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: log-agent}
  template:
    metadata:
      labels: {app: log-agent}
    spec:
      containers:
      - name: main
        image: log-agent
        resources:
          requests: {cpu: 150m, memory: 200Mi}
      tolerations:
      - {operator: Exists}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: postgres, namespace: shop}
spec:
  selector:
    matchLabels: {app: postgres}
  minAvailable: 1
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: shop}
spec:
  selector:
    matchLabels: {app: web}
  maxUnavailable: 1
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: general-d8m2x
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: r6i.4xlarge, karpenter.k8s.aws/instance-family: r6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [r6i.4xlarge]
status:
  nodeName: general-d8m2x
  providerID: aws:///us-east-1a/i-00000000000000000
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: general-d8m2x
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: r6i.4xlarge, karpenter.k8s.aws/instance-family: r6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: general-d8m2x, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec: {providerID: 'aws:///us-east-1a/i-00000000000000000'}
status:
  capacity: {cpu: '16', memory: 121241Mi, pods: '234'}
  allocatable: {cpu: 15890m, memory: 118312Mi, pods: '234'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: general-k4t7q
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.xlarge]
status:
  nodeName: general-k4t7q
  providerID: aws:///us-east-1b/i-00000000000000002
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: general-k4t7q
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: general-k4t7q, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec: {providerID: 'aws:///us-east-1b/i-00000000000000002'}
status:
  capacity: {cpu: '4', memory: 15155Mi, pods: '58'}
  allocatable: {cpu: 3920m, memory: 14162Mi, pods: '58'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: general-2xw9c
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.2xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1c, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.2xlarge]
status:
  nodeName: general-2xw9c
  providerID: aws:///us-east-1c/i-00000000000000004
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: general-2xw9c
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.2xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1c, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: general-2xw9c, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec: {providerID: 'aws:///us-east-1c/i-00000000000000004'}
status:
  capacity: {cpu: '8', memory: 30310Mi, pods: '58'}
  allocatable: {cpu: 7910m, memory: 29317Mi, pods: '58'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: general-p5hzn
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.2xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.2xlarge]
status:
  nodeName: general-p5hzn
  providerID: aws:///us-east-1b/i-00000000000000006
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: general-p5hzn
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: m6i.2xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: general-p5hzn, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec: {providerID: 'aws:///us-east-1b/i-00000000000000006'}
status:
  capacity: {cpu: '8', memory: 30310Mi, pods: '58'}
  allocatable: {cpu: 7910m, memory: 29317Mi, pods: '58'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: general-v7r4j
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: c6i.2xlarge, karpenter.k8s.aws/instance-family: c6i,
    topology.kubernetes.io/zone: us-east-1c, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [c6i.2xlarge]
status:
  nodeName: general-v7r4j
  providerID: aws:///us-east-1c/i-00000000000000008
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: general-v7r4j
  labels: {karpenter.sh/nodepool: general, node.kubernetes.io/instance-type: c6i.2xlarge, karpenter.k8s.aws/instance-family: c6i,
    topology.kubernetes.io/zone: us-east-1c, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: general-v7r4j, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec: {providerID: 'aws:///us-east-1c/i-00000000000000008'}
status:
  capacity: {cpu: '8', memory: 15155Mi, pods: '58'}
  allocatable: {cpu: 7910m, memory: 14162Mi, pods: '58'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: search-b6n8s
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.4xlarge]
  taints:
  - {key: search, effect: NoSchedule}
status:
  nodeName: search-b6n8s
  providerID: aws:///us-east-1a/i-0000000000000000a
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: search-b6n8s
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: search-b6n8s, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec:
  providerID: aws:///us-east-1a/i-0000000000000000a
  taints:
  - {key: search, effect: NoSchedule}
status:
  capacity: {cpu: '16', memory: 60620Mi, pods: '234'}
  allocatable: {cpu: 15890m, memory: 57691Mi, pods: '234'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: search-f2j5w
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.4xlarge]
  taints:
  - {key: search, effect: NoSchedule}
status:
  nodeName: search-f2j5w
  providerID: aws:///us-east-1a/i-0000000000000000c
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: search-f2j5w
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: search-f2j5w, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec:
  providerID: aws:///us-east-1a/i-0000000000000000c
  taints:
  - {key: search, effect: NoSchedule}
status:
  capacity: {cpu: '16', memory: 60620Mi, pods: '234'}
  allocatable: {cpu: 15890m, memory: 57691Mi, pods: '234'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: search-t9c3l
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [m6i.4xlarge]
  taints:
  - {key: search, effect: NoSchedule}
status:
  nodeName: search-t9c3l
  providerID: aws:///us-east-1a/i-0000000000000000e
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: search-t9c3l
  labels: {karpenter.sh/nodepool: search, node.kubernetes.io/instance-type: m6i.4xlarge, karpenter.k8s.aws/instance-family: m6i,
    topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: search-t9c3l, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec:
  providerID: aws:///us-east-1a/i-0000000000000000e
  taints:
  - {key: search, effect: NoSchedule}
status:
  capacity: {cpu: '16', memory: 60620Mi, pods: '234'}
  allocatable: {cpu: 15890m, memory: 57691Mi, pods: '234'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: batch-x4g6d
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {karpenter.sh/nodepool: batch, node.kubernetes.io/instance-type: c6i.4xlarge, karpenter.k8s.aws/instance-family: c6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: spot, kubernetes.io/arch: amd64, kubernetes.io/os: linux}
spec:
  nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
  expireAfter: Never
  requirements:
  - key: node.kubernetes.io/instance-type
    operator: In
    values: [c6i.4xlarge]
  taints:
  - {key: batch, effect: NoSchedule}
status:
  nodeName: batch-x4g6d
  providerID: aws:///us-east-1b/i-00000000000000010
  lastPodEventTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Launched, status: 'True'}
  - {type: Registered, status: 'True'}
  - {type: Initialized, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: batch-x4g6d
  labels: {karpenter.sh/nodepool: batch, node.kubernetes.io/instance-type: c6i.4xlarge, karpenter.k8s.aws/instance-family: c6i,
    topology.kubernetes.io/zone: us-east-1b, karpenter.sh/capacity-type: spot, kubernetes.io/arch: amd64, kubernetes.io/os: linux,
    kubernetes.io/hostname: batch-x4g6d, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
spec:
  providerID: aws:///us-east-1b/i-00000000000000010
  taints:
  - {key: batch, effect: NoSchedule}
status:
  capacity: {cpu: '16', memory: 30310Mi, pods: '234'}
  allocatable: {cpu: 15890m, memory: 27381Mi, pods: '234'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: postgres-0
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: postgres}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: postgres, uid: postgres, controller: true}
spec:
  nodeName: general-d8m2x
  containers:
  - name: postgres
    image: postgres
    resources:
      requests: {cpu: '2', memory: 12Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: export-q2x7m
  namespace: shop
  creationTimestamp: '2026-08-10T11:30:00Z'
  labels: {app: export}
  annotations: {karpenter.sh/do-not-disrupt: 6h}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: export, uid: export, controller: true}
spec:
  nodeName: general-d8m2x
  containers:
  - name: export
    image: export
    resources:
      requests: {cpu: 500m, memory: 1Gi}
status:
  phase: Running
  startTime: '2026-08-10T11:30:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: debug
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: debug}
spec:
  nodeName: general-k4t7q
  containers:
  - name: debug
    image: debug
    resources:
      requests: {cpu: 100m, memory: 128Mi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6d5f8-h7k2p
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: web, pod-template-hash: 6d5f8}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: web-6d5f8, uid: web-6d5f8, controller: true}
spec:
  nodeName: general-k4t7q
  containers:
  - name: web
    image: web
    resources:
      requests: {cpu: '1', memory: 2Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6d5f8-m3v9t
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: web, pod-template-hash: 6d5f8}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: web-6d5f8, uid: web-6d5f8, controller: true}
spec:
  nodeName: general-p5hzn
  containers:
  - name: web
    image: web
    resources:
      requests: {cpu: '1', memory: 2Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6d5f8-w8d4c
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: web, pod-template-hash: 6d5f8}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: web-6d5f8, uid: web-6d5f8, controller: true}
spec:
  nodeName: general-v7r4j
  containers:
  - name: web
    image: web
    resources:
      requests: {cpu: '1', memory: 2Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: api-7c9b4-b5n6r
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: api, pod-template-hash: 7c9b4}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: api-7c9b4, uid: api-7c9b4, controller: true}
spec:
  nodeName: general-p5hzn
  containers:
  - name: api
    image: api
    resources:
      requests: {cpu: 1500m, memory: 3Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: api-7c9b4-z4l8g
  namespace: shop
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: api, pod-template-hash: 7c9b4}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: api-7c9b4, uid: api-7c9b4, controller: true}
spec:
  nodeName: general-v7r4j
  containers:
  - name: api
    image: api
    resources:
      requests: {cpu: 1500m, memory: 3Gi}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: index-0
  namespace: search
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: index}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: index, uid: index, controller: true}
spec:
  nodeName: search-b6n8s
  containers:
  - name: index
    image: index
    resources:
      requests: {cpu: '13', memory: 40Gi}
  nodeSelector: {karpenter.sh/nodepool: search}
  tolerations:
  - {key: search, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: ranker-0
  namespace: search
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: ranker}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: ranker, uid: ranker, controller: true}
spec:
  nodeName: search-f2j5w
  containers:
  - name: ranker
    image: ranker
    resources:
      requests: {cpu: '9', memory: 24Gi}
  nodeSelector: {karpenter.sh/nodepool: search}
  tolerations:
  - {key: search, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: query-5b8d7-c2f7n
  namespace: search
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: query, pod-template-hash: 5b8d7}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: query-5b8d7, uid: query-5b8d7, controller: true}
spec:
  nodeName: search-t9c3l
  containers:
  - name: query
    image: query
    resources:
      requests: {cpu: '3', memory: 6Gi}
  nodeSelector: {karpenter.sh/nodepool: search}
  tolerations:
  - {key: search, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: query-5b8d7-r9t5x
  namespace: search
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: query, pod-template-hash: 5b8d7}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: query-5b8d7, uid: query-5b8d7, controller: true}
spec:
  nodeName: search-t9c3l
  containers:
  - name: query
    image: query
    resources:
      requests: {cpu: '3', memory: 6Gi}
  nodeSelector: {karpenter.sh/nodepool: search}
  tolerations:
  - {key: search, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: suggest-84c6f-j6w2k
  namespace: search
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: suggest, pod-template-hash: 84c6f}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: suggest-84c6f, uid: suggest-84c6f, controller: true}
spec:
  nodeName: search-t9c3l
  containers:
  - name: suggest
    image: suggest
    resources:
      requests: {cpu: '2', memory: 4Gi}
  nodeSelector: {karpenter.sh/nodepool: search}
  tolerations:
  - {key: search, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: resize-g5p8v
  namespace: ml
  creationTimestamp: '2026-08-02T08:00:00Z'
  labels: {app: resize}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: resize, uid: resize, controller: true}
spec:
  nodeName: batch-x4g6d
  containers:
  - name: resize
    image: resize
    resources:
      requests: {cpu: '2', memory: 2Gi}
  nodeSelector: {karpenter.sh/nodepool: batch}
  tolerations:
  - {key: batch, operator: Exists}
status:
  phase: Running
  startTime: '2026-08-02T08:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: encode-d7s3b
  namespace: ml
  creationTimestamp: '2026-08-10T14:00:00Z'
  labels: {app: encode}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: encode, uid: encode, controller: true}
spec:
  containers:
  - name: encode
    image: encode
    resources:
      requests: {cpu: '14', memory: 16Gi}
  nodeSelector: {karpenter.sh/nodepool: batch}
  tolerations:
  - {key: batch, operator: Exists}
status:
  phase: Pending
  conditions:
  - {type: PodScheduled, status: 'False', reason: Unschedulable}
---
apiVersion: v1
kind: Pod
metadata:
  name: encode-n2m6h
  namespace: ml
  creationTimestamp: '2026-08-10T14:00:00Z'
  labels: {app: encode}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: encode, uid: encode, controller: true}
spec:
  containers:
  - name: encode
    image: encode
    resources:
      requests: {cpu: '14', memory: 16Gi}
  nodeSelector: {karpenter.sh/nodepool: batch}
  tolerations:
  - {key: batch, operator: Exists}
status:
  phase: Pending
  conditions:
  - {type: PodScheduled, status: 'False', reason: Unschedulable}
---
apiVersion: v1
kind: Pod
metadata:
  name: trainer-0
  namespace: ml
  creationTimestamp: '2026-08-10T14:00:00Z'
  labels: {app: trainer}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: trainer, uid: trainer, controller: true}
spec:
  containers:
  - name: trainer
    image: trainer
    resources:
      requests: {cpu: '4', memory: 16Gi, nvidia.com/gpu: '1'}
      limits: {nvidia.com/gpu: '1'}
status:
  phase: Pending
  conditions:
  - {type: PodScheduled, status: 'False', reason: Unschedulable}
---
apiVersion: batch/v1
kind: Job
metadata: {name: export, namespace: shop, uid: export, creationTimestamp: '2026-08-02T08:00:00Z'}
spec:
  parallelism: 1
  completions: 1
  template:
    metadata:
      labels: {app: export}
    spec:
      restartPolicy: Never
      containers:
      - name: export
        image: export
        resources:
          requests: {cpu: 500m, memory: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata: {name: resize, namespace: ml, uid: resize, creationTimestamp: '2026-08-02T08:00:00Z'}
spec:
  parallelism: 1
  completions: 1
  template:
    metadata:
      labels: {app: resize}
    spec:
      restartPolicy: Never
      containers:
      - name: resize
        image: resize
        resources:
          requests: {cpu: '2', memory: 2Gi}
      nodeSelector: {karpenter.sh/nodepool: batch}
      tolerations:
      - {key: batch, operator: Exists}
---
apiVersion: batch/v1
kind: Job
metadata: {name: encode, namespace: ml, uid: encode, creationTimestamp: '2026-08-02T08:00:00Z'}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {app: encode}
    spec:
      restartPolicy: Never
      containers:
      - name: encode
        image: encode
        resources:
          requests: {cpu: '14', memory: 16Gi}
      nodeSelector: {karpenter.sh/nodepool: batch}
      tolerations:
      - {key: batch, operator: Exists}
