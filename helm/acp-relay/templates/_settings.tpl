{{/* Settings as variables. toJson keeps 1000000 from becoming 1e+06, and $$ is Kubernetes's plain $. */}}
{{- define "relay.settings" -}}
{{- range $name, $value := merge (deepCopy .) (dict "host" "0.0.0.0") }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- if kindIs "slice" $value }}{{ $text = join " " $value }}{{ end }}
- name: RELAY_{{ $name | upper | replace "-" "_" }}
  value: {{ $text | replace "$" "$$" | quote }}
{{- end }}
- name: RELAY_METRICS_LISTEN_PORT
  value: "9750"
{{- end }}

{{/* The Secret that holds the JWT secret, or nothing if tokens are checked in another way. */}}
{{- define "relay.jwtSecret" -}}
{{- with .Values.auth }}
{{- if .jwtSecret.existingSecret }}{{ .jwtSecret.existingSecret }}
{{- else if not (or .jwksUrl .accessKeys.existingSecret .anonymous) }}{{ include "relay.name" $ }}-jwt
{{- end }}
{{- end }}
{{- end }}

{{/* The Secret that holds Redis's password, or nothing for an outside Redis that has none. */}}
{{- define "relay.redisSecret" -}}
{{- with .Values.redis }}
{{- if .password.existingSecret }}{{ .password.existingSecret }}
{{- else if not .url }}{{ include "relay.name" $ }}-redis
{{- end }}
{{- end }}
{{- end }}

{{/* The name and the key of each Secret that the Job of prepare.yaml generates if it is missing. */}}
{{- define "relay.generatedSecrets" -}}
{{- $secrets := dict }}
{{- if and (include "relay.jwtSecret" .) (not .Values.auth.jwtSecret.existingSecret) }}
{{- $_ := set $secrets (include "relay.jwtSecret" .) .Values.auth.jwtSecret.key }}
{{- end }}
{{- if and (include "relay.redisSecret" .) (not .Values.redis.password.existingSecret) }}
{{- $_ := set $secrets (include "relay.redisSecret" .) .Values.redis.password.key }}
{{- end }}
{{- range include "relay.workerKeys" . | fromYaml }}
{{- if .generated }}{{ $_ := set $secrets .secret .key }}{{ end }}
{{- end }}
{{- toYaml $secrets }}
{{- end }}

{{- define "relay.redisEnv" -}}
{{- $redis := .Values.redis }}
{{- $url := $redis.url | default (printf "redis://%s-redis:6379" (include "relay.name" .)) }}
{{- $query := list }}
{{- if $redis.ca.existingSecret }}
{{- $query = append $query "ssl_ca_certs=/etc/relay/redis-ca.crt" }}
{{- end }}
{{- if $redis.clientCertificate.existingSecret }}
{{- $query = append $query "ssl_certfile=/etc/relay/redis.crt&ssl_keyfile=/etc/relay/redis.key" }}
{{- end }}
{{- if $query }}
{{- $url = print $url (contains "?" $url | ternary "&" "?") (join "&" $query) }}
{{- end }}
- name: RELAY_REDIS
  value: {{ $url | quote }}
{{- if $redis.password.asFile }}
- {name: RELAY_REDIS_PASSWORD_FILE, value: /etc/relay/redis-password}
{{- else if include "relay.redisSecret" . }}
- name: RELAY_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "relay.redisSecret" . | quote }}, key: {{ quote $redis.password.key }}}
{{- end }}
{{- with $redis.sentinelPassword.existingSecret }}
- name: RELAY_SENTINEL_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ quote $redis.sentinelPassword.key }}}
{{- end }}
{{- end }}

{{- define "relay.archiveEnv" -}}
{{- $archive := .Values.archive | default dict }}
{{- range $name, $value := dict "" $archive.url "_REGION" $archive.region "_ENDPOINT" $archive.endpoint }}
{{- with $value }}
- {name: RELAY_ARCHIVE{{ $name }}, value: {{ . | replace "$" "$$" | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "relay.webhookEnv" -}}
{{- $webhook := .Values.webhook | default dict }}
{{- with $webhook.url }}
- {name: RELAY_WEBHOOK, value: {{ . | replace "$" "$$" | quote }}}
{{- end }}
{{- with ($webhook.urlFrom).existingSecret }}
- name: RELAY_WEBHOOK
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ $webhook.urlFrom.key | default "webhook-url" | quote }}}
{{- end }}
{{- if ($webhook.secret).existingSecret }}
- {name: RELAY_WEBHOOK_SECRET_FILE, value: /etc/relay/webhook-secret}
{{- else if or $webhook.url ($webhook.urlFrom).existingSecret }}
{{- fail "webhook: name the Secret that signs them in webhook.secret.existingSecret. See docs/how-to/notify.md" }}
{{- end }}
{{- end }}

{{/* The replicas' values for `relay.container`, with the archive's Secret among their variables. */}}
{{- define "relay.withArchiveSecret" -}}
{{- $values := pick .Values "securityContext" "resources" "envFrom" }}
{{- with ((.Values.archive).credentials).existingSecret }}
{{- $source := dict "prefix" "RELAY_ARCHIVE_" "secretRef" (dict "name" .) }}
{{- $_ := set $values "envFrom" (append ($values.envFrom | default list) $source) }}
{{- end }}
{{- toYaml $values }}
{{- end }}

{{/* Sources of the replicas' volume at /etc/relay. */}}
{{- define "relay.redisFiles" -}}
{{- if .Values.redis.password.asFile }}
- secret:
    name: {{ include "relay.redisSecret" . | quote }}
    items: [{key: {{ quote .Values.redis.password.key }}, path: redis-password}]
{{- end }}
{{- with .Values.redis.ca.existingSecret }}
- secret:
    name: {{ quote . }}
    items: [{key: {{ quote $.Values.redis.ca.key }}, path: redis-ca.crt}]
{{- end }}
{{- with .Values.redis.clientCertificate.existingSecret }}
- secret:
    name: {{ quote . }}
    items: [{key: tls.crt, path: redis.crt}, {key: tls.key, path: redis.key}]
{{- end }}
{{- end }}

{{- define "relay.jwtFile" -}}
{{- with include "relay.jwtSecret" . }}
- secret:
    name: {{ quote . }}
    items: [{key: {{ quote $.Values.auth.jwtSecret.key }}, path: jwt-secret}]
{{- end }}
{{- end }}

{{- define "relay.webhookFile" -}}
{{- with ((.Values.webhook).secret).existingSecret }}
- secret:
    name: {{ quote . }}
    items: [{key: {{ $.Values.webhook.secret.key | default "webhook-secret" | quote }}, path: webhook-secret}]
{{- end }}
{{- end }}

{{/* A Kubernetes quantity, such as 1.5Gi, in bytes. */}}
{{- define "relay.bytes" -}}
{{- $text := kindIs "string" . | ternary . (toJson .) }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[A-Za-z]*$" $text)) | int64 }}
{{- end }}
