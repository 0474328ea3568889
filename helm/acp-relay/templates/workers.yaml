{{- $workerKeys := include "relay.workerKeys" $ | fromYaml }}
{{- range $given := .Values.workers }}
{{- $usual := dict
  "replicas" 1
  "podSecurityContext" $.Values.podSecurityContext
  "resources" (dict "requests" (dict "cpu" "250m" "memory" "512Mi") "limits" (dict "memory" "4Gi")) }}
{{- $pool := deepCopy $given }}
{{- range $key, $value := $usual }}
{{- if not (hasKey $pool $key) }}{{ $_ := set $pool $key $value }}{{ end }}
{{- end }}
{{- $settings := mergeOverwrite (dict "work-dir" "/work") (deepCopy $.Values.settings) (.settings | default dict) }}
{{- range include "relay.replicaOnlySettings" $ | fromYamlArray }}{{ $_ := unset $settings . }}{{ end }}
{{- $component := print "worker-" .name }}
{{- $keys := get $workerKeys .name }}
{{- $kind := empty .persistence | ternary "Deployment" "StatefulSet" }}
{{- $longest := empty .persistence | ternary 63 52 }}
{{- if gt (len (print (include "relay.name" $) "-" $component)) $longest }}
{{- fail (printf "workers: %s makes a name of over %d characters; shorten it or set fullnameOverride" .name $longest) }}
{{- end }}
{{- if and (include "relay.usesCloudIdentity" $) .serviceAccountName (eq (toString .serviceAccountName) (toString $.Values.serviceAccountName)) }}
{{- fail (printf "workers: the pool %s has the replicas' serviceAccountName, so its agents could use the bucket. A worker needs no rights there: remove the name, or give the pool an account of its own" .name) }}
{{- end }}
{{- /* A worker can write to these three, which are empty unless the pool mounts its own. */}}
{{- $scratch := dict "/work" "relay-work" "/home/agent" "relay-home" "/tmp" "relay-tmp" }}
{{- range .volumeMounts }}{{ $_ := unset $scratch (clean .mountPath) }}{{ end }}
{{- if and .persistence (not (hasKey $scratch "/work")) }}
{{- fail (printf "workers: the pool %s has both persistence and a volume of its own at /work" .name) }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ $kind }}
{{ include "relay.metadata" (dict "root" $ "suffix" $component) }}
spec:
  {{- with .persistence }}
  serviceName: {{ include "relay.name" $ }}-metrics
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: relay-work
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson .storage }}}
  {{- end }}
  {{- if not .autoscaling }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  {{- include "relay.rollout" (list $ $pool $component) | nindent 2 }}
      # A worker exits as soon as its turns have ended, so this is only the longest that it may take.
      terminationGracePeriodSeconds: {{ include "relay.workerGrace" $settings }}
      # This makes the pause container process 1, which reaps what agents leave behind.
      shareProcessNamespace: true
      containers:
        - name: worker
          {{- include "relay.image" (list $ (.image | default $.Values.image)) | nindent 10 }}
          command: [relay, worker, --agent, {{ quote .name }}, --]
          {{- with .command }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          workingDir: /work
          ports:
            - {name: metrics, containerPort: 9750}
          env:
            {{- include "relay.settings" $settings | trim | nindent 12 }}
            {{- with include "relay.formatGate" $ }}{{ nindent 12 . }}{{ end }}
            - {name: RELAY_URL, value: "http://{{ include "relay.name" $ }}:{{ $.Values.service.port }}"}
            {{- if $keys }}
            - {name: RELAY_TOKEN_FILE, value: /etc/relay/worker-keys}
            {{- end }}
            {{- range $variable, $endpoint := dict "RELAY_AG_UI" .agUi "RELAY_AI_SDK" .aiSdk "RELAY_OPENAI" .openai }}
            {{- with $endpoint }}
            - {name: {{ $variable }}, value: {{ quote .url }}}
            {{- if (.headers).existingSecret }}
            - name: {{ $variable }}_HEADERS
              valueFrom: {secretKeyRef: {name: {{ quote .headers.existingSecret }}, key: {{ quote .headers.key }}}}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- with .openai }}
            {{- if (.apiKey).existingSecret }}
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: {{ quote .apiKey.existingSecret }}, key: {{ quote .apiKey.key }}}}
            {{- end }}
            {{- with .instructions }}
            - {name: RELAY_INSTRUCTIONS, value: {{ replace "$" "$$" . | toJson }}}
            {{- end }}
            {{- end }}
            {{- $env := .env | default list }}
            {{- $set := list }}
            {{- range $env }}{{ $set = append $set .name }}{{ end }}
            {{- if not (has "HOME" $set) }}
            {{- $env = prepend $env (dict "name" "HOME" "value" "/home/agent") }}
            {{- end }}
            {{- toYaml $env | nindent 12 }}
          {{- include "relay.container" $pool | nindent 10 }}
          {{- include "relay.probes" (list $pool "metrics") | trim | nindent 10 }}
          volumeMounts:
            {{- if $keys }}
            - {name: relay-secrets, mountPath: /etc/relay, readOnly: true}
            {{- end }}
            {{- range $path, $name := $scratch }}
            - {name: {{ $name }}, mountPath: {{ $path }}}
            {{- end }}
            {{- with .volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- with $keys }}
        - name: relay-secrets
          projected:
            sources:
              - secret:
                  name: {{ quote .secret }}
                  items: [{key: {{ quote .key }}, path: worker-keys}]
        {{- end }}
        {{- range empty .persistence | ternary $scratch (omit $scratch "/work") }}
        - {name: {{ . }}, emptyDir: {}}
        {{- end }}
        {{- with .volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- with .autoscaling }}
{{- if not $.Values.serviceMonitor.enabled }}
{{- fail "workers: autoscaling goes by the job that the ServiceMonitor makes, so set serviceMonitor.enabled" }}
{{- end }}
{{- if gt (int (.minReplicas | default 0)) (int .maxReplicas) }}
{{- fail (printf "workers: the minReplicas of %s is above its maxReplicas" $pool.name) }}
{{- end }}
{{- $own := printf "{job=\"%s-metrics\", namespace=%q, agent=%q}" (include "relay.name" $) $.Release.Namespace $pool.name }}
{{- $turns := get $settings "max-turns" | default 8 }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "relay.metadata" (dict "root" $ "suffix" $component) }}
spec:
  scaleTargetRef: {kind: {{ $kind }}, name: {{ include "relay.name" $ }}-{{ $component }}}
  minReplicaCount: {{ .minReplicas | default 0 }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ hasKey . "cooldownSeconds" | ternary .cooldownSeconds 900 | int }}
  # Without Prometheus, nobody could wake a pool that is at zero.
  fallback: {failureThreshold: 3, replicas: {{ max 1 $pool.replicas (.minReplicas | default 0) }}}
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own name for it could be too long.
      name: {{ include "relay.name" $ }}-{{ $component }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        {{- /* Every replica sees the whole queue. A draining worker's turns are no work for another. */}}
        query: >-
          max(relay_waiting_prompts{{ $own }})
          + (sum(relay_worker_running_turns{{ $own }} unless relay_worker_draining{{ $own }} == 1) or vector(0))
        threshold: {{ .turnsPerWorker | default $turns | int | quote }}
        ignoreNullValues: "false"
        {{- with .metadata }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .authenticationRef }}
      authenticationRef: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
