apiVersion: 1
providers:
  - name: graphmarl
    options:
      path: /etc/grafana/dashboards
