"""What the scheduler and the workers of one server tell each other."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1 import base

if TYPE_CHECKING:
    from ._params import Voucher


@dataclass(frozen=True)
class Address(base.KVConnectorHandshakeMetadata):
    """A worker's engine. Its id tells it from a restarted one."""

    host: str
    port: int
    engine: str

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Blocks:
    """Some of a request's blocks."""

    # Where the request's cache ends.
    tokens: int
    # By cache group: the place of the first block in the request, and the blocks' ids.
    groups: dict[int, tuple[int, list[int]]]


@dataclass
class Orders(base.KVConnectorMetadata):
    """One step's work for every worker, by request. It is done in this order."""

    offers: dict[str, tuple[str, Blocks]] = field(default_factory=dict)
    claims: dict[str, "Voucher"] = field(default_factory=dict)
    loads: dict[str, Blocks] = field(default_factory=dict)
    # Give the claim up. If its load has begun, stop that, and still report its end.
    drops: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    """One worker's part in one load. Moments are Unix seconds on that worker's clock."""

    asked: float
    started: float
    landed: float
    known: float
    # `started` by the clock of the host that moved the bytes.
    sent: float
    bytes: int
    wire_bytes: int
    transport: str


@dataclass
class Timings(base.KVConnectorWorkerMetadata):
    """The loads that succeeded in one step, by request."""

    parts: list[tuple[str, Timing]]

    def aggregate(self, other: "Timings") -> "Timings":
        return Timings(self.parts + other.parts)
