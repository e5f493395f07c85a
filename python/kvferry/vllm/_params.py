"""The `kv_transfer_params` that a router carries from the prefill server to the decode server."""

import array
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._messages import Address
from ._settings import Settings

VERSION = 1
MOST_WORKERS = 256
_HEX_128 = re.compile("[0-9a-f]{32}")


def prompt_digest(request: Any, tokens: int) -> str:
    """Tells a cache that belongs to another prompt, or to another adapter."""
    adapter = request.lora_request.lora_name if request.lora_request else ""
    ids = array.array("q", request.prompt_token_ids[:tokens]).tobytes()
    return hashlib.sha256(ids + adapter.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Voucher:
    """Where a prompt's cache waits."""

    ticket: str
    tokens: int
    digest: str
    # By pipeline stage, then by tensor-parallel rank.
    workers: tuple[tuple[Address, ...], ...]

    def to_params(self, engine_id: str, request_id: str) -> dict[str, Any]:
        workers = [[[it.host, it.port, it.engine] for it in stage] for stage in self.workers]
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": self.workers[0][0].host,
            "remote_port": self.workers[0][0].port,
            "remote_num_tokens": self.tokens,
            "tp_size": len(self.workers[0]),
            "kvferry": {
                "version": VERSION,
                "ticket": self.ticket,
                "digest": self.digest,
                "workers": workers,
            },
        }

    @classmethod
    def from_params(cls, params: dict[str, Any], settings: Settings) -> "Voucher":
        """They come in an HTTP body, so nothing about them is assumed. Raises `ValueError`."""
        own, tokens = params.get("kvferry"), params.get("remote_num_tokens")
        if not isinstance(own, dict) or own.get("version") != VERSION:
            raise ValueError("they are not from a prefill server with this version of kvferry")
        stages = own.get("workers")
        if not (
            type(tokens) is int
            and tokens > 0
            and isinstance(stages, list)
            and all(isinstance(stage, list) and stage for stage in stages)
            and 0 < sum(map(len, stages)) <= MOST_WORKERS
        ):
            raise ValueError("their length or their list of workers is malformed")
        workers = tuple(tuple(_address(it, settings) for it in stage) for stage in stages)
        return cls(_hex(own.get("ticket")), tokens, _hex(own.get("digest")), workers)

    def sources(self, rank: int, degree: int, stages: int) -> Iterator[tuple[Address, int]]:
        """The workers whose share of the heads overlaps this rank's, each with its readers."""
        for stage in self.workers:
            for index, worker in enumerate(stage):
                readers = range(
                    index * degree // len(stage), -(-(index + 1) * degree // len(stage))
                )
                if rank in readers:
                    yield worker, len(readers) * stages


def _hex(value: Any) -> str:
    if not (isinstance(value, str) and _HEX_128.fullmatch(value)):
        raise ValueError("a ticket, digest or engine id is not 32 hexadecimal digits")
    return value


def _address(entry: Any, settings: Settings) -> Address:
    match entry:
        case [str(host), int(port), engine] if len(host) < 64 and 0 < port < 65536:
            if not settings.may_dial(host):
                raise ValueError(f"{host} is outside prefill_networks, or no secret is set")
            return Address(host, int(port), _hex(engine))
    raise ValueError("a worker's address is malformed")
