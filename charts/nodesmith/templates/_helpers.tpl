{{- define "nodesmith.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "nodesmith.fullname" -}}
{{- $name := include "nodesmith.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "nodesmith.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "nodesmith.fullname" .) }}
{{- end }}

{{- define "nodesmith.selector" -}}
{{ dict "app.kubernetes.io/name" (include "nodesmith.name" .) "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{/* Takes a dict: root, and optionally name, labels, annotations and clusterWide. */}}
{{- define "nodesmith.metadata" -}}
{{- $root := .root }}
{{- $labels := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- $labels = merge (include "nodesmith.selector" $root | fromJson) (.labels | default dict) ($root.Values.additionalLabels | default dict) $labels }}
{{- $metadata := dict "name" (.name | default (include "nodesmith.fullname" $root)) "labels" $labels }}
{{- with merge (dict) (.annotations | default dict) ($root.Values.additionalAnnotations | default dict) }}
{{- $_ := set $metadata "annotations" . }}
{{- end }}
{{- if not .clusterWide }}
{{- $_ := set $metadata "namespace" $root.Release.Namespace }}
{{- end }}
{{- dict "metadata" $metadata | toYaml }}
{{- end }}

{{/* Takes the root and a list of terms, and gives each that has no labelSelector one for our pods. */}}
{{- define "nodesmith.selectOwnPods" -}}
{{- $selector := dict "matchLabels" (include "nodesmith.selector" (first .) | fromJson) }}
{{- range last . }}
{{- $term := .podAffinityTerm | default . }}
{{- if not (hasKey $term "labelSelector") }}
{{- $_ := set $term "labelSelector" $selector }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nodesmith.image" -}}
{{- $image := .Values.controller.image }}
{{- if hasSuffix "karpenter/controller" $image.repository }}
{{- fail "controller.image is still Karpenter's: set its repository, tag and digest to those of your nodesmith image" }}
{{- end }}
{{- $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Not empty if a cluster can be looked at and has no such kind, in which case Karpenter's chart installs too. */}}
{{- define "nodesmith.lacksServiceMonitors" -}}
{{- if and (not (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) (lookup "v1" "Namespace" "" "kube-system") }}true{{ end }}
{{- end }}

{{/* Not empty if the controller may patch pods, which it never may without the admission policy that confines it. */}}
{{- define "nodesmith.patchesPods" -}}
{{- $confinable := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- if and (include "nodesmith.successorFirst" .) $confinable (not .Values.dryRun) }}true{{ end }}
{{- end }}

{{/* Not empty unless it is turned off. `helm upgrade --reuse-values` from an older chart leaves the value out. */}}
{{- define "nodesmith.successorFirst" -}}
{{- if ne (toString .Values.successorFirst) "false" }}true{{ end }}
{{- end }}

{{/* The gates, by the controller's names. A key with a capital sorts first, and is the user's, so it wins. */}}
{{- define "nodesmith.gates" -}}
{{- $gates := dict }}
{{- range $gate, $on := .Values.settings.featureGates }}
{{- if not (hasKey $gates (title $gate)) }}{{ $_ := set $gates (title $gate) (eq (toString $on) "true") }}{{ end }}
{{- end }}
{{- toJson $gates }}
{{- end }}

{{/* The controller's variables, as a map. */}}
{{- define "nodesmith.variables" -}}
{{- $settings := dict }}
{{- range $name, $value := .Values.settings }}
{{- if kindIs "string" $value }}{{ $value = tpl $value $ }}{{ end }}
{{- $_ := set $settings $name $value }}
{{- end }}
{{- if and (eq .Values.provider "aws") (not $settings.clusterName) }}
{{- fail "settings.clusterName is required: set it to the name of the cluster" }}
{{- end }}
{{- $gates := list }}
{{- range $gate, $on := include "nodesmith.gates" . | fromJson }}
{{- $gates = append $gates (printf "%s=%v" $gate $on) }}
{{- end }}
{{- dict
  "AMI_REFRESH_INTERVAL" $settings.amiRefreshInterval
  "BATCH_IDLE_DURATION" $settings.batchIdleDuration
  "BATCH_MAX_DURATION" $settings.batchMaxDuration
  "CLUSTER_CA_BUNDLE" $settings.clusterCABundle
  "CLUSTER_ENDPOINT" $settings.clusterEndpoint
  "CLUSTER_NAME" $settings.clusterName
  "DISABLE_CLUSTER_STATE_OBSERVABILITY" $settings.disableClusterStateObservability
  "DISABLE_DRY_RUN" $settings.disableDryRun
  "EKS_CONTROL_PLANE" $settings.eksControlPlane
  "ENABLE_ZONAL_SHIFT" $settings.enableZonalShift
  "FEATURE_GATES" (join "," $gates)
  "HEALTH_PROBE_PORT" .Values.controller.healthProbe.port
  "IGNORE_DRA_REQUESTS" $settings.ignoreDRARequests
  "INTERRUPTION_QUEUE" $settings.interruptionQueue
  "ISOLATED_VPC" $settings.isolatedVPC
  "LEADER_ELECTION_NAMESPACE" .Release.Namespace
  "LOG_ERROR_OUTPUT_PATHS" (join "," .Values.logErrorOutputPaths)
  "LOG_LEVEL" .Values.logLevel
  "LOG_OUTPUT_PATHS" (join "," .Values.logOutputPaths)
  "METRICS_PORT" .Values.controller.metrics.port
  "MIN_VALUES_POLICY" $settings.minValuesPolicy
  "PREFERENCE_POLICY" $settings.preferencePolicy
  "RESERVED_ENIS" $settings.reservedENIs
  "SUBNET_REFRESH_INTERVAL" $settings.subnetRefreshInterval
  "VM_MEMORY_OVERHEAD_PERCENT" $settings.vmMemoryOverheadPercent
  | toJson }}
{{- end }}
