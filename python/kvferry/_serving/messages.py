"""What the scheduler and the workers of one server tell each other."""

from dataclasses import dataclass, field
from typing import Protocol

from .blocks import Blocks
from .workers import Workers


class Event(Protocol):
    """The end of some work on a GPU."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


@dataclass(frozen=True)
class NewStream:
    ticket: str
    # See `tickets.refusal_ticket`.
    refusal: str | None = None
    # Whether to report what the decode server says of the request.
    listens: bool = False


@dataclass(frozen=True)
class NewBlocks:
    blocks: Blocks
    # The step that writes the last of them. If that is this one, they leave layer by layer.
    step: int
    # Whether they finish their stream.
    last: bool


@dataclass(frozen=True)
class Holding:
    """What a decode server has of a request that both servers are given at once."""

    # In its prefix cache.
    tokens: int
    # Whether it computes the rest itself.
    computes: bool
    # Whether it has offered those tokens, and whether a lossy codec may have touched them.
    offered: bool = False
    lossy: bool = False


@dataclass(frozen=True)
class NewClaim:
    workers: Workers
    ticket: str
    # Whether prefill may be yet to start. The worker then reports when it has, or never will.
    early: bool
    # To tell prefill.
    holding: Holding | None = None


@dataclass(frozen=True)
class NewReturn:
    """Prefill pulls a prefix from the decode workers that have said that they hold it."""

    blocks: Blocks
    timeout_s: float


@dataclass
class StepMetadata:
    """One step's work for every worker, by request. Each side's is done in this order."""

    step: int = 0
    # Whether the step computes nothing.
    idle: bool = True

    streams: dict[str, NewStream] = field(default_factory=dict)
    # These requests' pages are about to be reused.
    preempted: list[str] = field(default_factory=list)
    # Likewise, and their streams end without a report.
    withdrawn: list[str] = field(default_factory=list)
    blocks: list[tuple[str, NewBlocks]] = field(default_factory=list)
    # Requests that have ended, each with whether it succeeded. Report when their pages are free.
    ended: dict[str, bool] = field(default_factory=dict)

    claims: dict[str, NewClaim] = field(default_factory=dict)
    loads: dict[str, Blocks] = field(default_factory=dict)
    returns: dict[str, NewReturn] = field(default_factory=dict)
    # For all prefill servers: the marks of the conversations that this one has been given.
    conversations: list[int] = field(default_factory=list)
    # Give the claim up. If its load has begun, stop that, and still report its end.
    declined: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    """One worker's part in one load. Moments are Unix seconds on that worker's clock."""

    asked: float
    started: float
    landed: float
    known: float
    # When prefill ended, or `asked` if that was earlier.
    computed: float
    # `started` by the clock of the host that moved the bytes.
    sent: float
    bytes: int
    wire_bytes: int
    transport: str
    codec: str


@dataclass(frozen=True)
class Failure:
    asked: float
    known: float
    error: str
    # One of `outcomes.FAULTS`.
    reason: str


@dataclass
class Reports:
    """The workers' news of one step, by request."""

    # For an early claim: `None` if prefill has started, or else the reason why it never will.
    started: list[tuple[str, str | None]] = field(default_factory=list)
    loads: list[tuple[str, Timing | Failure]] = field(default_factory=list)
    # Each with the engine that has said it.
    holdings: list[tuple[str, Holding, str]] = field(default_factory=list)
    conversations: list[int] = field(default_factory=list)

    def merge(self, other: "Reports") -> "Reports":
        return Reports(*(ours + vars(other)[name] for name, ours in vars(self).items()))

    def is_empty(self) -> bool:
        return not any(vars(self).values())
