apiVersion: 1

datasources:
  - name: fp8guard Prometheus
    uid: fp8guard-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # Prometheus's scrape interval. Grafana sizes the windows of its queries by it.
      timeInterval: 15s
