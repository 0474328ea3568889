{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $relays := merge (include "relay.release" $ | fromYaml) (dict "acp-relay/runs-relay" "true") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "relay.metadata" (dict "root" $) }}
spec:
  podSelector:
    matchLabels: {{- toYaml $relays | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Only replicas have a port of this name, so nothing reaches what an agent may listen on.
    - ports: [{port: http}]
      {{- with .httpFrom }}
      from:
        - podSelector:
            matchLabels: {{- include "relay.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: metrics}]
      {{- with .metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if not $.Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "relay.metadata" (dict "root" $ "suffix" "redis") }}
spec:
  podSelector:
    matchLabels: {{- include "relay.selector" (list $ "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: redis}]
      from:
        - podSelector:
            matchLabels: {{- toYaml $relays | nindent 14 }}
        {{- with .redisFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
