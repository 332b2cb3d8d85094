# Rates only. A stored ratio cannot be summed or averaged, so divide in the query:
#   sum(backend:tokenweir_prefix_cache_hits:rate5m) / sum(backend:tokenweir_prefix_cache_queries:rate5m)
groups:
  - name: tokenweir-rates
    rules:
      - record: backend:tokenweir_prefix_cache_queries:rate5m
        expr: sum by (pool, backend, model) (rate(tokenweir_prefix_cache_queries_total[5m]))
      - record: backend:tokenweir_prefix_cache_hits:rate5m
        expr: sum by (pool, backend, model) (rate(tokenweir_prefix_cache_hits_total[5m]))
      - record: backend:tokenweir_prefix_cache_predicted_hits:rate5m
        expr: sum by (pool, backend, model) (rate(tokenweir_prefix_cache_predicted_hits_total[5m]))
      - record: backend:tokenweir_prefix_cache_unreported:rate5m
        expr: sum by (pool, backend, model) (rate(tokenweir_prefix_cache_unreported_total[5m]))

      # Every replica reads the same engine, so a sum would count it once for each.
      - record: backend:tokenweir_engine_prefix_cache_queries:rate5m
        expr: max by (pool, backend) (rate(tokenweir_engine_prefix_cache_queries_total[5m]))
      - record: backend:tokenweir_engine_prefix_cache_hits:rate5m
        expr: max by (pool, backend) (rate(tokenweir_engine_prefix_cache_hits_total[5m]))

      - record: arm:tokenweir_arm_prefix_cache_queries:rate5m
        expr: sum by (experiment, arm) (rate(tokenweir_arm_prefix_cache_queries_total[5m]))
      - record: arm:tokenweir_arm_prefix_cache_hits:rate5m
        expr: sum by (experiment, arm) (rate(tokenweir_arm_prefix_cache_hits_total[5m]))

      - record: model:tokenweir_requests:rate5m
        expr: sum by (model, outcome) (rate(tokenweir_requests_total[5m]))
