apiVersion: 1
providers:
  - name: acp-relay
    type: file
    options: {path: /etc/dashboards}
