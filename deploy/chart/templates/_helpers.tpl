{{/* `collect` finds pods by the name. The instance keeps the DaemonSet from adopting a static pod. */}}
{{- define "webhook-tracer.labels" -}}
app.kubernetes.io/name: webhook-tracer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "webhook-tracer.name" -}}
{{ ternary .Release.Name (printf "%s-webhook-tracer" .Release.Name) (contains "webhook-tracer" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "webhook-tracer.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "webhook-tracer.probe" -}}
{{- if not (has .Values.listen.address (list "0.0.0.0" "::")) -}}
host: {{ .Values.listen.address | quote }}
{{ end -}}
port: http
{{- end }}
