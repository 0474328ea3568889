{{- /* Each is generated once. Helm never deletes it, so no upgrade, rollback or reinstall changes it. */}}
{{- $wanted := dict }}
{{- if and (include "relay.jwtSecret" $) (not .Values.auth.jwtSecret.existingSecret) }}
{{- $_ := set $wanted "jwt" .Values.auth.jwtSecret.key }}
{{- end }}
{{- if not (or .Values.redis.url .Values.redis.password.existingSecret) }}
{{- $_ := set $wanted "redis" .Values.redis.password.key }}
{{- end }}
{{- range $suffix, $key := $wanted }}
{{- $present := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" (include "relay.name" $) $suffix) }}
---
apiVersion: v1
kind: Secret
{{ include "relay.metadata" (dict "root" $ "suffix" $suffix "annotations" (dict "helm.sh/resource-policy" "keep")) }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $present | quote }}
{{- end }}
