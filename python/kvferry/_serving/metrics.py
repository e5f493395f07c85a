"""What a connector counts, for its framework's /metrics."""

from collections.abc import Iterator

from .messages import Reports, Timing

HISTOGRAMS = {
    "transfer_seconds": "From a worker asking for its pages until it knows that they have landed.",
    "queue_seconds": "The part of that before the first byte moves.",
    "wire_seconds": "The part of that in which bytes move.",
}
COUNTERS = {
    "bytes": "Bytes of cache that were loaded.",
    "wire_bytes": "The same after the codec.",
    "failed_loads": "Loads that failed, counted by each worker.",
    "expired_offers": "Offers that no decode worker came for, counted by each worker.",
}
# From 0.1 ms to 52 s.
BUCKETS = [1e-4 * 2**step for step in range(20)]


def observations(reports: Reports) -> Iterator[tuple[str, float]]:
    for _, outcome in reports.loads:
        if not isinstance(outcome, Timing):
            yield "failed_loads", 1
            continue
        yield "transfer_seconds", outcome.known - outcome.asked
        yield "queue_seconds", outcome.started - outcome.asked
        yield "wire_seconds", outcome.landed - outcome.started
        yield "bytes", outcome.bytes
        yield "wire_bytes", outcome.wire_bytes
