"""The `kv_transfer_params` that a router carries from the prefill server to the decode server."""

import hmac
import itertools
import json
from dataclasses import dataclass
from typing import Any

from .._native import PROTOCOL_VERSION
from .settings import Settings
from .streams import Inputs, Paging, derive, family_key
from .workers import Workers, hex_128, whole, workers_from_json, workers_to_json

_COUNTS = range(1, 1 << 31)
_MOST_GROUPS = 1024


@dataclass(frozen=True)
class SingleOffer:
    """One prompt's whole cache under one ticket."""

    ticket: str
    tokens: int


@dataclass(frozen=True)
class Voucher:
    """Where the caches of one HTTP request wait."""

    workers: Workers
    # Absent when the caches are streamed.
    single: SingleOffer | None
    # The key from which the streams' tickets follow.
    family: str
    paging: Paging
    # Absent when the router has passed on only the server's description.
    inputs: Inputs | None
    # Whether the prefill server computed several samples. Each then has a stream.
    sampled: bool = False

    def _proof(self, secret: str | None) -> str:
        """Covers where decode connects to, and which prompt a ticket stands for."""
        offer = (self.single, self.inputs) if self.single else None
        return derive(secret or "", "voucher", PROTOCOL_VERSION, self.workers, self.paging, offer)

    def to_params(self, engine_id: str, request_id: str, secret: str | None) -> dict[str, Any]:
        server = {
            "version": PROTOCOL_VERSION,
            "workers": workers_to_json(self.workers),
            "block_tokens": list(self.paging.block_tokens),
            "early_groups": list(self.paging.early_groups),
            "part_tokens": self.paging.part_tokens,
            "proof": self._proof(secret),
        }
        own = server | {"family": self.family, "sampled": self.sampled}
        own["inputs"] = self.inputs and list(self.inputs)
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": self.workers[0][0].host,
            "remote_port": self.workers[0][0].port,
            "tp_size": len(self.workers[0]),
        }
        if self.single:
            own["ticket"] = self.single.ticket
            return params | {"remote_num_tokens": self.single.tokens, "kvferry": own}
        # On this word vllm-router sends later requests to both servers at once. It then passes on
        # only the engine's id, host and port, so the id has to say all that decode must know.
        identity = json.dumps({"kvferry": server}, separators=(",", ":"))
        return params | {"transfer_mode": "push", "remote_engine_id": identity, "kvferry": own}

    @classmethod
    def from_params(cls, params: dict[str, Any], settings: Settings) -> "Voucher":
        """They come in an HTTP body, so nothing about them is assumed. Raises `ValueError`."""
        own = params["kvferry"] if "kvferry" in params else _from_identity(params, settings)
        if type(own) is not dict:
            raise ValueError("they are not from a prefill server with kvferry")
        if (version := whole(own.get("version"), _COUNTS)) != PROTOCOL_VERSION:
            raise ValueError(
                f"the servers differ in protocol version: {PROTOCOL_VERSION} here, {version} "
                "there; run one release of kvferry on both"
            )
        workers, single = workers_from_json(own.get("workers")), None
        inputs = _inputs(own.get("inputs")) if "kvferry" in params else None
        if inputs and "ticket" in own:
            tokens = whole(params.get("remote_num_tokens"), _COUNTS)
            single = SingleOffer(hex_128(own.get("ticket")), tokens)
        sizes = _numbers(own.get("block_tokens"), _COUNTS)
        early = _numbers(own.get("early_groups"), range(len(sizes)))
        paging = Paging(sizes, early, whole(own.get("part_tokens"), _COUNTS))
        family, sampled = hex_128(own.get("family")), own.get("sampled") is True
        voucher = cls(workers, single, family, paging, inputs, sampled)
        proved = hmac.compare_digest(hex_128(own.get("proof")), voucher._proof(settings.secret))
        for worker in itertools.chain(*workers):
            if not settings.may_dial(worker.host, proved):
                raise ValueError(
                    f"no server with this one's secret has named {worker}, or it is outside "
                    "prefill_networks"
                )
        return voucher


def _from_identity(params: dict[str, Any], settings: Settings) -> Any:
    match params:
        case {"remote_engine_id": str(identity), "remote_request_id": str(request_id)}:
            try:
                server = json.loads(identity)["kvferry"]
                return server | {"family": family_key(request_id, settings.secret)}
            except (ValueError, TypeError, KeyError, RecursionError):
                return None
    return None


def _inputs(digests: Any) -> Inputs:
    match digests:
        case [str(), str(), str()]:
            return Inputs(*(it and hex_128(it) for it in digests))
    raise ValueError("their description of the prompt is malformed")


def _numbers(values: Any, allowed: range) -> tuple[int, ...]:
    if not isinstance(values, list) or len(values) > _MOST_GROUPS:
        raise ValueError("their description of the cache groups is malformed")
    return tuple(whole(value, allowed) for value in values)
