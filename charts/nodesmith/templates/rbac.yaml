{{- $name := include "nodesmith.fullname" . }}
{{- $account := include "nodesmith.serviceAccount" . }}
{{- $aws := eq .Values.provider "aws" }}
{{- $classes := $aws | ternary "ec2nodeclasses" "kwoknodeclasses" }}
{{- $classGroup := .Values.canary | ternary "nodesmith.dev" ($aws | ternary "karpenter.k8s.aws" "karpenter.kwok.sh") }}
{{- $lease := .Values.canary | ternary "nodesmith-canary-leader-election" "karpenter-leader-election" }}
{{- $gates := include "nodesmith.gates" . | fromJson }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $account "namespace" .Release.Namespace) | toJson }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
{{ include "nodesmith.metadata" (dict "root" $ "name" $account "annotations" .Values.serviceAccount.annotations) }}
automountServiceAccountToken: false
---
{{- else if not .Values.serviceAccount.name }}
{{- fail "serviceAccount.name is required when serviceAccount.create is false" }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodesmith.metadata" (dict "root" $ "clusterWide" true) }}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes, storageclasses, volumeattachments], verbs: [get, list, watch]}
  - {apiGroups: [karpenter.sh], resources: [nodeclaims, nodepools], verbs: [get, list, watch]}
  - {apiGroups: [{{ $classGroup }}], resources: [{{ $classes }}], verbs: [get, list, watch]}
  {{- if include "nodesmith.successorFirst" . }}
  # These say whether a pod can be detached from its ReplicaSet, so that its successor starts first.
  - {apiGroups: [""], resources: [resourcequotas, services], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch]}
  {{- end }}
  {{- if include "nodesmith.patchesPods" . }}
  # The ValidatingAdmissionPolicy of the same name confines this to detaching a pod and putting it back.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
  {{- if $gates.NodeOverlay }}
  - {apiGroups: [karpenter.sh], resources: [nodeoverlays], verbs: [get, list, watch]}
  {{- end }}
  {{- if $gates.CapacityBuffer }}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get, list, watch]}
  {{- end }}
  {{- if not .Values.dryRun }}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [{{ if not $aws }}create, {{ end }}patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [create, patch, delete]}
  - {apiGroups: [karpenter.sh], resources: [nodepools, nodepools/status, nodeclaims/status], verbs: [patch]}
  # For owner references that block their owner's deletion.
  - {apiGroups: [karpenter.sh], resources: [nodeclaims/finalizers, nodepools/finalizers], verbs: [update]}
  - {apiGroups: [{{ $classGroup }}], resources: [{{ if $aws }}{{ $classes }}, {{ end }}{{ $classes }}/status], verbs: [patch]}
  {{- /* Beside a canary, these are Karpenter's to write. */}}
  {{- if and $gates.NodeOverlay (not .Values.canary) }}
  - {apiGroups: [karpenter.sh], resources: [nodeoverlays/status], verbs: [patch]}
  {{- end }}
  {{- if and $gates.CapacityBuffer (not .Values.canary) }}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers/status], verbs: [patch]}
  {{- end }}
  # To notice a controller of the same pools in another namespace, and to reserve its Lease.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $lease }}], verbs: [list, patch]}
  {{- end }}
  {{- with .Values.additionalClusterRoleRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodesmith.metadata" (dict "root" $ "clusterWide" true) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects: {{ $subjects }}
{{- $switch := include "nodesmith.metadata" (dict "root" $ "name" (printf "%s-pause" $name)) | fromYaml }}
{{- $_ := set $switch.metadata "namespace" "kube-system" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ toYaml $switch }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nodesmith-pause], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ toYaml $switch }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $switch.metadata.name }}}
subjects: {{ $subjects }}
{{- if not .Values.dryRun }}
---
# Whoever is bound to the ClusterRole admin keeps the rights that Karpenter's chart gave them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodesmith.metadata" (dict "root" $ "name" (printf "%s-admin" $name) "clusterWide" true "labels" (dict "rbac.authorization.k8s.io/aggregate-to-admin" "true")) }}
rules:
  - {apiGroups: [karpenter.sh], resources: [nodeclaims, nodeclaims/status, nodepools, nodepools/status], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [{{ $classGroup }}], resources: [{{ $classes }}], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "nodesmith.metadata" (dict "root" $) }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $lease }}], verbs: [get, update, patch]}
  # RBAC cannot limit a create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "nodesmith.metadata" (dict "root" $) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: {{ $subjects }}
{{- if $aws }}
{{- $dns := include "nodesmith.metadata" (dict "root" $ "name" (printf "%s-dns" $name)) | fromYaml }}
{{- $_ := set $dns.metadata "namespace" "kube-system" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ toYaml $dns }}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ toYaml $dns }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $dns.metadata.name }}}
subjects: {{ $subjects }}
{{- end }}
{{- end }}
