apiVersion: 1
providers:
  - name: interlock
    type: file
    allowUiUpdates: false
    options:
      path: /usr/local/share/interlock/grafana/dashboards
