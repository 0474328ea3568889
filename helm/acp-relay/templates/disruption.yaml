{{- if .Values.podDisruptionBudget.enabled }}
{{- $components := list "replica" }}
{{- range .Values.workers }}{{ $components = append $components (print "worker-" .name) }}{{ end }}
{{- range $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "relay.metadata" (dict "root" $ "suffix" .) }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "relay.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
