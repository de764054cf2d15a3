# The names are those of Karpenter's chart, so its values file carries over, apart from controller.image.
# The values in this first group are nodesmith's own.

# aws, or kwok for stand-in nodes.
provider: aws
# Change nothing, and log what would be done. It runs as one replica, with read-only RBAC and no Lease.
dryRun: false
# Beside Karpenter, serve only the pools whose node class is in the group nodesmith.dev.
canary: false
# Grants the rights to start a pod's successor before the pod is evicted: four more watches, and `patch` on pods, which
# a ValidatingAdmissionPolicy confines. `patch` is left out where that kind is not known to exist: before Kubernetes
# 1.30, and in `helm template` without `--api-versions admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy`.
successorFirst: true
# ifMissing installs the CRDs that the cluster lacks, and leaves the rest alone. It needs a cluster to look at, so
# `helm template` and Argo CD get none. Or always, or never.
crds: ifMissing
grafanaDashboard:
  # Makes a ConfigMap with the dashboard, for Grafana's sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"

# Each becomes the variable of the `nodesmith run` flag with the same name. Templates in them are expanded.
settings:
  # Required for aws.
  clusterName: ""
  # Empty: EKS is asked.
  clusterEndpoint: ""
  # In base64. Empty: the pod's own CA. At a takeover it must be what Karpenter had.
  clusterCABundle: ""
  # The name of the SQS queue. Empty: spot warnings are not heard. A canary needs its own.
  interruptionQueue: ""
  batchIdleDuration: 1s
  batchMaxDuration: 10s
  preferencePolicy: Respect
  minValuesPolicy: Strict
  ignoreDRARequests: true
  vmMemoryOverheadPercent: 0.075
  reservedENIs: "0"
  amiRefreshInterval: 1m
  subnetRefreshInterval: 1m
  isolatedVPC: false
  eksControlPlane: false
  enableZonalShift: false
  disableClusterStateObservability: false
  # Skips EC2's dry runs when a class is validated. It has nothing to do with dryRun above.
  disableDryRun: false
  # Set them here and not in controller.env, since the RBAC and the CRDs follow them.
  featureGates:
    capacityBuffer: false
    nodeOverlay: false
    nodeRepair: false
    reservedCapacity: true
    spotToSpotConsolidation: false
    staticCapacity: false

logLevel: info
logOutputPaths: [stdout]
logErrorOutputPaths: [stderr]

controller:
  containerName: controller
  image:
    # No image is published: build the Dockerfile, push it, and name it here.
    repository: nodesmith
    # Empty: the chart's appVersion.
    tag: ""
    digest: ""
  # Such as AWS_REGION. These come last, so they override the settings.
  env: []
  envFrom: []
  # Empty: requests of 1 CPU and 1Gi, and no limits.
  resources: {}
  # Added to the chart's own: no root, no capabilities, and a read-only root file system.
  securityContext: {}
  extraVolumeMounts: []
  sidecarContainer: []
  # Mounted in each sidecar, as are the extraVolumeMounts.
  sidecarVolumeMounts: []
  metrics:
    port: 8080
  healthProbe:
    port: 8081

serviceAccount:
  create: true
  # Empty: the release's full name.
  name: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}
additionalClusterRoleRules: []

service:
  annotations: {}
serviceMonitor:
  # Needs the Prometheus Operator's CRDs.
  enabled: false
  additionalLabels: {}
  relabelings: []
  metricRelabelings: []
  # Further fields of the endpoint, such as interval.
  endpointConfig: {}
  sampleLimit: null

prometheusRule:
  # The alerts of docs/guides/runbook.md. Needs the Prometheus Operator's CRDs.
  enabled: false
  additionalLabels: {}

# One leads, and the rest stand by.
replicas: 2
revisionHistoryLimit: 10
strategy:
  rollingUpdate:
    maxUnavailable: 1
podDisruptionBudget:
  # Empty: the release's full name.
  name: ""
  maxUnavailable: 1

# A pod term or spread constraint without a labelSelector gets one for this release's pods.
affinity:
  # The controller must not run on a node that it could remove.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: karpenter.sh/nodepool, operator: DoesNotExist}
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
topologySpreadConstraints:
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
priorityClassName: system-cluster-critical
schedulerName: default-scheduler

podSecurityContext:
  # Lets the controller read the token that EKS mounts.
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
hostNetwork: false
# Choose Default if the cluster's DNS pods need nodes from this controller.
dnsPolicy: ClusterFirst
dnsConfig: {}
terminationGracePeriodSeconds: null
imagePullPolicy: IfNotPresent
imagePullSecrets: []
initContainers: null
extraVolumes: []

nameOverride: ""
fullnameOverride: ""
# On every object.
additionalLabels: {}
additionalAnnotations: {}
podLabels: {}
podAnnotations: {}
