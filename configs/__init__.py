"""Example configuration, and files for Prometheus and Grafana."""
