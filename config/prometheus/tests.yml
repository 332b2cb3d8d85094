# promtool test rules config/prometheus/tests.yml
rule_files: [rules.yml, alerts.yml]
evaluation_interval: 1m
group_eval_order: [tokenweir-rates, tokenweir-alerts]

tests:
  - name: a backend that stays down alerts once for all replicas, and a blip does not
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="backend_down"}
        values: 1x5 stale
      - series: tokenweir_findings{instance="gw-1", pool="p", backend="a", code="backend_down"}
        values: 1x5 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="b", code="backend_down"}
        values: _ _ 1 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="c", code="drift"}
        values: 1x10
    alert_rule_test:
      - { eval_time: 1m, alertname: TokenweirBackendDown, exp_alerts: [] }
      - eval_time: 2m
        alertname: TokenweirBackendDown
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: a in p does not answer, and gets no requests.
      - { eval_time: 6m, alertname: TokenweirBackendDown, exp_alerts: [] }

  - name: a backend that keeps failing alerts, and not as another finding too
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="backend_failing"}
        values: 1x8 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: TokenweirBackendFailing, exp_alerts: [] }
      - eval_time: 2m
        alertname: TokenweirBackendFailing
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: a in p fails requests that others serve, and is set aside.
      - { eval_time: 7m, alertname: TokenweirOtherFinding, exp_alerts: [] }

  - name: drift alerts, and a rolling upgrade does not
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="drift"}
        values: 1x15 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="changed_at_restart"}
        values: 1x15 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="b", code="differs_from_pool"}
        values: _x3 1x8 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="bypass"}
        values: 1x20
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirDrift, exp_alerts: [] }
      - eval_time: 10m
        alertname: TokenweirDrift
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a, code: drift }
            exp_annotations:
              summary: a runs with other settings than intended. /api/findings has the values.
          - exp_labels: { severity: warning, pool: p, backend: a, code: changed_at_restart }
            exp_annotations:
              summary: a runs with other settings than intended. /api/findings has the values.
      - { eval_time: 16m, alertname: TokenweirDrift, exp_alerts: [] }

  - name: one request around the gateway alerts
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="bypass"}
        values: _x3 1x4 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="drift"}
        values: 1x10
    alert_rule_test:
      - { eval_time: 2m, alertname: TokenweirBypass, exp_alerts: [] }
      - eval_time: 4m
        alertname: TokenweirBypass
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: Requests reach a around the gateway, with no rule and no record.
      - { eval_time: 8m, alertname: TokenweirBypass, exp_alerts: [] }

  - name: arms that stay alike alert
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="arms_alike"}
        values: 1x9 stale
      - series: tokenweir_findings{instance="gw-1", code="arms_alike"}
        values: _x3 1x2 stale
      - series: tokenweir_findings{instance="gw-2", code="reload_failed"}
        values: 1x12
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirArmsAlike, exp_alerts: [] }
      - eval_time: 5m
        alertname: TokenweirArmsAlike
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: An experiment's arms run alike. /api/findings on gw-0 names it.
      - { eval_time: 10m, alertname: TokenweirArmsAlike, exp_alerts: [] }

  - name: a harmful arm alerts at once, and once for all replicas
    interval: 1m
    input_series:
      - series: tokenweir_arm_harmful{instance="gw-0", experiment="cooler", arm="cool", status="stopped"}
        values: _x2 1x7 stale
      - series: tokenweir_arm_harmful{instance="gw-1", experiment="cooler", arm="cool", status="stopped"}
        values: _x2 1x7 stale
      - series: tokenweir_findings{instance="gw-0", code="arm_harmful"}
        values: _x2 1x7 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: TokenweirArmHarmful, exp_alerts: [] }
      - eval_time: 2m
        alertname: TokenweirArmHarmful
        exp_alerts:
          - exp_labels: { severity: warning, experiment: cooler, arm: cool, status: stopped }
            exp_annotations:
              summary: Arm cool of cooler is stopped. /api/findings says why.
      - { eval_time: 9m, alertname: TokenweirOtherFinding, exp_alerts: [] }
      - { eval_time: 11m, alertname: TokenweirArmHarmful, exp_alerts: [] }

  - name: a lost record or a failing disk alerts, and an old loss or a restart does not
    interval: 1m
    input_series:
      - series: tokenweir_audit_lost_total{instance="gw-0"}
        values: 0x4 1x30
      - series: tokenweir_audit_lost_total{instance="gw-1"}
        values: 7x2 0x30
      - series: tokenweir_findings{instance="gw-2", code="audit_failing"}
        values: _x20 1 stale
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirAuditGap, exp_alerts: [] }
      - eval_time: 5m
        alertname: TokenweirAuditGap
        exp_alerts:
          - exp_labels: { severity: critical, instance: gw-0 }
            exp_annotations:
              summary: gw-0 could not write audit records. Look at its disk.
      - { eval_time: 16m, alertname: TokenweirAuditGap, exp_alerts: [] }
      - eval_time: 20m
        alertname: TokenweirAuditGap
        exp_alerts:
          - exp_labels: { severity: critical, instance: gw-2 }
            exp_annotations:
              summary: gw-2 could not write audit records. Look at its disk.
      - { eval_time: 21m, alertname: TokenweirAuditGap, exp_alerts: [] }

  - name: a ratio that falls from 0.8 to 0.2 alerts
    interval: 1m
    input_series:
      - series: tokenweir_prefix_cache_queries_total{pool="p", backend="a"}
        values: 0+60000x160
      - series: tokenweir_prefix_cache_hits_total{pool="p", backend="a"}
        values: 0+48000x120 5772000+12000x39
    alert_rule_test:
      - { eval_time: 120m, alertname: TokenweirHitRatioFalling, exp_alerts: [] }
      - { eval_time: 130m, alertname: TokenweirHitRatioFalling, exp_alerts: [] }
      - eval_time: 145m
        alertname: TokenweirHitRatioFalling
        exp_alerts:
          - exp_labels: { severity: warning, pool: p }
            exp_annotations:
              summary: The prefix cache hit ratio of p has fallen to 20%.

  - name: a pool that is quiet, idle, restarted, never hit much or has one small cold backend does not
    interval: 1m
    input_series:
      - series: tokenweir_prefix_cache_queries_total{pool="quiet", backend="a"}
        values: 0+600x160
      - series: tokenweir_prefix_cache_hits_total{pool="quiet", backend="a"}
        values: 0+480x120 57600x39
      - series: tokenweir_prefix_cache_queries_total{pool="idle", backend="a"}
        values: 0+60000x120 7200000x39
      - series: tokenweir_prefix_cache_hits_total{pool="idle", backend="a"}
        values: 0+48000x120 5760000x39
      - series: tokenweir_prefix_cache_queries_total{pool="restarted", backend="a"}
        values: 0+60000x120 0+60000x39
      - series: tokenweir_prefix_cache_hits_total{pool="restarted", backend="a"}
        values: 0+48000x120 0+48000x39
      - series: tokenweir_prefix_cache_queries_total{pool="low", backend="a"}
        values: 0+60000x160
      - series: tokenweir_prefix_cache_hits_total{pool="low", backend="a"}
        values: 0+3000x120 360000x39
      - series: tokenweir_prefix_cache_queries_total{pool="uneven", backend="a"}
        values: 0+60000x160
      - series: tokenweir_prefix_cache_hits_total{pool="uneven", backend="a"}
        values: 0+48000x160
      - series: tokenweir_prefix_cache_queries_total{pool="uneven", backend="b"}
        values: 0+6000x160
      - series: tokenweir_prefix_cache_hits_total{pool="uneven", backend="b"}
        values: 0+4800x120 576000x39
    alert_rule_test:
      - { eval_time: 145m, alertname: TokenweirHitRatioFalling, exp_alerts: [] }

  - name: a finding with no alert of its own still alerts
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="metric_gone"}
        values: 1x7 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="drift"}
        values: 1x10
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="bypass"}
        values: 1x10
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirOtherFinding, exp_alerts: [] }
      - eval_time: 5m
        alertname: TokenweirOtherFinding
        exp_alerts:
          - exp_labels: { severity: info, pool: p, backend: a, code: metric_gone }
            exp_annotations:
              summary: The finding metric_gone stands. /api/findings says what to do.
      - { eval_time: 8m, alertname: TokenweirOtherFinding, exp_alerts: [] }

  - name: silence alerts
    interval: 1m
    input_series:
      - series: tokenweir_audit_lost_total{instance="gw-0"}
        values: 0x9 stale
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirNotScraped, exp_alerts: [] }
      - eval_time: 15m
        alertname: TokenweirNotScraped
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No gateway is scraped, so none of its other alerts can fire.

  - name: two replicas' own counts add up, and their readings of one engine do not
    interval: 1m
    input_series:
      - series: tokenweir_prefix_cache_queries_total{instance="gw-0", pool="p", backend="a"}
        values: 0+600x10
      - series: tokenweir_prefix_cache_queries_total{instance="gw-1", pool="p", backend="a"}
        values: 0+600x10
      - series: tokenweir_engine_prefix_cache_queries_total{instance="gw-0", pool="p", backend="a"}
        values: 0+1200x10
      - series: tokenweir_engine_prefix_cache_queries_total{instance="gw-1", pool="p", backend="a"}
        values: 0+1200x10
    promql_expr_test:
      - expr: sum(backend:tokenweir_prefix_cache_queries:rate5m)
        eval_time: 10m
        exp_samples: [{ labels: "{}", value: 20 }]
      - expr: sum(backend:tokenweir_engine_prefix_cache_queries:rate5m)
        eval_time: 10m
        exp_samples: [{ labels: "{}", value: 20 }]
