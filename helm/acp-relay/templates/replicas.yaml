{{- if not (or (.Values.archive).url .Values.settings.retention) }}
{{- fail (join "\n" (list
  "Choose where old sessions go, because nothing expires by default and Redis holds everything in memory. Set one or both:"
  "  archive.url         A bucket, such as s3://BUCKET/FOLDER. Idle sessions move there and stay readable. See docs/how-to/archive.md."
  "  settings.retention  Seconds after its last append until a session is erased, such as 2592000 for 30 days. Or forever, which erases"
  "                      nothing: with no archive, Redis then fills up, and refuses appends when it is full. See docs/how-to/size.md.")) }}
{{- end }}
{{- $settings := deepCopy .Values.settings }}
{{- $workerKeys := include "relay.workerKeys" $ | fromYaml }}
{{- /* A pool at zero must still have its metrics, and its prompts must outlast a cold start. */}}
{{- range $pool := .Values.workers }}
{{- with .autoscaling }}
{{- $named := printf "%s=%d" $pool.name (int (.queueTimeout | default 600)) }}
{{- $_ := set $settings "pool" (append ($settings.pool | default list) $named) }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "relay.metadata" (dict "root" $) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- include "relay.rollout" (list $ .Values "replica") | nindent 2 }}
      # After its drain, a replica gives the last requests 5 s.
      terminationGracePeriodSeconds: {{ addf (get $settings "drain-delay") (get $settings "drain-seconds") 10 | ceil | int }}
      containers:
        - name: relay
          {{- include "relay.image" (list $ .Values.image) | nindent 10 }}
          command: [relay, serve]
          ports:
            - {name: http, containerPort: 8750}
            - {name: metrics, containerPort: 9750}
          env:
            - name: RELAY_LISTEN_PORT
              value: "8750"
            {{- include "relay.settings" $settings | trim | nindent 12 }}
            {{- with include "relay.formatGate" $ }}{{ nindent 12 . }}{{ end }}
            {{- include "relay.redisEnv" $ | trim | nindent 12 }}
            {{- with include "relay.archiveEnv" $ }}{{ trim . | nindent 12 }}{{ end }}
            {{- with include "relay.webhookEnv" $ }}{{ trim . | nindent 12 }}{{ end }}
            {{- if include "relay.jwtSecret" $ }}
            - {name: RELAY_JWT_SECRET_FILE, value: /etc/relay/jwt-secret}
            {{- end }}
            {{- with .Values.auth.jwksUrl }}
            - {name: RELAY_JWKS_URL, value: {{ quote . }}}
            {{- end }}
            {{- if .Values.auth.accessKeys.existingSecret }}
            - {name: RELAY_ACCESS_KEYS, value: /etc/relay/access-keys.json}
            {{- end }}
            {{- if $workerKeys }}
            - {name: RELAY_WORKER_KEYS, value: /etc/worker-keys}
            {{- end }}
            {{- if .Values.auth.anonymous }}
            - {name: RELAY_ALLOW_ANONYMOUS, value: "true"}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "relay.withArchiveSecret" $ | fromYaml | include "relay.container" | nindent 10 }}
          {{- include "relay.probes" (list .Values "http") | trim | nindent 10 }}
          volumeMounts:
            - {name: relay-secrets, mountPath: /etc/relay, readOnly: true}
            {{- if $workerKeys }}
            - {name: relay-worker-keys, mountPath: /etc/worker-keys, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: relay-secrets
          projected:
            {{- $files := print (include "relay.jwtFile" $) (include "relay.redisFiles" $) (include "relay.webhookFile" $) | fromYamlArray }}
            {{- with .Values.auth.accessKeys.existingSecret }}
            {{- $item := dict "key" $.Values.auth.accessKeys.key "path" "access-keys.json" }}
            {{- $files = append $files (dict "secret" (dict "name" . "items" (list $item))) }}
            {{- end }}
            sources: {{- toYaml $files | nindent 14 }}
        {{- with $workerKeys }}
        # Each is optional, so that a missing Secret locks out one pool and does not keep replicas from starting.
        - name: relay-worker-keys
          projected:
            sources:
              {{- range $pool, $keys := . }}
              - secret:
                  name: {{ quote $keys.secret }}
                  items: [{key: {{ quote $keys.key }}, path: {{ quote $pool }}}]
                  optional: true
              {{- end }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
