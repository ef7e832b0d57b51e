apiVersion: 1

providers:
  - name: fp8guard
    type: file
    folder: fp8guard
    folderUid: fp8guard
    allowUiUpdates: false
    options:
      path: /etc/grafana/dashboards/fp8guard
