global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # The alerts select this job by its name. Workers belong in it too.
  - job_name: acp-relay
    static_configs:
      - targets: ["relay-1:8750", "relay-2:8750"]
