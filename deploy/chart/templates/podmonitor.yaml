{{- if .Values.podMonitor.enabled }}
{{- if or (hasPrefix "127." .Values.listen.address) (eq .Values.listen.address "::1") }}
{{- fail "Prometheus cannot reach a node's loopback: with podMonitor.enabled, also set listen.address=0.0.0.0" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "webhook-tracer.name" . }}
  namespace: {{ .Values.namespace }}
  labels:
    {{- include "webhook-tracer.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "webhook-tracer.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
