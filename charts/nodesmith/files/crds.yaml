apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodepools.karpenter.sh
spec:
  group: karpenter.sh
  scope: Cluster
  names:
    kind: NodePool
    listKind: NodePoolList
    singular: nodepool
    plural: nodepools
    categories:
    - karpenter
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.nodes
    schema:
      openAPIV3Schema:
        type: object
        description: The nodes that may be launched for pods, and when they may be removed.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: The pool's rules.
            properties:
              template:
                type: object
                description: The pattern for the pool's NodeClaims.
                properties:
                  metadata:
                    type: object
                    description: What the pool's claims and nodes are marked with.
                    properties:
                      labels:
                        type: object
                        description: Labels for each claim and node.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                        x-kubernetes-map-type: atomic
                        maxProperties: 100
                        x-kubernetes-validations:
                        - rule: self.all(k, k in ['karpenter.sh/capacity-type'] || !k.matches('^[^/]*karpenter[.]sh(/|$)'))
                          message: the karpenter.sh domain is reserved, apart from karpenter.sh/capacity-type
                        - rule: self.all(k, k != 'kubernetes.io/hostname')
                          message: kubernetes.io/hostname is reserved
                      annotations:
                        type: object
                        description: Annotations for each claim and node.
                        additionalProperties:
                          type: string
                        x-kubernetes-map-type: granular
                  spec:
                    type: object
                    description: What every node of the pool must be like.
                    properties:
                      nodeClassRef:
                        type: object
                        description: The node class, which holds the provider's settings.
                        properties:
                          group:
                            type: string
                            description: Its API group, with no version.
                            minLength: 1
                            pattern: ^[^/]*$
                          kind:
                            type: string
                            description: Its kind.
                            minLength: 1
                          name:
                            type: string
                            description: Its name.
                            minLength: 1
                        required:
                        - group
                        - kind
                        - name
                        x-kubernetes-validations:
                        - rule: oldSelf.group == self.group
                          message: the node class's group cannot be changed
                        - rule: oldSelf.kind == self.kind
                          message: the node class's kind cannot be changed
                      requirements:
                        type: array
                        description: Tests that the node's labels must all pass.
                        items:
                          type: object
                          description: One test of one label.
                          properties:
                            key:
                              type: string
                              description: The label to test.
                              pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                              maxLength: 316
                              x-kubernetes-validations:
                              - rule: self in ['karpenter.sh/capacity-type'] || !self.matches('^[^/]*karpenter[.]sh(/|$)')
                                message: the karpenter.sh domain is reserved, apart from karpenter.sh/capacity-type
                              - rule: self != 'kubernetes.io/hostname'
                                message: kubernetes.io/hostname is reserved
                            operator:
                              type: string
                              description: How the label is compared with the values.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              - Gt
                              - Lt
                              - Gte
                              - Lte
                            values:
                              type: array
                              description: A list for In and NotIn, or one whole number for a comparison.
                              items:
                                type: string
                              x-kubernetes-list-type: atomic
                            minValues:
                              type: integer
                              description: How many different values of the label a launch must be able to choose from.
                              minimum: 1
                              maximum: 50
                          required:
                          - key
                          - operator
                        x-kubernetes-list-type: atomic
                        maxItems: 100
                        x-kubernetes-validations:
                        - rule: self.all(r, r.operator != 'In' || (has(r.values) && size(r.values) > 0))
                          message: In needs at least one value
                        - rule: self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || (has(r.values) && size(r.values)
                            == 1 && int(r.values[0]) >= 0))
                          message: Gt, Lt, Gte and Lte take exactly one whole number, 0 or more
                        - rule: self.all(r, r.operator != 'In' || !has(r.minValues) || (has(r.values) && r.minValues <= size(r.values)))
                          message: In must list at least as many values as its minValues
                      taints:
                        type: array
                        description: Taints that the node keeps.
                        items:
                          type: object
                          description: One taint.
                          properties:
                            key:
                              type: string
                              description: The taint's key.
                              minLength: 1
                              pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                            value:
                              type: string
                              description: The taint's value.
                              pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                            effect:
                              type: string
                              description: What happens to pods that do not tolerate it.
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                            timeAdded:
                              type: string
                              description: When it was put on the node.
                              format: date-time
                          required:
                          - effect
                          - key
                        x-kubernetes-list-type: atomic
                      startupTaints:
                        type: array
                        description: Taints that an agent on the node removes. Pods need not tolerate them.
                        items:
                          type: object
                          description: One taint.
                          properties:
                            key:
                              type: string
                              description: The taint's key.
                              minLength: 1
                              pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                            value:
                              type: string
                              description: The taint's value.
                              pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                            effect:
                              type: string
                              description: What happens to pods that do not tolerate it.
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                            timeAdded:
                              type: string
                              description: When it was put on the node.
                              format: date-time
                          required:
                          - effect
                          - key
                        x-kubernetes-list-type: atomic
                      expireAfter:
                        type: string
                        description: The age at which the node is removed, or Never.
                        pattern: ^(([0-9]+[smh])+|Never)$
                        default: 720h
                      terminationGracePeriod:
                        type: string
                        description: The longest that a drain may last. Pods are then deleted despite PodDisruptionBudgets
                          and do-not-disrupt. Unset, there is no limit.
                        pattern: ^([0-9]+[smh])+$
                    required:
                    - nodeClassRef
                    - requirements
                required:
                - spec
              disruption:
                type: object
                description: When nodes may be removed.
                properties:
                  consolidateAfter:
                    type: string
                    description: How long after a pod came or went a node may be consolidated. Never keeps even empty nodes.
                    pattern: ^(([0-9]+[smh])+|Never)$
                  consolidationPolicy:
                    type: string
                    description: Which nodes may be consolidated.
                    enum:
                    - WhenEmpty
                    - WhenEmptyOrUnderutilized
                    - Balanced
                    default: WhenEmptyOrUnderutilized
                  budgets:
                    type: array
                    description: The strictest active budget applies.
                    items:
                      type: object
                      description: A limit on how many nodes may be going at once.
                      properties:
                        nodes:
                          type: string
                          description: A count, or a percentage of the pool's nodes that is rounded up.
                          pattern: ^([0-9]+|([0-9]{1,2}|100)%)$
                          default: 10%
                        reasons:
                          type: array
                          description: The kinds of disruption that it limits. Unset, it limits all.
                          items:
                            type: string
                            enum:
                            - Underutilized
                            - Empty
                            - Drifted
                          x-kubernetes-list-type: set
                          maxItems: 50
                        schedule:
                          type: string
                          description: When it becomes active, as a cron schedule in UTC. Unset, it always is.
                          pattern: ^@(annually|yearly|monthly|weekly|daily|midnight|hourly)|(.+\s){4}.+$
                        duration:
                          type: string
                          description: How long it then stays active.
                          pattern: ^([0-9]+h|([0-9]+h)?[0-9]+m)(0s)?$
                      required:
                      - nodes
                    x-kubernetes-list-type: atomic
                    maxItems: 50
                    default:
                    - nodes: 10%
                    x-kubernetes-validations:
                    - rule: self.all(b, has(b.duration) == has(b.schedule))
                      message: a budget's schedule and duration go together
                required:
                - consolidateAfter
                default:
                  consolidateAfter: 0s
              limits:
                type: object
                description: The most capacity that the pool may have in all. The key `nodes` limits their number.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
              weight:
                type: integer
                description: Heavier pools are tried first.
                format: int32
                minimum: 1
                maximum: 100
              replicas:
                type: integer
                description: 'Makes the pool static: its size no longer follows pods.'
                format: int64
                minimum: 0
            required:
            - template
            x-kubernetes-validations:
            - rule: has(oldSelf.replicas) == has(self.replicas)
              message: replicas cannot be added to or removed from an existing pool
            - rule: '!(has(self.replicas) && has(self.limits)) || size(self.limits) == (''nodes'' in self.limits ? 1 : 0)'
              message: a pool with replicas can limit only nodes
            - rule: '!(has(self.replicas) && has(self.weight))'
              message: a pool with replicas cannot have a weight
          status:
            type: object
            description: What the controller has observed.
            properties:
              conditions:
                type: array
                description: Whether the pool can launch nodes, and if not, why.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      minLength: 1
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              nodes:
                type: integer
                description: How many nodes the pool has.
                format: int64
                default: 0
              resources:
                type: object
                description: The total capacity of those nodes.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
              nodeClassObservedGeneration:
                type: integer
                description: The node class's generation when last read.
                format: int64
        required:
        - spec
    additionalPrinterColumns:
    - name: NodeClass
      jsonPath: .spec.template.spec.nodeClassRef.name
      type: string
    - name: Nodes
      jsonPath: .status.nodes
      type: string
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: Weight
      jsonPath: .spec.weight
      type: integer
      priority: 1
    - name: CPU
      jsonPath: .status.resources.cpu
      type: string
      priority: 1
    - name: Memory
      jsonPath: .status.resources.memory
      type: string
      priority: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeclaims.karpenter.sh
