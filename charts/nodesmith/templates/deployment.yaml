{{- $controller := .Values.controller }}
{{- $selector := include "nodesmith.selector" . | fromJson }}
{{- $pod := pick .Values "affinity" "dnsConfig" "dnsPolicy" "hostNetwork" "imagePullSecrets" "initContainers" "nodeSelector" "priorityClassName" "schedulerName" "tolerations" "topologySpreadConstraints" | deepCopy }}
{{- $_ := set $pod "securityContext" .Values.podSecurityContext }}
{{- $_ := set $pod "volumes" .Values.extraVolumes }}
{{- include "nodesmith.selectOwnPods" (list $ $pod.topologySpreadConstraints) }}
{{- range pick ($pod.affinity | default dict) "podAffinity" "podAntiAffinity" }}
{{- range . }}{{ include "nodesmith.selectOwnPods" (list $ .) }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "nodesmith.metadata" (dict "root" $) }}
spec:
  {{- /* A dry run holds no Lease, so a second replica would log and count everything again. */}}
  replicas: {{ .Values.dryRun | ternary (min 1 .Values.replicas) .Values.replicas }}
  revisionHistoryLimit: {{ .Values.revisionHistoryLimit }}
  strategy: {{ .Values.strategy | default dict | toJson }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $selector (.Values.podLabels | default dict) (.Values.additionalLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "nodesmith.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      {{- /* A Service named metrics would otherwise set METRICS_PORT. */}}
      enableServiceLinks: false
      {{- if not (kindIs "invalid" .Values.terminationGracePeriodSeconds) }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- end }}
      {{- range $field, $value := $pod }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $controller.containerName | quote }}
          image: {{ include "nodesmith.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - run
            - --provider={{ .Values.provider }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- if .Values.canary }}
            - --canary
            {{- end }}
          env:
            {{- $variables := include "nodesmith.variables" . | fromJson }}
            {{- range $controller.env }}{{ $_ := unset $variables .name }}{{ end }}
            {{- range $name, $value := $variables }}
            {{- if not (has (toString $value) (list "" "<nil>")) }}
            - name: {{ $name }}
              value: {{ toString $value | quote }}
            {{- end }}
            {{- end }}
            {{- with $controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http-metrics, containerPort: {{ $controller.metrics.port }}, protocol: TCP}
            - {name: http, containerPort: {{ $controller.healthProbe.port }}, protocol: TCP}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 30
          securityContext:
            {{- $context := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
            {{- range $field, $value := $controller.securityContext }}
            {{- if or $value (not (kindIs "map" $value)) }}{{ $_ := set $context $field $value }}{{ end }}
            {{- end }}
            {{- toYaml $context | nindent 12 }}
          {{- /* Not a default in values.yaml, which Helm would merge with the user's lower limits. */}}
          {{- $resources := $controller.resources | default (dict "requests" (dict "cpu" "1" "memory" "1Gi")) }}
          {{- range $field, $value := dict "envFrom" $controller.envFrom "resources" $resources "volumeMounts" $controller.extraVolumeMounts }}
          {{- if $value }}
          {{- dict $field $value | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
        {{- range $sidecar := deepCopy ($controller.sidecarContainer | default list) }}
        {{- with concat ($sidecar.volumeMounts | default list) ($controller.extraVolumeMounts | default list) ($controller.sidecarVolumeMounts | default list) }}
        {{- $_ := set $sidecar "volumeMounts" . }}
        {{- end }}
        {{- list $sidecar | toYaml | nindent 8 }}
        {{- end }}
{{- if not .Values.dryRun }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "nodesmith.metadata" (dict "root" $ "name" .Values.podDisruptionBudget.name) }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
