"""What every contender moves, and the times that come back."""

import statistics
from collections.abc import Sequence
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
