"""Feeds SGLang's /metrics, which collects those of all its processes."""

from typing import Any

from .._serving.metrics import BUCKETS, COUNTERS, HISTOGRAMS


class Metrics:
    def __init__(self, labels: dict[str, Any]) -> None:
        # It must be imported after SGLang has said where the processes share their metrics.
        from prometheus_client import Counter, Histogram

        self._metrics = {}
        for name, meaning in (HISTOGRAMS | COUNTERS).items():
            common = f"sglang:kvferry_{name}", meaning, list(labels)
            family = Histogram(*common, buckets=BUCKETS) if name in HISTOGRAMS else Counter(*common)
            self._metrics[name] = family.labels(**labels)

    def record(self, name: str, value: float) -> None:
        metric = self._metrics[name]
        (metric.observe if name in HISTOGRAMS else metric.inc)(value)
