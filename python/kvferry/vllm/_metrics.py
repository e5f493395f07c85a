"""Feeds vLLM's log line for connectors, and its /metrics."""

import statistics
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._serving.metrics import HISTOGRAMS, Exporter
from .._serving.settings import Settings


class Stats(KVConnectorStats):
    """`data` holds each series' observations."""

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
        by_name: dict[str, list[float]] = {}
        for series, values in self.data.items():
            name, *labels = series.split(",")
            by_name.setdefault(labels[0] if name == "requests" else name, []).extend(values)
        return {
            f"median_{name}" if name in HISTOGRAMS else name: (
                round(statistics.median(values), 6) if name in HISTOGRAMS else sum(values)
            )
            for name, values in by_name.items()
        }


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kinds = self._histogram_cls, self._counter_cls, self._gauge_cls
        given = (
            self._kv_transfer_config.kv_connector_extra_config if self._kv_transfer_config else {}
        )
        # Inside a MultiConnector, these may be that one's settings.
        settings = Settings.of({} if "connectors" in given else given)
        self._exporter = Exporter(
            "vllm", kinds, self._labelnames, self.per_engine_labelvalues, settings
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for series, values in transfer_stats_data.items():
            for value in values:
                self._exporter.record(engine_idx, series, value)
