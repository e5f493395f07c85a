"""The peers at their best settings, and the machine with no engine at all."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .processes import output_of
from .workload import Load, Times

MOONCAKE_SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_SLICE_SIZE": str(1 << 20),
    # Pooled connections, and many of them: a single lane has half the speed.
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": "16",
    # Room for a fragmented request's pieces.
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}


def mooncake(layout: str, requests: Sequence[int]) -> Times:
    """Mooncake reading over TCP."""
    return _peer(["mooncake", "read", layout], requests, MOONCAKE_SETTINGS)


def ucx_tcp_settings(layout: str) -> dict[str, str]:
    """UCX's default segments would make NIXL several times slower."""
    segment = "1m" if layout == "contiguous" else "64k"
    return {"UCX_TLS": "tcp", "UCX_TCP_RX_SEG_SIZE": segment, "UCX_TCP_TX_SEG_SIZE": segment}


def ucx_shared_memory_settings(layout: str) -> dict[str, str]:
    """For NIXL, long runs suit `sm`, and single pieces `posix`."""
    lanes = (
        {"UCX_TLS": "sm"}
        if layout == "contiguous"
        else {"UCX_TLS": "posix", "UCX_MM_SEG_SIZE": "64k"}
    )
    return {"UCX_MM_ERROR_HANDLING": "y", **lanes}


def nixl_tcp(operation: str, layout: str, requests: Sequence[int]) -> Times:
    """NIXL over TCP."""
    return _peer(["nixl", operation, layout], requests, ucx_tcp_settings(layout))


def nixl_load(operation: str, waiting: str, layout: str, like: Load) -> Load:
    """NIXL over TCP, on another run's schedule."""
    with tempfile.NamedTemporaryFile("w") as schedule:
        json.dump(like.schedule, schedule)
        schedule.flush()
        command = [sys.executable, "-m", "harness.nixl_load", operation, waiting, layout]
        printed = output_of([*command, schedule.name], ucx_tcp_settings(layout))
    return Load(like.schedule, list(map(float, printed.split())))


def nixl_shared_memory(layout: str, requests: Sequence[int]) -> Times:
    """NIXL reading within one host."""
    return _peer(["nixl", "read", layout], requests, ucx_shared_memory_settings(layout))


def bare(method: str, layout: str, requests: Sequence[int], *flags: object) -> Times:
    """The limits program. Its usage message lists the methods and the flags."""
    program = Path(os.environ["BENCHMARK_TOOLS"], "limits")
    fragmented = ["-f"] if layout == "fragmented" else []
    return _parse(requests, output_of([program, *fragmented, *flags, method, *requests]))


def pinned(method: str, lanes: int, *flags: object) -> Callable[[str, list[int]], Times]:
    """A contender: the limits program on this many pinned threads."""
    return lambda layout, requests: bare(method, layout, requests, "-p", "-l", lanes, *flags)


def _peer(arguments: list[str], requests: Sequence[int], settings: dict[str, str]) -> Times:
    command = [sys.executable, "-m", "harness.peer", *arguments, *requests]
    return _parse(requests, output_of(command, settings))


def _parse(requests: Sequence[int], printed: str) -> Times:
    return Times(requests, list(map(float, printed.split())))
