{{- $mints := include "relay.jwtSecret" $ }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
apiVersion: v1
kind: Pod
{{ include "relay.metadata" (dict "root" $ "suffix" "test" "annotations" $hook "labels" (dict "app.kubernetes.io/component" "test")) }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  {{- include "relay.pod" (list $ .Values) | nindent 2 }}
  containers:
    - name: test
      {{- include "relay.image" (list $ .Values.image) | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          {{- if or $mints .Values.auth.anonymous }}
          session=helm-test-`date +%s`
          {{- if $mints }}
          RELAY_TOKEN=`relay token --scope read,publish,admin --session $session --ttl 120`
          export RELAY_TOKEN
          {{- end }}
          echo '{"jsonrpc":"2.0","id":1,"result":{"stopReason":"end_turn"}}' | relay publish $session
          relay tail $session --until now --json | grep end_turn
          relay delete $session
          {{- else }}
          # Only your own issuer can make a token, so this checks that a replica is ready and asks for one.
          python -c 'import os, httpx2; httpx2.get(os.environ["RELAY_URL"] + "/readyz").raise_for_status()'
          relay sessions 2>&1 | grep credential
          {{- end }}
      env:
        - {name: RELAY_URL, value: "http://{{ include "relay.name" $ }}:{{ .Values.service.port }}"}
        {{- include "relay.settings" (pick .Values.settings "jwt-issuer" "jwt-audience") | trim | nindent 8 }}
        {{- if $mints }}
        - {name: RELAY_JWT_SECRET_FILE, value: /etc/relay/jwt-secret}
        {{- end }}
      {{- include "relay.container" (pick .Values "resources" "securityContext") | nindent 6 }}
      volumeMounts:
        - {name: relay-secrets, mountPath: /etc/relay, readOnly: true}
  volumes:
    - name: relay-secrets
      projected:
        sources: {{- include "relay.jwtFile" $ | fromYamlArray | toYaml | nindent 10 }}
