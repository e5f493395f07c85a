"""Where a server's workers listen, and which of them a worker of another server reads."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MOST_WORKERS = 256
_HEX_128 = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Address:
    """A worker's engine. Its id tells it from a restarted one."""

    host: str
    port: int
    engine: str

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# By pipeline stage, then by tensor-parallel rank.
Workers = tuple[tuple[Address, ...], ...]


@dataclass(frozen=True)
class Place:
    """A worker's tensor-parallel rank, and its server's degree and number of stages."""

    rank: int
    degree: int
    stages: int

    def sources(self, workers: Workers) -> Iterator[tuple[Address, int]]:
        """The workers whose share of the heads overlaps this rank's, each with its readers."""
        for stage in workers:
            for index, worker in enumerate(stage):
                first, end = index * self.degree // len(stage), (index + 1) * self.degree
                readers = range(first, -(-end // len(stage)))
                if self.rank in readers:
                    yield worker, len(readers) * self.stages


def workers_to_json(workers: Workers) -> list[Any]:
    return [[[it.host, it.port, it.engine] for it in stage] for stage in workers]


def workers_from_json(stages: Any) -> Workers:
    if not (
        isinstance(stages, list)
        and all(isinstance(stage, list) and stage for stage in stages)
        and 0 < sum(map(len, stages)) <= MOST_WORKERS
    ):
        raise ValueError("their list of workers is malformed")
    return tuple(tuple(_address(it) for it in stage) for stage in stages)


def _address(entry: Any) -> Address:
    match entry:
        case [str(host), port, engine] if len(host) < 64:
            return Address(host, whole(port, range(1, 65536)), hex_128(engine))
    raise ValueError("a worker's address is malformed")


def whole(value: Any, allowed: range) -> int:
    """Protobuf transports turn whole numbers into floats."""
    number = int(value) if type(value) is float and value.is_integer() else value
    if type(number) is not int or number not in allowed:
        raise ValueError("a length, port or other number is malformed")
    return number


def hex_128(value: Any) -> str:
    if not (isinstance(value, str) and _HEX_128.fullmatch(value)):
        raise ValueError("a ticket, digest or engine id is not 32 hexadecimal digits")
    return value
