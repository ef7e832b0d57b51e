"""The source of the Grafana dashboards. `python -m scripts.dashboards` writes their JSON."""
