# Shared by the chart and by Compose. The chart puts its release's own selector in place of the job's name.
# docs/how-to/alerts.md has a runbook entry under each alert's name.
groups:
  - name: acp-relay
    rules:
      - alert: RelayDown
        expr: absent(relay_open_streams{job="acp-relay"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus.

      - alert: RelayRedisUnreachable
        expr: count by (namespace, job) (relay_redis_up{job="acp-relay"} == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas cannot use Redis."

      # Despite its name, the metric says whether a worker's last poll worked, through a relay or in Redis.
      - alert: RelayWorkersUnready
        expr: count by (namespace, job, agent) (relay_worker_redis_up{job="acp-relay"} == 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} workers of pool "{{ $labels.agent }}" cannot take prompts.'

      - alert: RelayRedisNearlyFull
        expr: >-
          max by (namespace, job) (relay_redis_memory_used_bytes{job="acp-relay"}
          / (relay_redis_memory_max_bytes{job="acp-relay"} > 0)) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis uses {{ $value | humanizePercentage }} of its maxmemory. Appends fail when it is full.

      # The value is the seconds that are left at the growth of the last 6 hours. The last half hour must agree,
      # so that one large import is no alarm. Subqueries carry the trend across restarts of the replicas.
      - alert: RelayRedisFillingUp
        expr: >-
          max by (namespace, job) ((relay_redis_memory_max_bytes{job="acp-relay"} > 0) - relay_redis_memory_used_bytes{job="acp-relay"})
          / (deriv(max by (namespace, job) (relay_redis_memory_used_bytes{job="acp-relay"})[6h:1m]) > 0) < 3 * 86400
          and
          max by (namespace, job) ((relay_redis_memory_max_bytes{job="acp-relay"} > 0) - relay_redis_memory_used_bytes{job="acp-relay"})
          / (deriv(max by (namespace, job) (relay_redis_memory_used_bytes{job="acp-relay"})[30m:1m]) > 0) < 3 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At its present growth, Redis will be full in {{ $value | humanizeDuration }}.

      # Replicas are remembered for the whole install, because a failover brings a primary that never had any.
      - alert: RelayRedisSingleCopy
        expr: >-
          min by (namespace, job, primary) (relay_redis_in_sync_replicas{job="acp-relay"}) == 0
          and on (namespace, job) max_over_time(relay_redis_replicas{job="acp-relay"}[7d]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The Redis primary {{ $labels.primary }} has no replica in sync, so new writes have only one copy.

      - alert: RelayRestoreNeeded
        expr: max by (namespace, job) (relay_restore_needed{job="acp-relay"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis is empty, but the archive has sessions. The relay answers 503 until you restore or adopt it.

      - alert: RelayRedisNotPersisting
        expr: min by (namespace, job) (relay_redis_persistence_ok{job="acp-relay"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis cannot write to its disk.

      - alert: RelayRedisMayEvict
        expr: max by (namespace, job) (relay_redis_eviction_enabled{job="acp-relay"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis drops sessions when it is full, because its policy is not noeviction.

      # Writers retry, so the short burst of a failover is no alarm: failures must go on for 3 minutes.
      - alert: RelayAppendsFailing
        expr: >-
          sum by (namespace, job) (rate(relay_append_failures_total{job="acp-relay"}[2m]))
          / sum by (namespace, job) (rate(relay_append_failures_total{job="acp-relay"}[2m])
          + rate(relay_appends_total{job="acp-relay"}[2m])) > 0.01
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of appends over HTTP fail."

      - alert: RelayDeliverySlow
        expr: >-
          histogram_quantile(0.99, sum by (namespace, job, le)
          (rate(relay_delivery_delay_seconds_bucket{job="acp-relay"}[2m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One live frame in a hundred takes {{ $value | humanizeDuration }} or more to be sent.

      - alert: RelayReadersReset
        expr: sum by (namespace, job) (increase(relay_resets_total{job="acp-relay"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Readers were told to start over. Redis may have lost frames.

      - alert: RelayStreamsRefused
        expr: sum by (namespace, job) (rate(relay_refusals_total{job="acp-relay", cause="stream_limit"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Readers are being turned away by a limit on open streams.

      # Every replica counts every turn and sees every pool, hence max and not sum.
      - alert: RelayWorkersLost
        expr: max by (namespace, job) (increase(relay_turns_total{job="acp-relay", reason="worker_lost"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Turns were ended because their writer vanished.

      - alert: RelayPromptsWaiting
        expr: max by (namespace, job, agent) (max_over_time(relay_oldest_prompt_seconds{job="acp-relay"}[1m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prompts for {{ $labels.agent }} wait {{ $value | humanizeDuration }} for a worker.

      - alert: RelayPromptsUnserved
        expr: max by (namespace, job) (increase(relay_turns_total{job="acp-relay", reason="no_worker"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Prompts keep ending in an error because no worker takes them.

      # With fewer than five turns, one failure would be an alarm.
      - alert: RelayTurnsFailing
        expr: >-
          max by (namespace, job, agent) (sum without (outcome) (increase(relay_pool_turns_total{job="acp-relay",
          outcome=~"agent_error|error|worker_lost|no_worker|turn_timeout"}[10m]))
          / (sum without (outcome) (increase(relay_pool_turns_total{job="acp-relay"}[10m])) >= 5)) > 0.1
        for: 11m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the turns in pool "{{ $labels.agent }}" fail.'

      - alert: RelayFirstTokenSlow
        expr: >-
          histogram_quantile(0.9, max by (namespace, job, agent, le)
          (rate(relay_pool_first_token_seconds_bucket{job="acp-relay"}[10m]))) > 30
        for: 11m
        labels: {severity: warning}
        annotations:
          summary: 'One turn in ten of pool "{{ $labels.agent }}" takes {{ $value | humanizeDuration }} or more to begin its answer.'

      - alert: RelayAgentsCrashing
        expr: sum by (namespace, job, agent) (increase(relay_worker_agent_crashes_total{job="acp-relay"}[10m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: The agent of {{ $labels.agent }} keeps crashing.

      # `increase` misses the first failure if its series begins with it.
      - alert: RelayTaskCrashing
        expr: >-
          sum by (namespace, job, task) (increase(relay_task_failures_total{job="acp-relay"}[10m]) > 0
          or (relay_task_failures_total{job="acp-relay"} > 0 unless relay_task_failures_total{job="acp-relay"} offset 10m))
        labels: {severity: warning}
        annotations:
          summary: The background task {{ $labels.task }} crashed and was started again.

      - alert: RelayArchiveNotOwned
        expr: min by (namespace, job) (relay_archive_owner{job="acp-relay"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: This Redis does not own its bucket, so nothing is moved or erased, and Redis fills.

      - alert: RelayArchiveUnusable
        expr: count by (namespace, job) (relay_archive_up{job="acp-relay"} == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas cannot use the archive, so old history waits and Redis fills."

      - alert: RelayArchiveFailing
        expr: sum by (namespace, job, work) (increase(relay_archive_failures_total{job="acp-relay"}[16m])) > 0
        for: 17m
        labels: {severity: warning}
        annotations:
          summary: Work on the archive keeps failing ({{ $labels.work }}).

      - alert: RelayArchiveBehind
        expr: max by (namespace, job) (relay_archive_backlog_seconds{job="acp-relay"}) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A move or an erasure has been due for {{ $value | humanizeDuration }}.

      - alert: RelayArchiveDamaged
        expr: sum by (namespace, job) (increase(relay_archive_damaged_segments_total{job="acp-relay"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Readers were given a gap for a segment that is missing or damaged.

      - alert: RelayWebhooksBehind
        expr: max by (namespace, job) (relay_webhook_backlog_seconds{job="acp-relay"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A webhook has waited {{ $value | humanizeDuration }} for its receiver to take it.

      - alert: RelayWebhooksGivenUp
        expr: sum by (namespace, job, cause) (increase(relay_webhooks_given_up_total{job="acp-relay",cause!="turned_off"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Webhooks were given up ({{ $labels.cause }}), so their receiver has missed events.
