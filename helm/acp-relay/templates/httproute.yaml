{{- with .Values.httpRoute }}
{{- if .enabled -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "relay.metadata" (dict "root" $ "annotations" .annotations) }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "relay.name" $ }}, port: {{ $.Values.service.port }}}
      # The timeout covers a whole response, and a stream has no end. Zero turns it off.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
