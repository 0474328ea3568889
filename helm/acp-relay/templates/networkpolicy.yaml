{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $relays := merge (include "relay.release" $ | fromYaml) (dict "acp-relay/runs-relay" "true") }}
{{- $workers := merge (include "relay.release" $ | fromYaml) (dict "acp-relay/worker" "true") -}}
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
        - podSelector:
            matchLabels: {{- toYaml $workers | nindent 14 }}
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
        # These are the replicas. Workers of chart 0.2.0 match too, and need Redis to finish their turns in an upgrade.
        - podSelector:
            matchLabels: {{- toYaml $relays | nindent 14 }}
            matchExpressions: [{key: acp-relay/worker, operator: DoesNotExist}]
        {{- with .redisFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- range $.Values.workers }}
{{- if and (or .agUi .aiSdk .openai) (not .egress) }}
{{- fail (printf "workers: networkPolicy limits what the pool %s can reach. Let it reach its endpoint with egress.rules, or with egress.internet: true for a public one. See docs/how-to/deploy.md" .name) }}
{{- end }}
{{- $component := print "worker-" .name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "relay.metadata" (dict "root" $ "suffix" $component) }}
spec:
  podSelector:
    matchLabels: {{- merge (include "relay.selector" (list $ $component) | fromYaml) $workers | toYaml | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 8750}]
      to:
        - podSelector:
            matchLabels: {{- include "relay.selector" (list $ "replica") | nindent 14 }}
    # DNS may run on the node or in any namespace. OpenShift's pods serve it on 5353.
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 5353, protocol: UDP}, {port: 5353}]
    {{- if dig "internet" true (.egress | default dict) }}
    # The web and Git. Private addresses are left out, and so are those at which clouds hand out a node's identity.
    - ports: [{port: 443}, {port: 80}, {port: 22}]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16, 168.63.129.16/32]
        - ipBlock:
            cidr: "::/0"
            except: ["fc00::/7", "fe80::/10"]
    {{- end }}
    {{- with (.egress).rules }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
