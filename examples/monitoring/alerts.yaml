# Prometheus alerts for servers of either framework. docs/monitoring.md has the remedies.
groups:
  - name: kvferry
    rules:
      - alert: KvferryRequestsFail
        expr: >-
          sum by (instance, reason) (rate({__name__=~"(vllm|sglang):kvferry_requests_total", outcome="failed"}[5m]))
          / on (instance) group_left sum by (instance) (rate({__name__=~"(vllm|sglang):kvferry_requests_total"}[5m]))
          > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Over 1% of the requests on {{ $labels.instance }} fail for lack of their cache: {{ $labels.reason }}
      - alert: KvferryPromptsComputedTwice
        expr: >-
          sum by (instance, reason) (rate({__name__=~"(vllm|sglang):kvferry_requests_total", outcome="fell_back"}[5m]))
          / on (instance) group_left sum by (instance) (rate({__name__=~"(vllm|sglang):kvferry_requests_total"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} computes over 1% of its prompts itself: {{ $labels.reason }}
      - alert: KvferryChecksumMismatch
        expr: >-
          sum by (instance) (increase({__name__=~"(vllm|sglang):kvferry_requests_total", reason="checksum"}[15m]))
          > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: >-
            A cache reached {{ $labels.instance }} damaged. Check its NIC, its memory and the path
      - alert: KvferryOffersExpire
        expr: >-
          sum by (instance) (rate({__name__=~"(vllm|sglang):kvferry_expired_offers_total"}[5m]))
          > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            No decode server comes for caches that {{ $labels.instance }} has computed
      - alert: KvferryTransfersDelayFirstTokens
        expr: >-
          histogram_quantile(0.9, sum by (instance, le) (rate({__name__=~"(vllm|sglang):kvferry_exposed_seconds_bucket"}[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            One cache in ten reaches {{ $labels.instance }} over a second after prefill has ended
      - alert: KvferryReleasesDiffer
        expr: >-
          count(count by (protocol) ({__name__=~"(vllm|sglang):kvferry_info"}))
          > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            Some servers run releases of kvferry that exchange no caches
