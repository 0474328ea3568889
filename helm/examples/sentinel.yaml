# Redis with Sentinel. An append is acknowledged once a Redis replica has it too.
auth:
  jwtSecret: {existingSecret: relay-credentials}
  accessKeys: {existingSecret: relay-credentials}
redis:
  url: redis+sentinel://sentinel-0.redis:26379,sentinel-1.redis:26379,sentinel-2.redis:26379/main
  password: {existingSecret: redis-credentials}
  sentinelPassword: {existingSecret: redis-credentials}
settings:
  min-replicas: 1
