# Load rules.yml too: TokenweirHitRatioFalling reads its rates.
groups:
  - name: tokenweir-alerts
    rules:
      # --- Traffic

      # An alert on traffic needs a count as well as a share, so that a trickle of requests cannot fire it.
      # Its window is shorter than its `for`, so that one short burst cannot either.
      - alert: TokenweirServerErrors
        expr: |
          (sum(increase(tokenweir_responses_total{status="5xx"}[3m])) >= 10)
            / sum(increase(tokenweir_responses_total[3m]))
          > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get a server error (5xx), from the gateway or from an
            engine.

      # A stream that breaks has already had its 200, so the status does not show it. `engine_error` is left out:
      # it also counts the 400s that engines give to clients' mistakes.
      - alert: TokenweirRepliesBroken
        expr: |
          (sum by (model) (increase(tokenweir_requests_total{outcome=~"truncated|timeout"}[3m])) >= 10)
            / sum by (model) (increase(tokenweir_requests_total[3m]))
          > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} break off or time out."

      - alert: TokenweirErrorsInReplies
        expr: |
          (sum by (pool) (increase(tokenweir_backend_failures_total{kind="error_in_reply"}[3m])) >= 10)
            / sum by (pool) (increase(tokenweir_routes_total[3m]))
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The engines of pool {{ $labels.pool }} put an error or an abort inside {{ $value | humanizePercentage }}
            of their replies, after a 200. Read their logs.

      # 10 s here and 5 s below are bounds of buckets. A threshold between two bounds is only interpolated.
      - alert: TokenweirFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum by (pool, le) (rate(tokenweir_time_to_first_token_seconds_bucket[3m]))) > 10
          and sum by (pool) (increase(tokenweir_time_to_first_token_seconds_count[3m])) >= 20
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the streams of pool {{ $labels.pool }} wait more than 10 s for their first token."

      - alert: TokenweirQueueSlow
        expr: |
          histogram_quantile(0.9, sum by (pool, le) (rate(tokenweir_queue_time_seconds_bucket[3m]))) > 5
          and sum by (pool) (increase(tokenweir_queue_time_seconds_count[3m])) >= 20
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Over a tenth of the requests for pool {{ $labels.pool }} wait more than 5 s in the gateway's queue: its
            backends do not keep up.

      # A wait is counted only when its request ends, so TokenweirQueueSlow misses a queue that does not move.
      - alert: TokenweirQueueLong
        expr: max by (instance) (tokenweir_queue_requests) >= 20
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} requests wait in the queue of {{ $labels.instance }}: backends are full or paused."

      - alert: TokenweirRateLimited
        expr: |
          (sum(increase(tokenweir_responses_total{status="429"}[3m])) >= 30)
            / sum(increase(tokenweir_responses_total[3m]))
          > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get 429: a key is at its limit, the queue is full, or
            engines refuse them.

      # Below 70% of the last six hours' ratio, where that was above 0.1 and 50 prompt tokens come a second.
      - alert: TokenweirHitRatioFalling
        expr: |
          sum by (pool) (backend:tokenweir_prefix_cache_hits:rate5m)
            / (sum by (pool) (backend:tokenweir_prefix_cache_queries:rate5m) > 50)
          < 0.7 * (
            sum by (pool) (sum_over_time(backend:tokenweir_prefix_cache_hits:rate5m[6h]))
              / sum by (pool) (sum_over_time(backend:tokenweir_prefix_cache_queries:rate5m[6h]))
            > 0.1
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The prefix cache hit ratio of {{ $labels.pool }} has fallen to {{ $value | humanizePercentage }}."

      # --- Pools and backends

      - alert: TokenweirPoolDown
        expr: max by (pool) (tokenweir_findings{code="pool_down"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No backend of pool {{ $labels.pool }} can take requests."

      # Silence this for a pool that scales to zero on purpose.
      - alert: TokenweirPoolEmpty
        expr: max by (pool) (tokenweir_findings{code="pool_empty"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Discovery finds no backend for pool {{ $labels.pool }}. Check its Service or DNS name."

      - alert: TokenweirModelUnserved
        expr: max by (pool) (tokenweir_findings{code="model_unserved"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            No backend of pool {{ $labels.pool }} lists a model that is configured for it, so requests for that
            model get 404. /api/findings names it.

      - alert: TokenweirDiscoveryFailing
        expr: max by (pool) (tokenweir_findings{code="discovery_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The list of backends of pool {{ $labels.pool }} cannot be refreshed, so the last one is in use."

      - alert: TokenweirBackendDown
        expr: max by (pool, backend) (tokenweir_findings{code="backend_down"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.backend }} in {{ $labels.pool }} does not answer, and gets no requests."

      - alert: TokenweirBackendFailing
        expr: max by (pool, backend) (tokenweir_findings{code="backend_failing"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.backend }} in {{ $labels.pool }} fails requests that others serve, and is set aside."

      - alert: TokenweirPairUnfit
        expr: max by (pool) (tokenweir_findings{code="pair_unfit"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} and its prefill pool do not fit together. /api/findings says how."

      - alert: TokenweirNoHandover
        expr: max by (pool, backend) (tokenweir_findings{code="no_handover"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Prefill worker {{ $labels.backend }} hands no KV cache over, so prompts are computed twice."

      # --- What backends run

      # In a rolling upgrade, backends differ from their pool for a while.
      - alert: TokenweirDrift
        expr: |
          max by (pool, backend, code) (
            tokenweir_findings{code=~"drift|changed_at_restart|differs_from_pool|weights_differ|engine_differs|defaults_differ"}
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.backend }} runs with other settings or weights than intended. /api/findings has the values."

      - alert: TokenweirSamplingDiffers
        expr: max by (pool, backend, code) (tokenweir_findings{code=~"sampler_differs|mismatch"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.backend }} samples with other values than the audit log states. /api/findings has the values.

      - alert: TokenweirSamplingOverridden
        expr: max by (pool, backend) (tokenweir_findings{code="sampling_overridden"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            A server setting of {{ $labels.backend }} overrides sampling parameters, so it cannot serve requests
            with a rule for them.

      - alert: TokenweirSettingsStale
        expr: max by (pool, backend) (tokenweir_findings{code="settings_stale"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The settings of {{ $labels.backend }} cannot be read, so a change would go unnoticed."

      # The finding stays active for five minutes after one request, so `for` must be shorter.
      - alert: TokenweirBypass
        expr: max by (pool, backend) (tokenweir_findings{code="bypass"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Requests reach {{ $labels.backend }} around the gateway, with no rule and no record."

      - alert: TokenweirCacheShared
        expr: max by (pool, backend) (tokenweir_findings{code="cache_shared"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.backend }} cannot keep keys' prefix caches apart, so one key can test a guess at another's
            prompt.

      # --- Experiments

      - alert: TokenweirArmsAlike
        expr: max by (instance) (tokenweir_findings{code="arms_alike"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An experiment's arms run with the same values. /api/findings on {{ $labels.instance }} names it."

      # A stop lasts until an operator lifts it, so there is nothing to wait for.
      - alert: TokenweirArmHarmful
        expr: max by (experiment, arm, status) (tokenweir_arm_harmful)
        labels:
          severity: warning
        annotations:
          summary: >-
            Arm {{ $labels.arm }} of {{ $labels.experiment }} is
            {{ if eq $labels.status `stopped` }}stopped{{ else }}worse than the baseline, and still runs{{ end }}.
            /api/findings says why.

      - alert: TokenweirGuardWithoutData
        expr: max by (instance) (tokenweir_findings{code="guard_without_data"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            An experiment's guard gets no values of its metric, so it cannot stop a harmful arm. /api/findings on
            {{ $labels.instance }} names it.

      - alert: TokenweirGuardStateFailing
        expr: max by (instance) (tokenweir_findings{code="guard_state_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot save or share which arms are stopped. Check its disk and Valkey."

      # --- The gateway and its replicas

      # Every gateway has this counter from its start.
      - alert: TokenweirNotScraped
        expr: absent(tokenweir_audit_lost_total)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No gateway is scraped, so none of its other alerts can fire."

      # In a rolling restart, an old replica may refuse the new file until it is replaced.
      - alert: TokenweirReloadFailed
        expr: max by (instance) (tokenweir_findings{code="reload_failed"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} refused a reload and still runs the old configuration. /api/findings says why.

      - alert: TokenweirKeyExpiry
        expr: max(tokenweir_findings{code="key_expiry"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A key has expired, or will within 14 days. /api/findings names it."

      - alert: TokenweirJwksFailing
        expr: max by (instance) (tokenweir_findings{code="jwks_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} cannot fetch the identity provider's keys, so it refuses tokens signed with a new
            one.

      - alert: TokenweirOverloaded
        expr: max by (instance, code) (tokenweir_findings{code=~"bodies_full|connections_full"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} turns requests away at
            {{ if eq $labels.code `bodies_full` }}limits.bodies{{ else }}limits.connections{{ end }}. /api/findings
            names the keys that hold the most.

      - alert: TokenweirBudgetStateFailing
        expr: max by (instance) (tokenweir_findings{code="budget_state_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} cannot save or read how many tokens keys have used, so a restart may reset their
            budgets.

      - alert: TokenweirShareDown
        expr: max by (instance, code) (tokenweir_findings{code=~"share_down|limits_unshared"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} gets no timely answer from Valkey, so it
            {{ if eq $labels.code `share_down` }}routes without knowing the other replicas'
            requests.{{ else }}allows each key only a part of its limits.{{ end }}

      - alert: TokenweirReplicaDiffers
        expr: max by (instance) (tokenweir_findings{code="replica_differs"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has another configuration or audit key than a replica beside it."

      # --- The audit log and collectors

      # The counter keeps a failure that came and went between two scrapes.
      - alert: TokenweirAuditGap
        expr: |
          sum by (instance) (increase(tokenweir_audit_lost_total[10m])) > 0
          or max by (instance) (tokenweir_findings{code="audit_failing"})
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} could not write audit records. Look at its disk."

      - alert: TokenweirAuditAltered
        expr: max by (instance, code) (tokenweir_findings{code=~"audit_segment_altered|audit_key_changed"})
        labels:
          severity: warning
        annotations:
          summary: >-
            On {{ $labels.instance }}, {{ if eq $labels.code `audit_key_changed` }}audit.key was removed or
            replaced{{ else }}another program altered the open audit segment{{ end }}. Run tokenweir audit verify.

      - alert: TokenweirAuditUpkeepFailing
        expr: max by (instance, code) (tokenweir_findings{code=~"audit_rotation_failing|audit_upkeep_failing"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} cannot rotate, compress or delete audit segments, so the folder grows. Nothing is
            lost yet.

      - alert: TokenweirAuditContentFailing
        expr: max by (instance) (tokenweir_findings{code="audit_content_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} does not capture prompts and replies: their folder is full or cannot be written.

      - alert: TokenweirAuditExportFailing
        expr: max by (instance, code) (tokenweir_findings{code=~"audit_export_failing|audit_stdout_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Audit records of {{ $labels.instance }} do not reach {{ if eq $labels.code `audit_export_failing` }}the
            collector{{ else }}standard output{{ end }}. They are still on its disk.

      - alert: TokenweirTracesFailing
        expr: max by (instance) (tokenweir_findings{code="traces_failing"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Spans from {{ $labels.instance }} do not reach the trace collector."

      # --- The rest

      # Every finding without an alert above, including those of later releases.
      - alert: TokenweirOtherFinding
        expr: |
          max by (pool, backend, code) (
            tokenweir_findings{
              code!~"pool_down|pool_empty|model_unserved|discovery_failing|backend_down|backend_failing|pair_unfit|no_handover",
              code!~"drift|changed_at_restart|differs_from_pool|weights_differ|engine_differs|defaults_differ",
              code!~"sampler_differs|mismatch|sampling_overridden|settings_stale|bypass|cache_shared",
              code!~"arms_alike|arm_harmful|guard_without_data|guard_state_failing",
              code!~"reload_failed|key_expiry|jwks_failing|bodies_full|connections_full|budget_state_failing",
              code!~"share_down|limits_unshared|replica_differs",
              code!~"audit_failing|audit_segment_altered|audit_key_changed|audit_rotation_failing|audit_upkeep_failing",
              code!~"audit_content_failing|audit_export_failing|audit_stdout_failing|traces_failing"
            }
          )
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "The finding {{ $labels.code }} is active. /api/findings explains it."
