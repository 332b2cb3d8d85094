global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - /etc/tokenweir-rules/rules.yml
  - /etc/tokenweir-rules/alerts.yml

scrape_configs:
  - job_name: tokenweir
    static_configs:
      - targets: ["gateway:8081"]
