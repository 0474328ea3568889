apiVersion: v1
kind: Service
{{ include "relay.metadata" (dict "root" $ "annotations" .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "relay.selector" (list $ "replica") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http, appProtocol: http}
---
# Apart from the Service above, so that no Ingress or load balancer leads to the metrics.
apiVersion: v1
kind: Service
{{ include "relay.metadata" (dict "root" $ "suffix" "metrics" "labels" (dict "app.kubernetes.io/component" "metrics")) }}
spec:
  clusterIP: None
  # A draining pod is not ready, and is still worth watching.
  publishNotReadyAddresses: true
  selector:
    {{- include "relay.release" $ | nindent 4 }}
    acp-relay/runs-relay: "true"
  ports:
    - {name: metrics, port: 9750, targetPort: metrics}
