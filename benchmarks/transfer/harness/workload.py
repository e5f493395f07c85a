"""What every contender moves, and the times that come back."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

REGIONS = 96
POOL_PAGES = 1024
PAGE_TOKENS = 16
PIECE_BYTES = 16_384
TOKEN_BYTES = REGIONS * PIECE_BYTES // PAGE_TOKENS
LAYOUTS = ("contiguous", "fragmented")
# One-page requests are short and noisy, so they run this many times as often.
SMALL_REQUEST_FACTOR = 10


@dataclass(frozen=True)
class Plan:
    """The sizes to compare, and how many requests of each count."""

    tokens: Sequence[int]
    repeat: int
    layouts: Sequence[str]
    rounds: int = 1

    def requests(self) -> list[int]:
        """The tokens of each request. Each size has one more than counts: its first."""
        return [
            size
            for size in self.tokens
            for _ in range(1 + self.repeat * (SMALL_REQUEST_FACTOR if size == PAGE_TOKENS else 1))
        ]


@dataclass(frozen=True)
class Times:
    """The seconds of each request of one run, from the receiver asking until it has every byte."""

    tokens: Sequence[int]
    seconds: Sequence[float]

    def of(self, size: int) -> list[float]:
        """The seconds of all requests of one size."""
        pairs = zip(self.tokens, self.seconds, strict=True)
        return [seconds for tokens, seconds in pairs if tokens == size]

    def median(self, size: int) -> float:
        """The median of the requests of one size after the first."""
        return statistics.median(self.of(size)[1:])

    def speed(self, size: int) -> float:
        """That median as gigabytes (1e9) a second."""
        return size * TOKEN_BYTES / self.median(size) / 1e9


@dataclass(frozen=True)
class Load:
    """Requests that arrived on a schedule, and the seconds of each from its arrival."""

    # Each one's arrival in seconds, its tokens and its sender.
    schedule: Sequence[tuple[float, int, int]]
    seconds: Sequence[float]

    @staticmethod
    def mean_bytes(mix: Mapping[int, float]) -> float:
        """Of a request in a mix of tokens and shares."""
        return TOKEN_BYTES * sum(tokens * share for tokens, share in mix.items())

    def percentile(self, percent: int) -> float:
        """Of the seconds of all requests."""
        return statistics.quantiles(self.seconds, n=100, method="inclusive")[percent - 1]

    def speed(self) -> float:
        """Gigabytes (1e9) a second, from the first arrival to the last end."""
        end = max(it[0] + seconds for it, seconds in zip(self.schedule, self.seconds, strict=True))
        return sum(it[1] for it in self.schedule) * TOKEN_BYTES / (end - self.schedule[0][0]) / 1e9
