"""Feeds vLLM's log line for connectors, and its /metrics."""

import statistics
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._serving.metrics import BUCKETS, COUNTERS, HISTOGRAMS


class Stats(KVConnectorStats):
    """`data` holds each metric's observations."""

    def record(self, name: str, value: float) -> None:
        self.data.setdefault(name, []).append(value)

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Any) -> "Stats":
        for name, values in other.data.items():
            self.data[name] = [*self.data.get(name, ()), *values]
        return self

    def reduce(self) -> dict[str, float]:
        return {
            name if name in COUNTERS else f"median_{name}": (
                sum(values) if name in COUNTERS else round(statistics.median(values), 6)
            )
            for name, values in self.data.items()
        }


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._metrics = {}
        for name, meaning in (HISTOGRAMS | COUNTERS).items():
            common = {
                "name": f"vllm:kvferry_{name}",
                "documentation": meaning,
                "labelnames": self._labelnames,
            }
            if name in HISTOGRAMS:
                family = self._histogram_cls(**common, buckets=BUCKETS)
            else:
                family = self._counter_cls(**common)
            for engine, labels in self.per_engine_labelvalues.items():
                self._metrics[name, engine] = family.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            metric = self._metrics[name, engine_idx]
            for value in values:
                (metric.observe if name in HISTOGRAMS else metric.inc)(value)
