{{- /*
files/crds.yaml is the output of `nodesmith crds`. It is not in crds/, because Helm 4 applies that folder over
definitions that exist. Without a cluster to look at, as in `helm template`, none is known to be missing.
*/}}
{{- $class := eq .Values.provider "aws" | ternary "EC2NodeClass" "KWOKNodeClass" }}
{{- $kinds := .Values.canary | ternary (list $class) (list "NodePool" "NodeClaim" $class "NodeOverlay") }}
{{- /* cluster-autoscaler defines this kind too, so it is claimed only where it is wanted. */}}
{{- if and (include "nodesmith.gates" . | fromJson).CapacityBuffer (not .Values.canary) }}
{{- $kinds = append $kinds "CapacityBuffer" }}
{{- end }}
{{- $looking := and (eq .Values.crds "ifMissing") (not .Values.dryRun) (lookup "v1" "Namespace" "" "kube-system") }}
{{- $ours := dict "meta.helm.sh/release-name" .Release.Name "meta.helm.sh/release-namespace" .Release.Namespace }}
{{- range .Files.Get "files/crds.yaml" | splitList "\n---\n" }}
{{- $crd := fromYaml . }}
{{- if $.Values.canary }}
{{- $_ := set $crd.spec "group" "nodesmith.dev" }}
{{- $_ := unset $crd.spec.names "shortNames" }}
{{- end }}
{{- $name := printf "%s.%s" $crd.spec.names.plural $crd.spec.group }}
{{- $wanted := eq $.Values.crds "always" }}
{{- if $looking }}
{{- $found := lookup $crd.apiVersion $crd.kind "" $name }}
{{- $owner := pick (dig "metadata" "annotations" dict $found) "meta.helm.sh/release-name" "meta.helm.sh/release-namespace" }}
{{- $wanted = or (not $found) (deepEqual $owner $ours) }}
{{- end }}
{{- if and $wanted (has $crd.spec.names.kind $kinds) }}
{{- /* To delete a definition would delete every pool or claim, and with them the nodes. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
---
{{ set $crd "metadata" (dict "name" $name "annotations" $keep) | toYaml }}
{{- end }}
{{- end }}
