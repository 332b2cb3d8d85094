# Load rules.yml too: TokenweirHitRatioFalling reads its rates.
groups:
  - name: tokenweir-alerts
    rules:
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

      # In a rolling upgrade, backends differ from their pool for a while.
      - alert: TokenweirDrift
        expr: |
          max by (pool, backend, code) (
            tokenweir_findings{code=~"drift|changed_at_restart|differs_from_pool|sampler_differs|weights_differ|engine_differs|defaults_differ"}
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.backend }} runs with other settings than intended. /api/findings has the values."

      # The finding stands for five minutes after one request, so `for` must be shorter.
      - alert: TokenweirBypass
        expr: max by (pool, backend) (tokenweir_findings{code="bypass"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Requests reach {{ $labels.backend }} around the gateway, with no rule and no record."

      - alert: TokenweirArmsAlike
        expr: max by (instance) (tokenweir_findings{code="arms_alike"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An experiment's arms run alike. /api/findings on {{ $labels.instance }} names it."

      # A stop holds until an operator lifts it, so there is nothing to wait for.
      - alert: TokenweirArmHarmful
        expr: max by (experiment, arm, status) (tokenweir_arm_harmful)
        labels:
          severity: warning
        annotations:
          summary: "Arm {{ $labels.arm }} of {{ $labels.experiment }} is {{ $labels.status }}. /api/findings says why."

      # The counter keeps a failure that came and went between two scrapes.
      - alert: TokenweirAuditGap
        expr: |
          sum by (instance) (increase(tokenweir_audit_lost_total[10m])) > 0
          or max by (instance) (tokenweir_findings{code="audit_failing"})
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} could not write audit records. Look at its disk."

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

      - alert: TokenweirOtherFinding
        expr: |
          max by (pool, backend, code) (
            tokenweir_findings{
              code!~"backend_down|backend_failing|bypass|arms_alike|arm_harmful|audit_failing",
              code!~"drift|changed_at_restart|differs_from_pool|sampler_differs|weights_differ|engine_differs|defaults_differ"
            }
          )
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "The finding {{ $labels.code }} stands. /api/findings says what to do."

      # Every gateway has this counter from its start.
      - alert: TokenweirNotScraped
        expr: absent(tokenweir_audit_lost_total)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No gateway is scraped, so none of its other alerts can fire."
