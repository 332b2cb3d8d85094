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
              summary: a runs with other settings or weights than intended. /api/findings has the values.
          - exp_labels: { severity: warning, pool: p, backend: a, code: changed_at_restart }
            exp_annotations:
              summary: a runs with other settings or weights than intended. /api/findings has the values.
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
              summary: An experiment's arms run with the same values. /api/findings on gw-0 names it.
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

  - name: server errors alert once for all replicas, and end when they stop
    interval: 1m
    input_series:
      - series: tokenweir_responses_total{instance="gw-0", status="2xx"}
        values: 0+500x20
      - series: tokenweir_responses_total{instance="gw-1", status="2xx"}
        values: 0+400x20
      - series: tokenweir_responses_total{instance="gw-1", status="5xx"}
        values: 0+100x10 1000x9
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirServerErrors, exp_alerts: [] }
      - eval_time: 10m
        alertname: TokenweirServerErrors
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: 10% of requests get a server error (5xx), from the gateway or from an engine.
      - { eval_time: 14m, alertname: TokenweirServerErrors, exp_alerts: [] }

  - name: a trickle of requests that all fail or get 429 does not alert
    interval: 1m
    input_series:
      - series: tokenweir_responses_total{instance="gw-0", status="5xx"}
        values: 0+2x20
      - series: tokenweir_responses_total{instance="gw-0", status="429"}
        values: 0+5x20
    alert_rule_test:
      - { eval_time: 20m, alertname: TokenweirServerErrors, exp_alerts: [] }
      - { eval_time: 20m, alertname: TokenweirRateLimited, exp_alerts: [] }

  - name: small shares of 5xx and 429 do not alert, and nor do clients' mistakes
    interval: 1m
    input_series:
      - series: tokenweir_responses_total{instance="gw-0", status="2xx"}
        values: 0+500x20
      - series: tokenweir_responses_total{instance="gw-0", status="4xx"}
        values: 0+400x20
      - series: tokenweir_responses_total{instance="gw-0", status="429"}
        values: 0+60x20
      - series: tokenweir_responses_total{instance="gw-0", status="5xx"}
        values: 0+40x20
    alert_rule_test:
      - { eval_time: 20m, alertname: TokenweirServerErrors, exp_alerts: [] }
      - { eval_time: 20m, alertname: TokenweirRateLimited, exp_alerts: [] }

  - name: one minute of server errors does not alert
    interval: 1m
    input_series:
      - series: tokenweir_responses_total{instance="gw-0", status="2xx"}
        values: 0+100x20
      - series: tokenweir_responses_total{instance="gw-0", status="5xx"}
        values: 0x4 5000x15
    alert_rule_test:
      - { eval_time: 6m, alertname: TokenweirServerErrors, exp_alerts: [] }
      - { eval_time: 10m, alertname: TokenweirServerErrors, exp_alerts: [] }
      - { eval_time: 11m, alertname: TokenweirServerErrors, exp_alerts: [] }

  - name: many 429s alert, and not as server errors
    interval: 1m
    input_series:
      - series: tokenweir_responses_total{instance="gw-0", status="2xx"}
        values: 0+300x20
      - series: tokenweir_responses_total{instance="gw-0", status="429"}
        values: 0+100x20
      - series: tokenweir_responses_total{instance="gw-0", status="5xx"}
        values: 0x20
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirRateLimited, exp_alerts: [] }
      - eval_time: 15m
        alertname: TokenweirRateLimited
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "25% of requests get 429: a key is at its limit, the queue is full, or engines refuse them."
      - { eval_time: 15m, alertname: TokenweirServerErrors, exp_alerts: [] }

  - name: broken replies alert, but not a trickle, a small share, engines' 400s or clients that leave
    interval: 1m
    input_series:
      - series: tokenweir_requests_total{model="broken", outcome="ok"}
        values: 0+80x20
      - series: tokenweir_requests_total{model="broken", outcome="truncated"}
        values: 0+15x20
      - series: tokenweir_requests_total{model="broken", outcome="timeout"}
        values: 0+5x20
      - series: tokenweir_requests_total{model="trickle", outcome="truncated"}
        values: 0+2x20
      - series: tokenweir_requests_total{model="busy", outcome="ok"}
        values: 0+1000x20
      - series: tokenweir_requests_total{model="busy", outcome="truncated"}
        values: 0+20x20
      - series: tokenweir_requests_total{model="busy", outcome="engine_error"}
        values: 0+500x20
      - series: tokenweir_requests_total{model="busy", outcome="client_closed"}
        values: 0+500x20
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirRepliesBroken, exp_alerts: [] }
      - eval_time: 10m
        alertname: TokenweirRepliesBroken
        exp_alerts:
          - exp_labels: { severity: critical, model: broken }
            exp_annotations:
              summary: 20% of requests for broken break off or time out.

  - name: errors inside replies alert, but not a trickle, a small share or rejected requests
    interval: 1m
    input_series:
      - series: tokenweir_routes_total{pool="p", reason="prefix"}
        values: 0+100x20
      - series: tokenweir_backend_failures_total{pool="p", backend="a", kind="error_in_reply"}
        values: 0+10x20
      - series: tokenweir_routes_total{pool="trickle", reason="prefix"}
        values: 0+2x20
      - series: tokenweir_backend_failures_total{pool="trickle", backend="a", kind="error_in_reply"}
        values: 0+2x20
      - series: tokenweir_routes_total{pool="busy", reason="prefix"}
        values: 0+1000x20
      - series: tokenweir_backend_failures_total{pool="busy", backend="a", kind="error_in_reply"}
        values: 0+10x20
      - series: tokenweir_backend_failures_total{pool="busy", backend="a", kind="rejected"}
        values: 0+500x20
    alert_rule_test:
      - { eval_time: 4m, alertname: TokenweirErrorsInReplies, exp_alerts: [] }
      - eval_time: 10m
        alertname: TokenweirErrorsInReplies
        exp_alerts:
          - exp_labels: { severity: warning, pool: p }
            exp_annotations:
              summary: The engines of pool p put an error or an abort inside 10% of their replies, after a 200. Read their logs.

  - name: slow first tokens alert, but not a few of them or a trickle
    interval: 1m
    input_series:
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="slow", le="10"}
        values: 0+85x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="slow", le="20"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="slow", le="+Inf"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_count{pool="slow"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="few", le="10"}
        values: 0+95x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="few", le="20"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="few", le="+Inf"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_count{pool="few"}
        values: 0+100x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="trickle", le="10"}
        values: 0+0x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="trickle", le="20"}
        values: 0+3x20
      - series: tokenweir_time_to_first_token_seconds_bucket{pool="trickle", le="+Inf"}
        values: 0+3x20
      - series: tokenweir_time_to_first_token_seconds_count{pool="trickle"}
        values: 0+3x20
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirFirstTokenSlow, exp_alerts: [] }
      - eval_time: 15m
        alertname: TokenweirFirstTokenSlow
        exp_alerts:
          - exp_labels: { severity: warning, pool: slow }
            exp_annotations:
              summary: Over a tenth of the streams of pool slow wait more than 10 s for their first token.

  - name: long waits in the queue alert, but not a few of them or a trickle
    interval: 1m
    input_series:
      - series: tokenweir_queue_time_seconds_bucket{pool="slow", le="5"}
        values: 0+85x20
      - series: tokenweir_queue_time_seconds_bucket{pool="slow", le="10"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_bucket{pool="slow", le="+Inf"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_count{pool="slow"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_bucket{pool="few", le="5"}
        values: 0+95x20
      - series: tokenweir_queue_time_seconds_bucket{pool="few", le="10"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_bucket{pool="few", le="+Inf"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_count{pool="few"}
        values: 0+100x20
      - series: tokenweir_queue_time_seconds_bucket{pool="trickle", le="5"}
        values: 0+0x20
      - series: tokenweir_queue_time_seconds_bucket{pool="trickle", le="10"}
        values: 0+3x20
      - series: tokenweir_queue_time_seconds_bucket{pool="trickle", le="+Inf"}
        values: 0+3x20
      - series: tokenweir_queue_time_seconds_count{pool="trickle"}
        values: 0+3x20
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirQueueSlow, exp_alerts: [] }
      - eval_time: 15m
        alertname: TokenweirQueueSlow
        exp_alerts:
          - exp_labels: { severity: warning, pool: slow }
            exp_annotations:
              summary: "Over a tenth of the requests for pool slow wait more than 5 s in the gateway's queue: its backends do not keep up."

  - name: a queue that stays long alerts, and a short one or a burst does not
    interval: 1m
    input_series:
      - series: tokenweir_queue_requests{instance="gw-0"}
        values: 40x12 0x5
      - series: tokenweir_queue_requests{instance="gw-1"}
        values: 5x18
      - series: tokenweir_queue_requests{instance="gw-2"}
        values: 0x3 900x6 0x7
    alert_rule_test:
      - { eval_time: 9m, alertname: TokenweirQueueLong, exp_alerts: [] }
      - eval_time: 10m
        alertname: TokenweirQueueLong
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: "40 requests wait in the queue of gw-0: backends are full or paused."
      - { eval_time: 14m, alertname: TokenweirQueueLong, exp_alerts: [] }

  - name: a guard that only warns says that the arm still runs
    interval: 1m
    input_series:
      - series: tokenweir_arm_harmful{instance="gw-0", experiment="cooler", arm="cool", status="warned"}
        values: 1x2
    alert_rule_test:
      - eval_time: 1m
        alertname: TokenweirArmHarmful
        exp_alerts:
          - exp_labels: { severity: warning, experiment: cooler, arm: cool, status: warned }
            exp_annotations:
              summary: Arm cool of cooler is worse than the baseline, and still runs. /api/findings says why.

  - name: pool_down alerts after 2 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", code="pool_down"}
        values: _ 1x3 stale
    alert_rule_test:
      - { eval_time: 2m, alertname: TokenweirPoolDown, exp_alerts: [] }
      - eval_time: 3m
        alertname: TokenweirPoolDown
        exp_alerts:
          - exp_labels: { severity: critical, pool: p }
            exp_annotations:
              summary: No backend of pool p can take requests.
      - { eval_time: 5m, alertname: TokenweirPoolDown, exp_alerts: [] }

  - name: pool_empty alerts after 2 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", code="pool_empty"}
        values: _ 1x3 stale
    alert_rule_test:
      - { eval_time: 2m, alertname: TokenweirPoolEmpty, exp_alerts: [] }
      - eval_time: 3m
        alertname: TokenweirPoolEmpty
        exp_alerts:
          - exp_labels: { severity: critical, pool: p }
            exp_annotations:
              summary: Discovery finds no backend for pool p. Check its Service or DNS name.
      - { eval_time: 5m, alertname: TokenweirPoolEmpty, exp_alerts: [] }

  - name: model_unserved alerts after 2 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", code="model_unserved"}
        values: _ 1x3 stale
    alert_rule_test:
      - { eval_time: 2m, alertname: TokenweirModelUnserved, exp_alerts: [] }
      - eval_time: 3m
        alertname: TokenweirModelUnserved
        exp_alerts:
          - exp_labels: { severity: critical, pool: p }
            exp_annotations:
              summary: No backend of pool p lists a model that is configured for it, so requests for that model get 404. /api/findings names it.
      - { eval_time: 5m, alertname: TokenweirModelUnserved, exp_alerts: [] }

  - name: discovery_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", code="discovery_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirDiscoveryFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirDiscoveryFailing
        exp_alerts:
          - exp_labels: { severity: warning, pool: p }
            exp_annotations:
              summary: The list of backends of pool p cannot be refreshed, so the last one is in use.
      - { eval_time: 8m, alertname: TokenweirDiscoveryFailing, exp_alerts: [] }

  - name: pair_unfit alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", code="pair_unfit"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirPairUnfit, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirPairUnfit
        exp_alerts:
          - exp_labels: { severity: warning, pool: p }
            exp_annotations:
              summary: Pool p and its prefill pool do not fit together. /api/findings says how.
      - { eval_time: 13m, alertname: TokenweirPairUnfit, exp_alerts: [] }

  - name: no_handover alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="no_handover"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirNoHandover, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirNoHandover
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: Prefill worker a hands no KV cache over, so prompts are computed twice.
      - { eval_time: 8m, alertname: TokenweirNoHandover, exp_alerts: [] }

  - name: sampler_differs and mismatch alert after 2 minutes, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="sampler_differs"}
        values: _ 1x3 stale
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="mismatch"}
        values: _ 1x3 stale
    alert_rule_test:
      - { eval_time: 2m, alertname: TokenweirSamplingDiffers, exp_alerts: [] }
      - eval_time: 3m
        alertname: TokenweirSamplingDiffers
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a, code: sampler_differs }
            exp_annotations:
              summary: a samples with other values than the audit log states. /api/findings has the values.
          - exp_labels: { severity: warning, pool: p, backend: a, code: mismatch }
            exp_annotations:
              summary: a samples with other values than the audit log states. /api/findings has the values.
      - { eval_time: 5m, alertname: TokenweirSamplingDiffers, exp_alerts: [] }

  - name: sampling_overridden alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="sampling_overridden"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirSamplingOverridden, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirSamplingOverridden
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: A server setting of a overrides sampling parameters, so it cannot serve requests with a rule for them.
      - { eval_time: 13m, alertname: TokenweirSamplingOverridden, exp_alerts: [] }

  - name: settings_stale alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="settings_stale"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirSettingsStale, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirSettingsStale
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: The settings of a cannot be read, so a change would go unnoticed.
      - { eval_time: 13m, alertname: TokenweirSettingsStale, exp_alerts: [] }

  - name: cache_shared alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", pool="p", backend="a", code="cache_shared"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirCacheShared, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirCacheShared
        exp_alerts:
          - exp_labels: { severity: warning, pool: p, backend: a }
            exp_annotations:
              summary: a cannot keep keys' prefix caches apart, so one key can test a guess at another's prompt.
      - { eval_time: 13m, alertname: TokenweirCacheShared, exp_alerts: [] }

  - name: guard_without_data alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="guard_without_data"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirGuardWithoutData, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirGuardWithoutData
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: An experiment's guard gets no values of its metric, so it cannot stop a harmful arm. /api/findings on gw-0 names it.
      - { eval_time: 13m, alertname: TokenweirGuardWithoutData, exp_alerts: [] }

  - name: guard_state_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="guard_state_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirGuardStateFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirGuardStateFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: gw-0 cannot save or share which arms are stopped. Check its disk and Valkey.
      - { eval_time: 8m, alertname: TokenweirGuardStateFailing, exp_alerts: [] }

  - name: reload_failed alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="reload_failed"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirReloadFailed, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: gw-0 refused a reload and still runs the old configuration. /api/findings says why.
      - { eval_time: 13m, alertname: TokenweirReloadFailed, exp_alerts: [] }

  - name: key_expiry alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="key_expiry"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirKeyExpiry, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirKeyExpiry
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A key has expired, or will within 14 days. /api/findings names it.
      - { eval_time: 13m, alertname: TokenweirKeyExpiry, exp_alerts: [] }

  - name: jwks_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="jwks_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirJwksFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirJwksFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: gw-0 cannot fetch the identity provider's keys, so it refuses tokens signed with a new one.
      - { eval_time: 8m, alertname: TokenweirJwksFailing, exp_alerts: [] }

  - name: bodies_full and connections_full alert after 5 minutes, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="bodies_full"}
        values: _ 1x6 stale
      - series: tokenweir_findings{instance="gw-0", code="connections_full"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirOverloaded, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirOverloaded
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0, code: bodies_full }
            exp_annotations:
              summary: gw-0 turns requests away at limits.bodies. /api/findings names the keys that hold the most.
          - exp_labels: { severity: warning, instance: gw-0, code: connections_full }
            exp_annotations:
              summary: gw-0 turns requests away at limits.connections. /api/findings names the keys that hold the most.
      - { eval_time: 8m, alertname: TokenweirOverloaded, exp_alerts: [] }

  - name: budget_state_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="budget_state_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirBudgetStateFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirBudgetStateFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: gw-0 cannot save or read how many tokens keys have used, so a restart may reset their budgets.
      - { eval_time: 8m, alertname: TokenweirBudgetStateFailing, exp_alerts: [] }

  - name: share_down and limits_unshared alert after 5 minutes, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="share_down"}
        values: _ 1x6 stale
      - series: tokenweir_findings{instance="gw-0", code="limits_unshared"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirShareDown, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirShareDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0, code: share_down }
            exp_annotations:
              summary: gw-0 gets no timely answer from Valkey, so it routes without knowing the other replicas' requests.
          - exp_labels: { severity: warning, instance: gw-0, code: limits_unshared }
            exp_annotations:
              summary: gw-0 gets no timely answer from Valkey, so it allows each key only a part of its limits.
      - { eval_time: 8m, alertname: TokenweirShareDown, exp_alerts: [] }

  - name: replica_differs alerts after 10 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="replica_differs"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirReplicaDiffers, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirReplicaDiffers
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: gw-0 has another configuration or audit key than a replica beside it.
      - { eval_time: 13m, alertname: TokenweirReplicaDiffers, exp_alerts: [] }

  - name: audit_segment_altered and audit_key_changed alert at once, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="audit_segment_altered"}
        values: _ 1x1 stale
      - series: tokenweir_findings{instance="gw-0", code="audit_key_changed"}
        values: _ 1x1 stale
    alert_rule_test:
      - { eval_time: 0m, alertname: TokenweirAuditAltered, exp_alerts: [] }
      - eval_time: 1m
        alertname: TokenweirAuditAltered
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0, code: audit_segment_altered }
            exp_annotations:
              summary: On gw-0, another program altered the open audit segment. Run tokenweir audit verify.
          - exp_labels: { severity: warning, instance: gw-0, code: audit_key_changed }
            exp_annotations:
              summary: On gw-0, audit.key was removed or replaced. Run tokenweir audit verify.
      - { eval_time: 3m, alertname: TokenweirAuditAltered, exp_alerts: [] }

  - name: audit_rotation_failing and audit_upkeep_failing alert after 10 minutes, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="audit_rotation_failing"}
        values: _ 1x11 stale
      - series: tokenweir_findings{instance="gw-0", code="audit_upkeep_failing"}
        values: _ 1x11 stale
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenweirAuditUpkeepFailing, exp_alerts: [] }
      - eval_time: 11m
        alertname: TokenweirAuditUpkeepFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0, code: audit_rotation_failing }
            exp_annotations:
              summary: gw-0 cannot rotate, compress or delete audit segments, so the folder grows. Nothing is lost yet.
          - exp_labels: { severity: warning, instance: gw-0, code: audit_upkeep_failing }
            exp_annotations:
              summary: gw-0 cannot rotate, compress or delete audit segments, so the folder grows. Nothing is lost yet.
      - { eval_time: 13m, alertname: TokenweirAuditUpkeepFailing, exp_alerts: [] }

  - name: audit_content_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="audit_content_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirAuditContentFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirAuditContentFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: "gw-0 does not capture prompts and replies: their folder is full or cannot be written."
      - { eval_time: 8m, alertname: TokenweirAuditContentFailing, exp_alerts: [] }

  - name: audit_export_failing and audit_stdout_failing alert after 5 minutes, until they clear
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="audit_export_failing"}
        values: _ 1x6 stale
      - series: tokenweir_findings{instance="gw-0", code="audit_stdout_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirAuditExportFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirAuditExportFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0, code: audit_export_failing }
            exp_annotations:
              summary: Audit records of gw-0 do not reach the collector. They are still on its disk.
          - exp_labels: { severity: warning, instance: gw-0, code: audit_stdout_failing }
            exp_annotations:
              summary: Audit records of gw-0 do not reach standard output. They are still on its disk.
      - { eval_time: 8m, alertname: TokenweirAuditExportFailing, exp_alerts: [] }

  - name: traces_failing alerts after 5 minutes, until it clears
    interval: 1m
    input_series:
      - series: tokenweir_findings{instance="gw-0", code="traces_failing"}
        values: _ 1x6 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenweirTracesFailing, exp_alerts: [] }
      - eval_time: 6m
        alertname: TokenweirTracesFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: gw-0 }
            exp_annotations:
              summary: Spans from gw-0 do not reach the trace collector.
      - { eval_time: 8m, alertname: TokenweirTracesFailing, exp_alerts: [] }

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
              summary: The finding metric_gone is active. /api/findings explains it.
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
