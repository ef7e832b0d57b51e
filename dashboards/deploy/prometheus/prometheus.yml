global:
  # The daemon holds each peak for a minute, so keep this at 30s or less.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fp8guard
    static_configs:
      - targets: ["127.0.0.1:9488"]
