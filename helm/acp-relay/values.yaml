# docs/how-to/deploy.md explains these values. values.schema.json refuses any other.

fullnameOverride: ""

# No image is published. Build deploy/Dockerfile, push it, and name it here.
image:
  repository: acp-relay
  # Without a tag, the chart's version. To pin a digest, write 0.3.0@sha256:….
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# Any setting of docs/reference/settings.md, by its flag without the dashes, such as `retention: 86400` or
# `cors-origin: [https://app.example.com]`. Workers get these too, except those about Redis and the
# archive, and retention and max-frames, which are the whole install's. Secrets go under auth and redis.
# You must set `retention` (seconds, or forever), archive.url, or both.
settings:
  log-format: json
  # Long enough for a pod's removal to reach every proxy. The grace period follows these two.
  drain-delay: 5
  drain-seconds: 10

# With none of these, the chart generates a JWT secret once, and never changes it.
auth:
  # HS256 secrets of 32 bytes or more, one a line.
  jwtSecret: {existingSecret: "", key: jwt-secret}
  # This also needs jwt-issuer and jwt-audience under settings.
  jwksUrl: ""
  # The JSON list of DataWorks access keys.
  accessKeys: {existingSecret: "", key: access-keys.json}
  # Lets whoever reaches the Service read, write and delete every session.
  anonymous: false

redis:
  # An outside Redis, Sentinel or Cluster, without its password. With no URL, the chart runs one Redis.
  url: ""
  # The bundled Redis gets a generated password unless you name one. With asFile, replicas follow the
  # Secret with no restart.
  password: {existingSecret: "", key: redis-password, asFile: false}
  sentinelPassword: {existingSecret: "", key: sentinel-password}
  # For a rediss URL: the authority that signed the server's certificate, if it is a private one,
  # and a kubernetes.io/tls Secret, if the server asks for a client certificate.
  ca: {existingSecret: "", key: ca.crt}
  clientCertificate: {existingSecret: ""}
  bundled:
    image:
      repository: redis
      tag: "8.2"
      pullPolicy: IfNotPresent
    # maxmemory is two thirds of the memory limit. The rest is for buffers and for rewriting the file.
    resources:
      requests: {cpu: 100m, memory: 1Gi}
      limits: {memory: 1Gi}
    # Kubernetes does not let an upgrade change these two.
    storage: 8Gi
    storageClass: ""
    # everysec is faster on a slow disk, and can lose the last seconds when the node fails.
    appendfsync: always
    podSecurityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}
    podAnnotations: {}
    podLabels: {}
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}

# A bucket for older entries: see docs/how-to/archive.md. `archive-after` goes under settings.
archive:
  # s3://BUCKET/FOLDER, gs://… or az://…
  url: ""
  # For S3 and its likes.
  region: ""
  endpoint: ""
  # Each key of the Secret becomes a RELAY_ARCHIVE_* variable, such as ACCESS_KEY_ID and SECRET_ACCESS_KEY.
  # For a workload identity, leave this empty and set the replicas' serviceAccountName. Workers need neither.
  credentials: {existingSecret: ""}

# Where replicas post events, such as the end of a turn: see docs/how-to/notify.md.
webhook:
  url: ""
  # In place of url, if that holds a password or a token.
  urlFrom: {existingSecret: "", key: webhook-url}
  # Secrets that sign them, one a line. Replicas follow this Secret with no restart.
  secret: {existingSecret: "", key: webhook-secret}

# Pools of `relay worker`. A pool needs a name, and `openai`, `aiSdk`, `agUi` or an image that holds both
# relay and the agent, with the agent's command. It also takes replicas, settings, and every key from
# `resources` to `topologySpreadConstraints` below. Its pods get the relay's URL and the pool's key, and
# nothing for Redis or the bucket.
workers: []
#  - name: coder
#    image: {repository: registry.example.com/coder, tag: "1.0"}
#    command: [my-agent, --acp]
#    settings: {max-turns: 4, setup: /opt/setup.sh, allow-config: [mode=plan], approve: [read]}
#    envFrom: [{secretRef: {name: model-keys}}]
#    # Keys of 32 characters or more, one a line. Without this, the chart generates one.
#    keys: {existingSecret: coder-keys, key: worker-keys}
#    # A volume at /work for each pod, which outlasts it. Kubernetes does not let an upgrade change these two.
#    persistence: {storage: 20Gi, storageClass: ""}
#    # With networkPolicy, what it may reach besides the replicas and DNS: ports 443, 80 and 22 of public
#    # addresses, and whatever these NetworkPolicy egress rules allow.
#    egress: {internet: true, rules: []}
#    # With KEDA, in place of replicas. All but the first two are shown with their defaults.
#    autoscaling: {prometheusUrl: "http://prometheus-operated.monitoring:9090", maxReplicas: 10,
#                  minReplicas: 0, cooldownSeconds: 900, queueTimeout: 600}
#  - name: support
#    agUi: {url: "http://support-agent:8000/", headers: {existingSecret: support-agent, key: headers}}
#  - name: assistant
#    aiSdk: {url: "http://my-app:3000/api/chat", headers: {existingSecret: my-app, key: headers}}
#  - name: model
#    openai: {url: "http://vllm:8000/v1", apiKey: {existingSecret: vllm, key: api-key}, instructions: Be brief.}
#    settings: {config: [model=Qwen/Qwen3-8B]}

# Pools whose workers run elsewhere, such as on a laptop or in CI. Each gets a key and no pods.
externalWorkers: []
#  - name: laptop
#    keys: {existingSecret: "", key: worker-keys}

# The replicas' pods. A replica is one process, so it uses one core at most.
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}  # This holds all the budgets of docs/reference/limits.md at once, and 10,000 readers.
env: []
envFrom: []
volumes: []
volumeMounts: []
# These are merged over the chart's own, which meet the `restricted` Pod Security level and fit the drain.
podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
securityContext: {}
startupProbe: {}
readinessProbe: {}
livenessProbe: {}
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Without any, pods are spread over nodes where that is possible.
topologySpreadConstraints: []

# A Job that generates the missing Secrets, and stops the old pods first when the storage format changes.
# Turn it off only if you may not create its Role. Then name existing Secrets, and stop those pods yourself.
prepare:
  enabled: true
  podAnnotations: {}
  podLabels: {}

service:
  type: ClusterIP
  port: 8750
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # A kubernetes.io/tls Secret for that host.
  tlsSecret: ""
  # Merged over the chart's own, which set timeouts, buffering, logging and the body limit for ingress-nginx.
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Targets for each replica; 0 turns one off. CPU is a percentage of the request.
  cpu: 200
  # This needs an adapter that serves relay_open_streams as a custom metric.
  openStreams: 0

# For the replicas, and for each worker pool.
podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# Limits incoming traffic, and each pool's outgoing traffic (see its `egress`). Each list holds NetworkPolicy peers.
networkPolicy:
  enabled: false
  # Who may call the relay besides the pools, and who may scrape metrics. An empty list admits everyone.
  httpFrom: []
  metricsFrom: []
  # Who may reach the bundled Redis besides the replicas, such as your own Publishers.
  redisFrom: []

# These two need the Prometheus Operator. Add the labels by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Where you serve docs/how-to/alerts.md. Each alert links to its entry there.
  runbookUrl: ""

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