spec:
  group: karpenter.sh
  scope: Cluster
  names:
    kind: NodeClaim
    listKind: NodeClaimList
    singular: nodeclaim
    plural: nodeclaims
    categories:
    - karpenter
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: A request for one node. Deleting it drains and removes the node.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: The node that is wanted.
            properties:
              nodeClassRef:
                type: object
                description: The node class, which holds the provider's settings.
                properties:
                  group:
                    type: string
                    description: Its API group, with no version.
                    minLength: 1
                    pattern: ^[^/]*$
                  kind:
                    type: string
                    description: Its kind.
                    minLength: 1
                  name:
                    type: string
                    description: Its name.
                    minLength: 1
                required:
                - group
                - kind
                - name
              requirements:
                type: array
                description: Tests that the node's labels must all pass.
                items:
                  type: object
                  description: One test of one label.
                  properties:
                    key:
                      type: string
                      description: The label to test.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                      x-kubernetes-validations:
                      - rule: self in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] || !self.matches('^[^/]*karpenter[.]sh(/|$)')
                        message: the karpenter.sh domain is reserved, apart from karpenter.sh/capacity-type and karpenter.sh/nodepool
                      - rule: self != 'kubernetes.io/hostname'
                        message: kubernetes.io/hostname is reserved
                    operator:
                      type: string
                      description: How the label is compared with the values.
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                    values:
                      type: array
                      description: A list for In and NotIn, or one whole number for a comparison.
                      items:
                        type: string
                      x-kubernetes-list-type: atomic
                    minValues:
                      type: integer
                      description: How many different values of the label a launch must be able to choose from.
                      minimum: 1
                      maximum: 50
                  required:
                  - key
                  - operator
                x-kubernetes-list-type: atomic
                maxItems: 100
                x-kubernetes-validations:
                - rule: self.all(r, r.operator != 'In' || (has(r.values) && size(r.values) > 0))
                  message: In needs at least one value
                - rule: self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || (has(r.values) && size(r.values) == 1 &&
                    int(r.values[0]) >= 0))
                  message: Gt, Lt, Gte and Lte take exactly one whole number, 0 or more
                - rule: self.all(r, r.operator != 'In' || !has(r.minValues) || (has(r.values) && r.minValues <= size(r.values)))
                  message: In must list at least as many values as its minValues
              taints:
                type: array
                description: Taints that the node keeps.
                items:
                  type: object
                  description: One taint.
                  properties:
                    key:
                      type: string
                      description: The taint's key.
                      minLength: 1
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                    value:
                      type: string
                      description: The taint's value.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                    effect:
                      type: string
                      description: What happens to pods that do not tolerate it.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    timeAdded:
                      type: string
                      description: When it was put on the node.
                      format: date-time
                  required:
                  - effect
                  - key
                x-kubernetes-list-type: atomic
              startupTaints:
                type: array
                description: Taints that an agent on the node removes. Pods need not tolerate them.
                items:
                  type: object
                  description: One taint.
                  properties:
                    key:
                      type: string
                      description: The taint's key.
                      minLength: 1
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                    value:
                      type: string
                      description: The taint's value.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                    effect:
                      type: string
                      description: What happens to pods that do not tolerate it.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    timeAdded:
                      type: string
                      description: When it was put on the node.
                      format: date-time
                  required:
                  - effect
                  - key
                x-kubernetes-list-type: atomic
              expireAfter:
                type: string
                description: The age at which the node is removed, or Never.
                pattern: ^(([0-9]+[smh])+|Never)$
                default: 720h
              terminationGracePeriod:
                type: string
                description: The longest that a drain may last. Pods are then deleted despite PodDisruptionBudgets and do-not-disrupt.
                  Unset, there is no limit.
                pattern: ^([0-9]+[smh])+$
              resources:
                type: object
                description: The room that the node must have.
                properties:
                  requests:
                    type: object
                    description: The least allocatable amounts.
                    additionalProperties:
                      anyOf:
                      - type: integer
                      - type: string
                      x-kubernetes-int-or-string: true
                      pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                    x-kubernetes-map-type: granular
            required:
            - nodeClassRef
            - requirements
            x-kubernetes-validations:
            - rule: self == oldSelf
              message: a NodeClaim's spec cannot be changed
          status:
            type: object
            description: What the controller has observed.
            properties:
              conditions:
                type: array
                description: How far the node has come, from launch to termination.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)?$
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - status
                  - type
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              nodeName:
                type: string
                description: The Node, once it has joined.
              providerID:
                type: string
                description: The provider's name for the instance.
              imageID:
                type: string
                description: The image that the instance runs.
              capacity:
                type: object
                description: The node's expected size.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
              allocatable:
                type: object
                description: The part of that which pods can use.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
              lastPodEventTime:
                type: string
                description: When a pod last came or went.
                format: date-time
        required:
        - spec
    additionalPrinterColumns:
    - name: Type
      jsonPath: .metadata.labels.node\.kubernetes\.io/instance-type
      type: string
    - name: Capacity
      jsonPath: .metadata.labels.karpenter\.sh/capacity-type
      type: string
    - name: Zone
      jsonPath: .metadata.labels.topology\.kubernetes\.io/zone
      type: string
    - name: Node
      jsonPath: .status.nodeName
      type: string
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: ImageID
      jsonPath: .status.imageID
      type: string
      priority: 1
    - name: ID
      jsonPath: .status.providerID
      type: string
      priority: 1
    - name: NodePool
      jsonPath: .metadata.labels.karpenter\.sh/nodepool
      type: string
      priority: 1
    - name: NodeClass
      jsonPath: .spec.nodeClassRef.name
      type: string
      priority: 1
    - name: Drifted
      jsonPath: .status.conditions[?(@.type=="Drifted")].status
      type: string
      priority: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kwoknodeclasses.karpenter.kwok.sh
