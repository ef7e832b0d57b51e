"""Grafana dashboards, Prometheus alerts, provisioning and the HTML report."""
