"""What a connector counts, for its framework's /metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .messages import Reports, Timing
from .outcomes import OUTCOMES, WHY_TWICE
from .settings import Settings

# A metric's name and its labels' values, with commas between them, and then the amount.
Observation = tuple[str, float]

_OF_A_TRANSFER = ("transport", "codec", "streamed")
# Each with its own labels and its meaning.
HISTOGRAMS = {
    "transfer_seconds": (
        _OF_A_TRANSFER,
        "From a worker asking for its pages until it knows that they have landed.",
    ),
    "queue_seconds": (_OF_A_TRANSFER, "The part of that before the first byte moves."),
    "wire_seconds": (_OF_A_TRANSFER, "The part of that in which bytes move."),
    "exposed_seconds": (_OF_A_TRANSFER, "The part of that after prefill has ended."),
}
COUNTERS = {
    "bytes": (_OF_A_TRANSFER, "Bytes of cache that were loaded."),
    "wire_bytes": (_OF_A_TRANSFER, "The same after the codec."),
    "requests": (
        ("outcome", "reason"),
        "The decode server's requests, by where their cache came from.",
    ),
    "recomputed_tokens": (
        ("reason",),
        "Tokens computed here that the other server had or was given too.",
    ),
    "returned_tokens": (
        (),
        "Tokens that prefill pulled from a decode server, and did not compute.",
    ),
    "failed_loads": ((), "Loads that failed, counted by each worker."),
    "expired_offers": ((), "Offers that no decode worker came for, counted by each worker."),
}
# From 0.1 ms to 52 s.
BUCKETS = [1e-4 * 2**step for step in range(20)]


def observations(reports: Reports) -> Iterator[Observation]:
    for _, load in reports.loads:
        if not isinstance(load, Timing):
            yield "failed_loads", 1
            continue
        labels = f"{load.transport},{load.codec},{str(load.computed > load.asked).lower()}"
        yield f"transfer_seconds,{labels}", load.known - load.asked
        yield f"queue_seconds,{labels}", load.started - load.asked
        yield f"wire_seconds,{labels}", load.landed - load.started
        yield f"exposed_seconds,{labels}", load.known - load.computed
        yield f"bytes,{labels}", load.bytes
        yield f"wire_bytes,{labels}", load.wire_bytes


class Exporter:
    """Keeps the metrics in a framework's Prometheus registry.

    `kinds` are its classes for a histogram, a counter and a gauge. Each of its `sources`, such as
    engines or ranks, has values for the framework's own labels.
    """

    def __init__(
        self,
        prefix: str,
        kinds: Sequence[Callable[..., Any]],
        labels: Sequence[str],
        sources: Mapping[int, Sequence[Any]],
        settings: Settings,
    ) -> None:
        def family(kind: Any, name: str, own: Sequence[str], meaning: str, **more: Any) -> Any:
            named = {"name": f"{prefix}:kvferry_{name}", "documentation": meaning}
            return kind(**named, labelnames=[*labels, *own], **more)

        (histogram, counter, gauge), self._sources = kinds, sources
        self._families = {name: family(counter, name, *it) for name, it in COUNTERS.items()}
        for name, described in HISTOGRAMS.items():
            self._families[name] = family(histogram, name, *described, buckets=BUCKETS)
        shown = settings.shown()
        info = family(gauge, "info", [*shown], "The settings.", multiprocess_mode="mostrecent")
        # Prometheus sees no increase in a series' first sample, so those of alerts start at 0.
        series = [name for name, (own, _) in COUNTERS.items() if not own]
        series += [f"requests,{it},{why}" for it, reasons in OUTCOMES.items() for why in reasons]
        series += [f"recomputed_tokens,{why}" for why in WHY_TWICE]
        for source, values in sources.items():
            info.labels(*values, *shown.values()).set(1)
            for name in series:
                self.record(source, name, 0)

    def record(self, source: int, series: str, amount: float) -> None:
        name, *own = series.split(",")
        metric = self._families[name].labels(*self._sources[source], *own)
        (metric.observe if name in HISTOGRAMS else metric.inc)(amount)
