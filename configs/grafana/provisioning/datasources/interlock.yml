# Leave this file out if Grafana already has your Prometheus: the dashboard's data source is a variable.
apiVersion: 1
datasources:
  - name: Interlock Prometheus
    uid: interlock-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
