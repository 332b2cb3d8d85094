apiVersion: 1
providers:
  - name: tokenweir
    type: file
    options:
      path: /etc/tokenweir-dashboards