spec:
  group: karpenter.kwok.sh
  scope: Cluster
  names:
    kind: KWOKNodeClass
    listKind: KWOKNodeClassList
    singular: kwoknodeclass
    plural: kwoknodeclasses
    categories:
    - karpenter
    shortNames:
    - kwoknc
    - kwokncs
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: Settings for stand-in nodes, which have no machine behind them.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: How the stand-in nodes behave.
            properties:
              nodeRegistrationDelay:
                type: string
                description: The time from a launch until its Node appears.
                pattern: ^([0-9]+[smh])+$
          status:
            type: object
            description: Ready by default, since there is nothing to set up.
            properties:
              conditions:
                type: array
                description: Whether nodes can be launched with this class.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      minLength: 1
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                x-kubernetes-list-type: atomic
            default:
              conditions:
              - type: Ready
                status: "True"
                reason: Ready
                message: ""
                lastTransitionTime: '2024-01-01T01:01:01Z'
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ec2nodeclasses.karpenter.k8s.aws
spec:
  group: karpenter.k8s.aws
  scope: Cluster
  names:
    kind: EC2NodeClass
    listKind: EC2NodeClassList
    singular: ec2nodeclass
    plural: ec2nodeclasses
    categories:
    - karpenter
    shortNames:
    - ec2nc
    - ec2ncs
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: How nodes are launched on EC2.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: The settings for every node of this class.
            properties:
              subnetSelectorTerms:
                type: array
                description: The subnets in which nodes may be launched.
                items:
                  type: object
                  description: One term. All its fields must match.
                  properties:
                    id:
                      type: string
                      description: A subnet's ID.
                      pattern: subnet-[0-9a-z]+
                    tags:
                      type: object
                      description: Tags that must all be there. The value * stands for any.
                      additionalProperties:
                        type: string
                      x-kubernetes-map-type: granular
                      maxProperties: 20
                      x-kubernetes-validations:
                      - rule: '!self.exists(k, k == '''' || self[k] == '''')'
                        message: a tag's key and value cannot be empty
                x-kubernetes-list-type: atomic
                maxItems: 30
                minItems: 1
                x-kubernetes-validations:
                - rule: self.all(t, has(t.id) || has(t.tags))
                  message: each term needs one of id, tags
                - rule: self.exists(t, !has(t.id) || !(has(t.tags)))
                  message: a term with id cannot also have tags
              securityGroupSelectorTerms:
                type: array
                description: The security groups. A node gets all that match.
                items:
                  type: object
                  description: One term. All its fields must match.
                  properties:
                    id:
                      type: string
                      description: A group's ID.
                      pattern: sg-[0-9a-z]+
                    name:
                      type: string
                      description: A group's name.
                    tags:
                      type: object
                      description: Tags that must all be there. The value * stands for any.
                      additionalProperties:
                        type: string
                      x-kubernetes-map-type: granular
                      maxProperties: 20
                      x-kubernetes-validations:
                      - rule: '!self.exists(k, k == '''' || self[k] == '''')'
                        message: a tag's key and value cannot be empty
                x-kubernetes-list-type: atomic
                maxItems: 30
                minItems: 1
                x-kubernetes-validations:
                - rule: self.all(t, has(t.id) || has(t.name) || has(t.tags))
                  message: each term needs one of id, name, tags
                - rule: self.exists(t, !has(t.id) || !(has(t.name) || has(t.tags)))
                  message: a term with id cannot also have name or tags
                - rule: self.exists(t, !has(t.name) || !(has(t.id) || has(t.tags)))
                  message: a term with name cannot also have id or tags
              amiSelectorTerms:
                type: array
                description: The images. The newest that suits an instance type is used.
                items:
                  type: object
                  description: One term. All its fields must match.
                  properties:
                    alias:
                      type: string
                      description: An image made for EKS, such as al2023@v20250915 or bottlerocket@latest.
                      maxLength: 30
                      x-kubernetes-validations:
                      - rule: self.matches('^(al2|al2023|bottlerocket|windows2019|windows2022|windows2025)@.+$')
                        message: an alias is family@version, where the family is one of al2, al2023, bottlerocket, windows2019,
                          windows2022, windows2025
                      - rule: '!self.matches(''^(windows2019|windows2022|windows2025)@'') || self.matches(''^[^@]*@latest(@|$)'')'
                        message: the only version of a Windows alias is latest
                    id:
                      type: string
                      description: An image's ID.
                      pattern: ami-[0-9a-z]+
                    name:
                      type: string
                      description: An image's name, in which * is a wildcard.
                    owner:
                      type: string
                      description: An account, self or amazon. Unset, it is self and amazon for a name, and anyone for tags.
                    ssmParameter:
                      type: string
                      description: The name or ARN of an SSM parameter that holds an image's ID.
                    tags:
                      type: object
                      description: Tags that must all be there. The value * stands for any.
                      additionalProperties:
                        type: string
                      x-kubernetes-map-type: granular
                      maxProperties: 20
                      x-kubernetes-validations:
                      - rule: '!self.exists(k, k == '''' || self[k] == '''')'
                        message: a tag's key and value cannot be empty
                x-kubernetes-list-type: atomic
                maxItems: 30
                minItems: 1
                x-kubernetes-validations:
                - rule: self.all(t, has(t.alias) || has(t.id) || has(t.name) || has(t.ssmParameter) || has(t.tags))
                  message: each term needs one of alias, id, name, ssmParameter, tags
                - rule: self.all(t, !has(t.id) || !(has(t.alias) || has(t.name) || has(t.owner) || has(t.tags)))
                  message: a term with id cannot also have alias or name or owner or tags
                - rule: self.all(t, !has(t.alias) || !(has(t.id) || has(t.name) || has(t.owner) || has(t.tags)))
                  message: a term with alias cannot also have id or name or owner or tags
                - rule: size(self) == 1 || self.all(t, !has(t.alias))
                  message: an alias must be the only term
              capacityReservationSelectorTerms:
                type: array
                description: The capacity reservations that nodes may use.
                items:
                  type: object
                  description: One term. All its fields must match.
                  properties:
                    id:
                      type: string
                      description: The reservation's ID.
                      pattern: ^cr-[0-9a-z]+$
                    ownerID:
                      type: string
                      description: The account that owns it.
                      pattern: ^[0-9]{12}$
                    instanceMatchCriteria:
                      type: string
                      description: Whether instances use it without naming it.
                      enum:
                      - open
                      - targeted
                    tags:
                      type: object
                      description: Tags that must all be there. The value * stands for any.
                      additionalProperties:
                        type: string
                      x-kubernetes-map-type: granular
                      maxProperties: 20
                      x-kubernetes-validations:
                      - rule: '!self.exists(k, k == '''' || self[k] == '''')'
                        message: a tag's key and value cannot be empty
                x-kubernetes-list-type: atomic
                maxItems: 30
                x-kubernetes-validations:
                - rule: self.all(t, has(t.id) || has(t.instanceMatchCriteria) || has(t.tags))
                  message: each term needs one of id, instanceMatchCriteria, tags
                - rule: self.exists(t, !has(t.id) || !(has(t.instanceMatchCriteria) || has(t.ownerID) || has(t.tags)))
                  message: a term with id cannot also have instanceMatchCriteria or ownerID or tags
              placementGroupSelector:
                type: object
                description: The placement group in which nodes are launched.
                properties:
                  id:
                    type: string
                    description: Its ID.
                    pattern: ^pg-[0-9a-z]+$
                  name:
                    type: string
                    description: Its name.
                    minLength: 1
                x-kubernetes-validations:
                - rule: has(self.name) != has(self.id)
                  message: set either name or id, and not both
              blockDeviceMappings:
                type: array
                description: The disks, in place of the family's default ones.
                items:
                  type: object
                  description: One disk.
                  properties:
                    deviceName:
                      type: string
                      description: The device, such as /dev/xvda.
                    ebs:
                      type: object
                      description: The EBS volume.
                      properties:
                        volumeSize:
                          type: string
                          description: Its size in Gi, G, Ti or T. It is rounded up to whole Gi.
                          pattern: ^(([1-9][0-9]{0,3}|([1-4][0-9]|5[0-8])[0-9]{3}|59000)Gi|([1-9][0-9]{0,3}|([1-5][0-9]|6[0-3])[0-9]{3}|64000)G|([1-9]?|[1-5][0-7]|58)Ti|([1-9]?|[1-5][0-9]|6[0-4])T)$
                        volumeType:
                          type: string
                          description: Its type.
                          enum:
                          - standard
                          - io1
                          - io2
                          - gp2
                          - sc1
                          - st1
                          - gp3
                        iops:
                          type: integer
                          description: Operations a second.
                          format: int64
                        throughput:
                          type: integer
                          description: MiB a second, for gp3.
                          format: int64
                        encrypted:
                          type: boolean
                          description: Whether it is encrypted.
                        kmsKeyID:
                          type: string
                          description: The key to encrypt it with.
                        snapshotID:
                          type: string
                          description: The snapshot that it starts from.
                        volumeInitializationRate:
                          type: integer
                          description: MiB a second at which the snapshot is read.
                          format: int32
                          minimum: 100
                          maximum: 300
                        deleteOnTermination:
                          type: boolean
                          description: Whether it goes with the instance.
                      x-kubernetes-validations:
                      - rule: has(self.volumeSize) || has(self.snapshotID)
                        message: a volume needs a volumeSize or a snapshotID
                      - rule: (has(self.snapshotID) && self.snapshotID != '') || !has(self.volumeInitializationRate)
                        message: volumeInitializationRate needs a snapshotID
                    rootVolume:
                      type: boolean
                      description: Whether the kubelet keeps its files here.
                x-kubernetes-list-type: atomic
                maxItems: 50
                x-kubernetes-validations:
                - rule: size(self.filter(d, has(d.rootVolume) && d.rootVolume)) < 2
                  message: only one disk can be the rootVolume
              instanceStorePolicy:
                type: string
                description: RAID0 gives pods the instance's local disks, as one array.
                enum:
                - RAID0
              networkInterfaces:
                type: array
                description: The network interfaces that a node starts with.
                items:
                  type: object
                  description: One interface.
                  properties:
                    networkCardIndex:
                      type: integer
                      description: The network card.
                      format: int32
                      minimum: 0
                    deviceIndex:
                      type: integer
                      description: The position on that card.
                      format: int32
                      minimum: 0
                    interfaceType:
                      type: string
                      description: An efa-only interface has no address.
                      enum:
                      - interface
                      - efa-only
                  required:
                  - deviceIndex
                  - interfaceType
                  - networkCardIndex
                x-kubernetes-list-type: atomic
                maxItems: 150
                x-kubernetes-validations:
                - rule: size(self) == 0 || self.exists(a, a.networkCardIndex == 0 && a.deviceIndex == 0 && a.interfaceType
                    == 'interface')
                  message: card 0, device 0 must be listed, with the type interface
                - rule: self.all(a, self.exists_one(b, b.networkCardIndex == a.networkCardIndex && b.deviceIndex == a.deviceIndex))
                  message: two interfaces cannot share a card and a device index
                - rule: self.all(a, a.interfaceType != 'efa-only' || self.exists_one(b, b.networkCardIndex == a.networkCardIndex
                    && b.interfaceType == 'efa-only'))
                  message: a card can have only one efa-only interface
              associatePublicIPAddress:
                type: boolean
                description: Whether nodes get a public address. Unset, the subnet decides.
              ipPrefixCount:
                type: integer
                description: How many address prefixes the first network interface starts with.
                format: int32
                minimum: 0
              connectionTracking:
                type: object
                description: How long idle connections are remembered. Only Nitro types can be used.
                properties:
                  tcpEstablishedTimeout:
                    type: integer
                    description: Seconds, for an established TCP connection.
                    format: int32
                    minimum: 60
                    maximum: 432000
                  udpStreamTimeout:
                    type: integer
                    description: Seconds, for a UDP flow with several exchanges.
                    format: int32
                    minimum: 60
                    maximum: 180
                  udpTimeout:
                    type: integer
                    description: Seconds, for any other UDP flow.
                    format: int32
                    minimum: 30
                    maximum: 60
                x-kubernetes-validations:
                - rule: has(self.tcpEstablishedTimeout) || has(self.udpStreamTimeout) || has(self.udpTimeout)
                  message: set at least one timeout
              metadataOptions:
                type: object
                description: Settings of the instance metadata service.
                properties:
                  httpEndpoint:
                    type: string
                    description: Whether the service answers.
                    enum:
                    - enabled
                    - disabled
                    default: enabled
                  httpProtocolIPv6:
                    type: string
                    description: Whether it answers on IPv6.
                    enum:
                    - enabled
                    - disabled
                    default: disabled
                  httpPutResponseHopLimit:
                    type: integer
                    description: With 1, pods outside the host's network cannot use it.
                    format: int64
                    minimum: 1
                    maximum: 64
                    default: 1
                  httpTokens:
                    type: string
                    description: Required allows only IMDSv2.
                    enum:
                    - required
                    - optional
                    default: required
                default:
                  httpEndpoint: enabled
                  httpProtocolIPv6: disabled
                  httpPutResponseHopLimit: 1
                  httpTokens: required
              detailedMonitoring:
                type: boolean
                description: Whether CloudWatch gets the instance's metrics each minute.
              cpuOptions:
                type: object
                description: Settings of the processor.
                properties:
                  nestedVirtualization:
                    type: string
                    description: Whether the node can run virtual machines.
                    enum:
                    - enabled
                    - disabled
              kubelet:
                type: object
                description: Settings of the kubelet, which also change how much a node can hold.
                properties:
                  clusterDNS:
                    type: array
                    description: The DNS servers of pods. Unset, it is the kube-dns Service.
                    items:
                      type: string
                    x-kubernetes-list-type: atomic
                  maxPods:
                    type: integer
                    description: The most pods on a node. Unset, it follows from the type's addresses.
                    format: int32
                    minimum: 0
                  podsPerCore:
                    type: integer
                    description: The most pods for each vCPU. 0 sets no limit.
                    format: int32
                    minimum: 0
                  systemReserved:
                    type: object
                    description: Room kept for the operating system.
                    additionalProperties:
                      type: string
                      pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                    x-kubernetes-map-type: granular
                    x-kubernetes-validations:
                    - rule: self.all(k, k in ['cpu', 'memory', 'ephemeral-storage', 'pid'])
                      message: the only keys are cpu, memory, ephemeral-storage, pid
                    - rule: '!self.exists(k, self[k].startsWith(''-''))'
                      message: an amount cannot be negative
                  kubeReserved:
                    type: object
                    description: Room kept for the kubelet and the container runtime.
                    additionalProperties:
                      type: string
                      pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                    x-kubernetes-map-type: granular
                    x-kubernetes-validations:
                    - rule: self.all(k, k in ['cpu', 'memory', 'ephemeral-storage', 'pid'])
                      message: the only keys are cpu, memory, ephemeral-storage, pid
                    - rule: '!self.exists(k, self[k].startsWith(''-''))'
                      message: an amount cannot be negative
                  evictionHard:
                    type: object
                    description: The levels at which pods are evicted at once.
                    additionalProperties:
                      type: string
                      pattern: ^(([0-9]{1,2}(\.[0-9]{1,2})?|100(\.00?)?)%|[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?)?$
                    x-kubernetes-map-type: granular
                    x-kubernetes-validations:
                    - rule: self.all(k, k in ['memory.available', 'nodefs.available', 'nodefs.inodesFree', 'imagefs.available',
                        'imagefs.inodesFree', 'pid.available'])
                      message: the only keys are memory.available, nodefs.available, nodefs.inodesFree, imagefs.available,
                        imagefs.inodesFree, pid.available
                  evictionSoft:
                    type: object
                    description: The levels at which pods are evicted after a while.
                    additionalProperties:
                      type: string
                      pattern: ^(([0-9]{1,2}(\.[0-9]{1,2})?|100(\.00?)?)%|[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?)?$
                    x-kubernetes-map-type: granular
                    x-kubernetes-validations:
                    - rule: self.all(k, k in ['memory.available', 'nodefs.available', 'nodefs.inodesFree', 'imagefs.available',
                        'imagefs.inodesFree', 'pid.available'])
                      message: the only keys are memory.available, nodefs.available, nodefs.inodesFree, imagefs.available,
                        imagefs.inodesFree, pid.available
                  evictionSoftGracePeriod:
                    type: object
                    description: That while, for each signal.
                    additionalProperties:
                      type: string
                    x-kubernetes-map-type: granular
                    x-kubernetes-validations:
                    - rule: self.all(k, k in ['memory.available', 'nodefs.available', 'nodefs.inodesFree', 'imagefs.available',
                        'imagefs.inodesFree', 'pid.available'])
                      message: the only keys are memory.available, nodefs.available, nodefs.inodesFree, imagefs.available,
                        imagefs.inodesFree, pid.available
                  evictionMaxPodGracePeriod:
                    type: integer
                    description: Seconds that a pod gets in a soft eviction.
                    format: int32
                  imageGCHighThresholdPercent:
                    type: integer
                    description: The disk use at which unused images are removed.
                    format: int32
                    minimum: 0
                    maximum: 100
                  imageGCLowThresholdPercent:
                    type: integer
                    description: The disk use at which their removal stops.
                    format: int32
                    minimum: 0
                    maximum: 100
                  cpuCFSQuota:
                    type: boolean
                    description: Whether CPU limits are enforced.
                x-kubernetes-validations:
                - rule: '!has(self.imageGCLowThresholdPercent) || !has(self.imageGCHighThresholdPercent) || self.imageGCLowThresholdPercent
                    < self.imageGCHighThresholdPercent'
                  message: imageGCLowThresholdPercent must be below imageGCHighThresholdPercent
                - rule: '!has(self.evictionSoft) || self.evictionSoft.all(k, has(self.evictionSoftGracePeriod) && k in self.evictionSoftGracePeriod)'
                  message: each signal in evictionSoft must also be in evictionSoftGracePeriod
                - rule: '!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(k, has(self.evictionSoft)
                    && k in self.evictionSoft)'
                  message: each signal in evictionSoftGracePeriod must also be in evictionSoft
              amiFamily:
                type: string
                description: Decides the form of the user data and the default disks. An alias implies it.
                enum:
                - AL2
                - AL2023
                - Bottlerocket
                - Custom
                - Windows2019
                - Windows2022
                - Windows2025
              userData:
                type: string
                description: Merged with the settings that join the node to the cluster. For Custom, used as it is.
              role:
                type: string
                description: The nodes' IAM role. The controller keeps an instance profile for it.
                minLength: 1
              instanceProfile:
                type: string
                description: An instance profile that you keep yourself, in place of a role.
                minLength: 1
              tags:
                type: object
                description: Tags for the instances and all that is made for them.
                additionalProperties:
                  type: string
                x-kubernetes-map-type: granular
                x-kubernetes-validations:
                - rule: '!('''' in self)'
                  message: a tag's key cannot be empty
                - rule: '!self.exists(k, k.startsWith(''kubernetes.io/cluster''))'
                  message: tags that start with kubernetes.io/cluster are reserved
                - rule: '!(''eks:eks-cluster-name'' in self)'
                  message: the tag eks:eks-cluster-name is reserved
                - rule: '!(''karpenter.sh/nodepool'' in self)'
                  message: the tag karpenter.sh/nodepool is reserved
                - rule: '!(''karpenter.sh/nodeclaim'' in self)'
                  message: the tag karpenter.sh/nodeclaim is reserved
                - rule: '!(''karpenter.k8s.aws/ec2nodeclass'' in self)'
                  message: the tag karpenter.k8s.aws/ec2nodeclass is reserved
              context:
                type: string
                description: Passed to CreateFleet as its Context, which is reserved by AWS.
            required:
            - amiSelectorTerms
            - securityGroupSelectorTerms
            - subnetSelectorTerms
            x-kubernetes-validations:
            - rule: has(self.role) != has(self.instanceProfile)
              message: set either role or instanceProfile, and not both
            - rule: has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))
              message: amiFamily is needed unless amiSelectorTerms has an alias
            - rule: '!has(self.amiFamily) || self.amiFamily in [''AL2'', ''Custom''] || !self.amiSelectorTerms.exists(t, has(t.alias)
                && t.alias.startsWith(''al2@''))'
              message: with the alias al2, amiFamily can only be AL2 or Custom
            - rule: '!has(self.amiFamily) || self.amiFamily in [''AL2023'', ''Custom''] || !self.amiSelectorTerms.exists(t,
                has(t.alias) && t.alias.startsWith(''al2023@''))'
              message: with the alias al2023, amiFamily can only be AL2023 or Custom
            - rule: '!has(self.amiFamily) || self.amiFamily in [''Bottlerocket'', ''Custom''] || !self.amiSelectorTerms.exists(t,
                has(t.alias) && t.alias.startsWith(''bottlerocket@''))'
              message: with the alias bottlerocket, amiFamily can only be Bottlerocket or Custom
            - rule: '!has(self.amiFamily) || self.amiFamily in [''Windows2019'', ''Custom''] || !self.amiSelectorTerms.exists(t,
                has(t.alias) && t.alias.startsWith(''windows2019@''))'
              message: with the alias windows2019, amiFamily can only be Windows2019 or Custom
            - rule: '!has(self.amiFamily) || self.amiFamily in [''Windows2022'', ''Custom''] || !self.amiSelectorTerms.exists(t,
                has(t.alias) && t.alias.startsWith(''windows2022@''))'
              message: with the alias windows2022, amiFamily can only be Windows2022 or Custom
            - rule: '!has(self.amiFamily) || self.amiFamily in [''Windows2025'', ''Custom''] || !self.amiSelectorTerms.exists(t,
                has(t.alias) && t.alias.startsWith(''windows2025@''))'
              message: with the alias windows2025, amiFamily can only be Windows2025 or Custom
          status:
            type: object
            description: What the controller has found in the account.
            properties:
              conditions:
                type: array
                description: Whether nodes can be launched with this class, and if not, why.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      minLength: 1
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                x-kubernetes-list-type: atomic
              subnets:
                type: array
                description: The subnets found, the emptiest first.
                items:
                  type: object
                  description: One subnet.
                  properties:
                    id:
                      type: string
                      description: Its ID.
                    zone:
                      type: string
                      description: Its zone.
                    zoneID:
                      type: string
                      description: The ID of that zone.
                  required:
                  - id
                  - zone
                x-kubernetes-list-type: atomic
              securityGroups:
                type: array
                description: The security groups found.
                items:
                  type: object
                  description: One security group.
                  properties:
                    id:
                      type: string
                      description: Its ID.
                    name:
                      type: string
                      description: Its name.
                  required:
                  - id
                x-kubernetes-list-type: atomic
              amis:
                type: array
                description: The images found. An instance type takes the first that suits it.
                items:
                  type: object
                  description: One image.
                  properties:
                    id:
                      type: string
                      description: Its ID.
                    name:
                      type: string
                      description: Its name.
                    deprecated:
                      type: boolean
                      description: Whether its owner has deprecated it.
                    requirements:
                      type: array
                      description: Which instance types it suits.
                      items:
                        type: object
                        description: One test of one label.
                        properties:
                          key:
                            type: string
                            description: The label to test.
                          operator:
                            type: string
                            description: How the label is compared with the values.
                          values:
                            type: array
                            description: What it is compared with.
                            items:
                              type: string
                            x-kubernetes-list-type: atomic
                        required:
                        - key
                        - operator
                      x-kubernetes-list-type: atomic
                  required:
                  - id
                  - requirements
                x-kubernetes-list-type: atomic
              capacityReservations:
                type: array
                description: The capacity reservations found.
                items:
                  type: object
                  description: One reservation.
                  properties:
                    id:
                      type: string
                      description: The reservation's ID.
                      pattern: ^cr-[0-9a-z]+$
                    ownerID:
                      type: string
                      description: The account that owns it.
                      pattern: ^[0-9]{12}$
                    instanceMatchCriteria:
                      type: string
                      description: Whether instances use it without naming it.
                      enum:
                      - open
                      - targeted
                    availabilityZone:
                      type: string
                      description: Its zone.
                    instanceType:
                      type: string
                      description: The instance type that it holds.
                    reservationType:
                      type: string
                      description: Its kind.
                      enum:
                      - default
                      - capacity-block
                      default: default
                    state:
                      type: string
                      description: Nothing is launched into one that is expiring.
                      enum:
                      - active
                      - expiring
                      default: active
                    interruptible:
                      type: boolean
                      description: Whether its owner can take the capacity back.
                    endTime:
                      type: string
                      description: When it ends.
                      format: date-time
                  required:
                  - availabilityZone
                  - id
                  - instanceMatchCriteria
                  - instanceType
                  - ownerID
                x-kubernetes-list-type: atomic
              instanceProfile:
                type: string
                description: The instance profile that new nodes get.
    additionalPrinterColumns:
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: Role
      jsonPath: .spec.role
      type: string
      priority: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeoverlays.karpenter.sh
spec:
  group: karpenter.sh
  scope: Cluster
  names:
    kind: NodeOverlay
    listKind: NodeOverlayList
    singular: nodeoverlay
    plural: nodeoverlays
    categories:
    - karpenter
    shortNames:
    - overlays
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: A correction to the price or the resources of some instance types.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: What is corrected, and where.
            properties:
              requirements:
                type: array
                description: Tests that an offering, with its pool's labels, must all pass.
                items:
                  type: object
                  description: One test of one label.
                  properties:
                    key:
                      type: string
                      description: The label to test.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                      x-kubernetes-validations:
                      - rule: self in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] || !self.matches('^[^/]*karpenter[.]sh(/|$)')
                        message: the karpenter.sh domain is reserved, apart from karpenter.sh/capacity-type and karpenter.sh/nodepool
                      - rule: self != 'kubernetes.io/hostname'
                        message: kubernetes.io/hostname is reserved
                    operator:
                      type: string
                      description: How the label is compared with the values.
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                    values:
                      type: array
                      description: A list for In and NotIn, or one whole number for a comparison.
                      items:
                        type: string
                      x-kubernetes-list-type: atomic
                  required:
                  - key
                  - operator
                x-kubernetes-list-type: atomic
                maxItems: 100
                x-kubernetes-validations:
                - rule: self.all(r, r.operator != 'In' || (has(r.values) && size(r.values) > 0))
                  message: In needs at least one value
                - rule: self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || (has(r.values) && size(r.values) == 1 &&
                    int(r.values[0]) >= 0))
                  message: Gt, Lt, Gte and Lte take exactly one whole number, 0 or more
                - rule: self.all(r, r.operator != 'NotIn' || (has(r.values) && size(r.values) > 0))
                  message: NotIn needs at least one value
              price:
                type: string
                description: Dollars an hour, in place of the catalogue's price.
                pattern: ^[0-9]+(\.[0-9]+)?$
              priceAdjustment:
                type: string
                description: A signed amount or percentage that is added to the catalogue's price, such as +0.1 or -20%.
                pattern: ^([+-][0-9]*\.?[0-9]+|\+[0-9]*\.?[0-9]+%|-([0-9]{1,2}(\.[0-9]+)?|100)%)$
              capacity:
                type: object
                description: Extended resources that the nodes will have.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
                x-kubernetes-validations:
                - rule: '!self.exists(k, k in [''cpu'', ''memory'', ''ephemeral-storage'', ''pods''])'
                  message: only extended resources can be added
              weight:
                type: integer
                description: Where overlays disagree, the heavier wins.
                format: int32
                minimum: 1
                maximum: 10000
            required:
            - requirements
            x-kubernetes-validations:
            - rule: '!(has(self.price) && has(self.priceAdjustment))'
              message: price and priceAdjustment cannot both be set
          status:
            type: object
            description: What the controller has observed.
            properties:
              conditions:
                type: array
                description: Whether the overlay is in force, and if not, why.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      minLength: 1
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
        required:
        - spec
    additionalPrinterColumns:
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
    - name: Weight
      jsonPath: .spec.weight
      type: integer
      priority: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capacitybuffers.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  scope: Namespaced
  names:
    kind: CapacityBuffer
    listKind: CapacityBufferList
    singular: capacitybuffer
    plural: capacitybuffers
    categories:
    - autoscaling
    shortNames:
    - cb
  versions:
  - name: v1beta1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: Room that is kept free for pods that do not exist yet.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: The shape of one place, and their number.
            properties:
              provisioningStrategy:
                type: string
                description: How the room is kept.
                default: buffer.x-k8s.io/active-capacity
              podTemplateRef:
                type: object
                description: A PodTemplate in this namespace. One place holds one such pod.
                properties:
                  name:
                    type: string
                    description: Its name.
                    minLength: 1
                required:
                - name
              scalableRef:
                type: object
                description: A workload in this namespace. One place holds one of its pods.
                properties:
                  apiGroup:
                    type: string
                    description: Its API group, such as apps.
                  kind:
                    type: string
                    description: Its kind.
                    minLength: 1
                  name:
                    type: string
                    description: Its name.
                    minLength: 1
                required:
                - kind
                - name
              replicas:
                type: integer
                description: How many places to keep.
                format: int32
                minimum: 0
              percentage:
                type: integer
                description: The places as a share of the workload's replicas.
                format: int32
                minimum: 0
              limits:
                type: object
                description: The most that all the places may request together.
                additionalProperties:
                  anyOf:
                  - type: integer
                  - type: string
                  x-kubernetes-int-or-string: true
                  pattern: ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                x-kubernetes-map-type: granular
            x-kubernetes-validations:
            - rule: '!has(self.podTemplateRef) || !has(self.scalableRef)'
              message: podTemplateRef and scalableRef cannot both be set
            - rule: has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)
              message: podTemplateRef needs replicas or limits
          status:
            type: object
            description: What the controller has observed.
            properties:
              conditions:
                type: array
                description: Whether the buffer is usable, and whether its room is there.
                items:
                  type: object
                  description: One finding.
                  properties:
                    type:
                      type: string
                      description: What the condition is about.
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      minLength: 1
                    message:
                      type: string
                      description: The cause, for people.
                      maxLength: 32768
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that was judged.
                      format: int64
                      minimum: 0
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              replicas:
                type: integer
                description: How many places the spec comes to.
                format: int32
              podTemplateRef:
                type: object
                description: The PodTemplate that was read.
                properties:
                  name:
                    type: string
                    description: Its name.
                    minLength: 1
                required:
                - name
              podTemplateGeneration:
                type: integer
                description: Its generation when last read.
                format: int64
              provisioningStrategy:
                type: string
                description: The strategy that was read.
        required:
        - spec
    additionalPrinterColumns:
    - name: Strategy
      jsonPath: .spec.provisioningStrategy
      type: string
    - name: PodTemplate
      jsonPath: .status.podTemplateRef.name
      type: string
    - name: Replicas
      jsonPath: .status.replicas
      type: integer
    - name: ConditionsType
      jsonPath: .status.conditions[*].type
      type: string
    - name: ConditionsStatus
      jsonPath: .status.conditions[*].status
      type: string
    - name: ConditionsReason
      jsonPath: .status.conditions[*].reason
      type: string
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
