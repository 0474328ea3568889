{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and .cpu (not (dig "requests" "cpu" "" $.Values.resources)) }}
{{- fail "autoscaling.cpu is a percentage of resources.requests.cpu, which is not set" }}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "relay.metadata" (dict "root" $) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "relay.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .cpu }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- with .openStreams }}
    - type: Pods
      pods:
        metric: {name: relay_open_streams}
        target: {type: AverageValue, averageValue: "{{ int . }}"}
    {{- end }}
  # The readers of a replica that goes all reconnect, so only one goes at a time.
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
{{- end }}
