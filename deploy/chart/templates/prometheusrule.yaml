{{- if .Values.alertRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "webhook-tracer.name" . }}
  namespace: {{ .Values.namespace }}
  labels:
    {{- include "webhook-tracer.labels" . | nindent 4 }}
    {{- with .Values.alertRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
