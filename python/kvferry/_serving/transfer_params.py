"""What a router carries from the prefill server to the decode server."""

import hmac
import itertools
from dataclasses import dataclass
from typing import Any

from .._native import PROTOCOL_VERSION
from .settings import Settings
from .tickets import Inputs, derive
from .workers import Workers, hex_128, whole, workers_from_json, workers_to_json

_COUNTS = range(1, 1 << 31)
_MOST_GROUPS = 1024


@dataclass(frozen=True)
class Answer:
    """What the prefill server says of an HTTP request that it has computed."""

    # Of its first prompt.
    tokens: int
    inputs: Inputs
    # Whether it computed several samples.
    sampled: bool = False


@dataclass(frozen=True)
class TransferParams:
    """Where the caches of one HTTP request wait."""

    workers: Workers
    # By cache group.
    block_tokens: tuple[int, ...]
    # Whether they leave while prefill runs.
    streamed: bool
    # The tickets follow from it.
    key: str
    # Absent when the router asks both servers at once.
    answer: Answer | None

    def _proof(self, secret: str | None) -> str:
        return derive(secret or "", "server", PROTOCOL_VERSION, self.workers, self.block_tokens)

    def server_json(self, secret: str | None) -> dict[str, Any]:
        """The part that is the same for every request."""
        return {
            "version": PROTOCOL_VERSION,
            "workers": workers_to_json(self.workers),
            "block_tokens": list(self.block_tokens),
            "streamed": self.streamed,
            "proof": self._proof(secret),
        }

    def to_json(self, secret: str | None) -> dict[str, Any]:
        own = self.server_json(secret) | {"key": self.key}
        if answer := self.answer:
            own |= {"tokens": answer.tokens, "inputs": [*answer.inputs], "sampled": answer.sampled}
        return own

    @classmethod
    def from_json(cls, own: Any, settings: Settings) -> "TransferParams":
        """They come in an HTTP body, so nothing about them is assumed. Raises `ValueError`."""
        if type(own) is not dict:
            raise ValueError("they are not from a prefill server with kvferry")
        if (version := whole(own.get("version"), _COUNTS)) != PROTOCOL_VERSION:
            raise ValueError(
                f"the servers differ in protocol version: {PROTOCOL_VERSION} here, {version} "
                "there; run one release of kvferry on both"
            )
        params = cls(
            workers_from_json(own.get("workers")),
            _block_tokens(own.get("block_tokens")),
            own.get("streamed") is True,
            hex_128(own.get("key")),
            _answer(own) if "inputs" in own else None,
        )
        proved = hmac.compare_digest(hex_128(own.get("proof")), params._proof(settings.secret))
        for worker in itertools.chain(*params.workers):
            if not settings.may_dial(worker.host, proved):
                raise ValueError(
                    f"no server with this one's secret has named {worker}, or it is outside "
                    "prefill_networks"
                )
        return params


def _answer(own: dict[str, Any]) -> Answer:
    match own["inputs"]:
        case [str(), str(), str()] as digests:
            inputs = Inputs(*(it and hex_128(it) for it in digests))
            return Answer(whole(own.get("tokens"), _COUNTS), inputs, own.get("sampled") is True)
    raise ValueError("their description of the prompt is malformed")


def _block_tokens(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or len(values) > _MOST_GROUPS:
        raise ValueError("their description of the cache groups is malformed")
    return tuple(whole(value, _COUNTS) for value in values)
