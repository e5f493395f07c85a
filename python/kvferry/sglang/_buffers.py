"""SGLang's cache tensors, described without its classes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Attention:
    """One layer's keys, values or latents, as `[slots, heads, channels]`."""

    layer: int
    # "k", "v" or "latent".
    name: str
    tensor: Any
    # The numbers' type, which for 8 bits is not the tensor's.
    dtype: str
    # The model's, which a rank with one head cannot tell from its own.
    total_heads: int
    # Whether a slot holds scales beside its values.
    packed: bool = False


@dataclass(frozen=True)
class State:
    """One layer's part of a state that moves a whole row at a time, as `[rows, ...]`."""

    layer: int
    name: str
    tensor: Any
    # Whether every rank holds all of it.
    replicated: bool = False
    # A row is `repeats` runs of channels. These are the channels of each part of a run that is
    # sharded by itself. Without them, it moves only between equal degrees.
    parts: tuple[int, ...] = ()
    repeats: int = 1


@dataclass(frozen=True)
class Group:
    """Buffers that share one of a request's lists of pages."""

    buffers: list[Attention] | list[State]
    # Whether a request has a row for each page of tokens, and not just one.
    paged: bool = True
