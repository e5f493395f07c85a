"""What the schedulers need to know of a framework's request."""

from collections.abc import Callable
from dataclasses import dataclass

from .tickets import Inputs, SequenceIndex


@dataclass(frozen=True)
class Request:
    id: str
    # As the router gave it.
    http_request_id: str
    index: SequenceIndex
    # Whether it is one of several samples.
    sampled: bool
    # How many of its prompt's tokens can be handed over.
    tokens: int
    # Those of this many of them.
    inputs: Callable[[int], Inputs]
    # Whether it holds only placeholders for media that the prefill server was given.
    lacks_media: bool = False
    # Whether it computes its prompt whatever it is offered.
    reads_no_cache: bool = False
