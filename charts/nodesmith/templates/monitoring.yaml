{{- $selector := include "nodesmith.selector" . }}
{{- $monitor := .Values.serviceMonitor }}
apiVersion: v1
kind: Service
{{ include "nodesmith.metadata" (dict "root" $ "annotations" .Values.service.annotations) }}
spec:
  selector: {{ $selector }}
  ports:
    - {name: http-metrics, port: {{ .Values.controller.metrics.port }}, targetPort: http-metrics, protocol: TCP}
{{- if and $monitor.enabled (not (include "nodesmith.lacksServiceMonitors" .)) }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "nodesmith.metadata" (dict "root" $ "labels" $monitor.additionalLabels) }}
spec:
  {{- with $monitor.sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  namespaceSelector:
    matchNames: [{{ quote .Release.Namespace }}]
  selector:
    matchLabels: {{ $selector }}
  endpoints:
    {{- $endpoint := merge (dict) ($monitor.endpointConfig | default dict) (pick $monitor "relabelings" "metricRelabelings") (dict "port" "http-metrics" "path" "/metrics") }}
    {{- list $endpoint | toYaml | nindent 4 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "nodesmith.metadata" (dict "root" $ "labels" .Values.grafanaDashboard.labels) }}
data:
  nodesmith.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "nodesmith.metadata" (dict "root" $ "labels" .Values.prometheusRule.additionalLabels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
