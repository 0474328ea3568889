# Two replicas behind HAProxy, with Redis, an archive, Prometheus and Grafana. Every port is on loopback only.
# It needs three secrets in deploy/.env: docs/how-to/deploy.md shows how to make them.
name: acp-relay

x-relay: &relay
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    RELAY_REDIS: redis://redis:6379
    RELAY_REDIS_PASSWORD: ${REDIS_PASSWORD:?set it in deploy/.env}
    RELAY_ARCHIVE: file:///var/lib/relay/archive
    RELAY_WORKER_KEYS: /etc/worker-keys
    RELAY_JWT_SECRET: ${RELAY_JWT_SECRET:?set it in deploy/.env}
    # The install's policy, which only replicas set. At first nothing expires.
    RELAY_RETENTION: ${RELAY_RETENTION:-}
    # Both are empty unless deploy/.env has them: see docs/how-to/notify.md.
    RELAY_WEBHOOK: ${RELAY_WEBHOOK:-}
    RELAY_WEBHOOK_SECRET: ${RELAY_WEBHOOK_SECRET:-}
    RELAY_LOG_FORMAT: json
  volumes: [archive:/var/lib/relay/archive, ./secrets/worker-keys:/etc/worker-keys:ro]
  read_only: true
  cap_drop: [ALL]
  # Longer than the drain: 2 s unready, 10 s closing streams, 5 s for the last requests.
  stop_grace_period: 22s
  restart: unless-stopped
  depends_on: [redis]
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8750/readyz')"]
    interval: 10s
    timeout: 5s

services:
  redis:
    image: &redis-image redis:8.2
    command: [
      redis-server,
      --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}",
      --appendonly, "yes",
      --appendfsync, always,
      --save, "",
      --maxmemory, 680mb,
      --hash-max-listpack-value, "512",
      --maxmemory-policy, noeviction]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    mem_limit: 1g
    volumes: [redis:/data]
    restart: unless-stopped

  # Takes the text of deleted sessions out of Redis's files.
  redis-rewrite:
    image: *redis-image
    entrypoint: [sh, /etc/rewrite-redis.sh, -h, redis]
    user: redis
    working_dir: /data
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    volumes:
      - redis:/data
      - ../helm/acp-relay/files/rewrite-redis.sh:/etc/rewrite-redis.sh:ro
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    depends_on: [redis]

  relay-1: *relay
  relay-2: *relay

  # Serves the pool `example`, and starts only with `--profile worker`. Put your agent in that Dockerfile.
  # It needs the pool's key in secrets/worker-keys/example: docs/how-to/deploy.md shows how to make it.
  worker:
    profiles: [worker]
    build: {context: .., dockerfile: deploy/node-agent.Dockerfile}
    environment:
      RELAY_URL: http://haproxy:8750
      RELAY_TOKEN_FILE: /etc/relay/worker-keys
      RELAY_METRICS_LISTEN_PORT: "9750"
      RELAY_MAX_TURN_SECONDS: ${MAX_TURN_SECONDS:-7200}
      RELAY_WORK_DIR: /work
      RELAY_LOG_FORMAT: json
    volumes:
      - work:/work
      # Only its own pool's file. If that is missing, Docker must not make a folder in its place.
      - type: bind
        source: ./secrets/worker-keys/example
        target: /etc/relay/worker-keys
        read_only: true
        bind: {create_host_path: false}
    # Of the other services, only HAProxy is on this network.
    networks: [workers]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9750/readyz')"]
      interval: 10s
      timeout: 5s
    # This reaps what agents leave behind.
    init: true
    cap_drop: [ALL]
    # A duration adds up its parts: the longest turn, 8 s more of drain, and 30 s for the worker to stop.
    stop_grace_period: ${MAX_TURN_SECONDS:-7200}s38s
    restart: unless-stopped
    # Compose stops these after the worker, so its last turns can still be stored, read and answered.
    depends_on: [relay-1, relay-2, haproxy]

  haproxy:
    image: haproxy:3.2-alpine
    volumes: [./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports: ["127.0.0.1:8750:8750"]
    networks: [default, workers]
    ulimits: {nofile: 16384}
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/acp-relay/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/acp-relay.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/acp-relay.yaml:ro
      - ../helm/acp-relay/files/dashboard.json:/etc/dashboards/acp-relay.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

networks:
  workers:

volumes:
  redis:
  archive:
  work:
  prometheus:
