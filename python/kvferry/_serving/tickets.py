"""Tickets that both servers can work out, so that no answer need carry them.

An HTTP request has a key, and a sequence for each of its prompts and samples. Each sequence's
ticket follows from that key.
"""

import hashlib
import hmac
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class SequenceIndex:
    """A sequence's place in its HTTP request."""

    sample: int = 0
    prompt: int = 0


class Inputs(NamedTuple):
    """Digests of all that decides a prompt's cache, beside the model. What it lacks is empty."""

    # Its tokens, embeddings and cache salt.
    prompt: str
    adapter: str = ""
    # Its images, videos and sounds.
    media: str = ""

    def differences(self, other: "Inputs") -> list[str]:
        names = zip(self._fields, self, other, strict=True)
        return [name for name, ours, theirs in names if ours != theirs]


def digest(*buffers: Any) -> str:
    hashed = hashlib.sha256()
    for buffer in buffers:
        hashed.update(buffer)
    return hashed.hexdigest()[:32]


def derive(key: str, *words: object) -> str:
    return hmac.digest(key.encode(), repr(words).encode(), "sha256").hex()[:32]


def request_key(http_request_id: str, secret: str | None) -> str:
    """Where there is a secret, knowing a request's id gives no ticket."""
    return derive(secret or "", "request", http_request_id)


def cache_ticket(key: str, index: SequenceIndex, inputs: Inputs) -> str:
    """Another prompt has another ticket, so it can neither read nor end this stream."""
    return derive(key, index.sample, index.prompt, *inputs)


def prefix_ticket(ticket: str) -> str:
    """Under which decode offers its start of the prompt that has this ticket."""
    return derive(ticket, "prefix")


def refusal_ticket(key: str) -> str:
    """A decode server that refuses an HTTP request never learns its prompts, nor so their tickets.

    It declines the empty stream under this one instead.
    """
    return derive(key, "refused")
