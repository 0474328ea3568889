{{- with .Values.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "relay.metadata" (dict "root" $ "labels" .labels) }}
spec:
  selector:
    matchLabels: {{- include "relay.selector" (list $ "metrics") | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}

{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- /* The operator names a job after its Service. Each release alerts on its own pods alone. */}}
{{- $own := printf "job=\"%s-metrics\", namespace=%q" (include "relay.name" $) $.Release.Namespace }}
{{- $rules := $.Files.Get "files/alerts.yaml" | replace "job=\"acp-relay\"" $own | fromYaml }}
{{- with $url := .runbookUrl }}
{{- range $rules.groups }}
{{- range .rules }}{{ $_ := set .annotations "runbook_url" (print $url "#" (lower .alert)) }}{{ end }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "relay.metadata" (dict "root" $ "labels" .labels) }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "relay.metadata" (dict "root" $ "suffix" "dashboard" "labels" .labels "annotations" .annotations) }}
data:
  acp-relay.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
