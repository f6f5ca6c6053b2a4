global: {scrape_interval: 10s, evaluation_interval: 10s}
rule_files: [alerts.yaml]
scrape_configs:
- job_name: ray
  authorization: {credentials_file: /run/secrets/ray_token}  # Ray guards its metrics too
  file_sd_configs:
  - files: [/tmp/ray/prom_metrics_service_discovery.json]  # Ray's head keeps every node in it
