# Each alert fires for the server `bad`, and none for `good`. Run it with `promtool test rules`.
rule_files: [../../examples/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'vllm:kvferry_requests_total{instance="good",outcome="loaded"}', values: 0+1000x40}
      - {series: 'vllm:kvferry_requests_total{instance="good",outcome="fell_back",reason="timeout"}', values: 0+1x40}
      - {series: 'vllm:kvferry_requests_total{instance="good",outcome="local",reason="short"}', values: 0+900x40}
      - {series: 'vllm:kvferry_expired_offers_total{instance="good"}', values: 3x40}
      - {series: 'sglang:kvferry_requests_total{instance="bad",outcome="loaded"}', values: 0+100x40}
      - {series: 'sglang:kvferry_requests_total{instance="bad",outcome="failed",reason="checksum"}', values: 0+5x40}
      - {series: 'sglang:kvferry_requests_total{instance="bad",outcome="fell_back",reason="peer_lost"}', values: 0+5x40}
      - {series: 'sglang:kvferry_expired_offers_total{instance="bad"}', values: 0+1x40}
      - {series: 'vllm:kvferry_exposed_seconds_bucket{instance="good",le="0.8"}', values: 0+9x40}
      - {series: 'vllm:kvferry_exposed_seconds_bucket{instance="good",le="+Inf"}', values: 0+9x40}
      - {series: 'vllm:kvferry_exposed_seconds_bucket{instance="bad",le="0.8"}', values: 0+1x40}
      - {series: 'vllm:kvferry_exposed_seconds_bucket{instance="bad",le="3.2"}', values: 0+9x40}
      - {series: 'vllm:kvferry_exposed_seconds_bucket{instance="bad",le="+Inf"}', values: 0+9x40}
      - {series: 'vllm:kvferry_info{instance="good",protocol="4"}', values: 1x40}
      - {series: 'vllm:kvferry_info{instance="bad",protocol="5"}', values: 1x40}
    alert_rule_test:
      - {alertname: KvferryRequestsFail, eval_time: 20m, exp_alerts: [{exp_labels: {severity: critical, instance: bad, reason: checksum},
          exp_annotations: {summary: "Over 1% of the requests on bad fail for lack of their cache: checksum"}}]}
      - {alertname: KvferryPromptsComputedTwice, eval_time: 20m, exp_alerts: [{exp_labels: {severity: warning, instance: bad, reason: peer_lost},
          exp_annotations: {summary: "bad computes over 1% of its prompts itself: peer_lost"}}]}
      - {alertname: KvferryChecksumMismatch, eval_time: 20m, exp_alerts: [{exp_labels: {severity: critical, instance: bad},
          exp_annotations: {summary: "A cache reached bad damaged. Check its NIC, its memory and the path"}}]}
      - {alertname: KvferryOffersExpire, eval_time: 20m, exp_alerts: [{exp_labels: {severity: warning, instance: bad},
          exp_annotations: {summary: "No decode server comes for caches that bad has computed"}}]}
      - {alertname: KvferryTransfersDelayFirstTokens, eval_time: 20m, exp_alerts: [{exp_labels: {severity: warning, instance: bad},
          exp_annotations: {summary: "One cache in ten reaches bad over a second after prefill has ended"}}]}
      - {alertname: KvferryReleasesDiffer, eval_time: 35m, exp_alerts: [{exp_labels: {severity: warning},
          exp_annotations: {summary: "Some servers run releases of kvferry that exchange no caches"}}]}
