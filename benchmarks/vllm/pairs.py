"""A prefill and a decode server, set up alike for every connector."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

HERE = Path(__file__).parent
TESTS = HERE.parents[1] / "python" / "tests"
sys.path[:0] = map(str, (HERE.parent, TESTS, TESTS / "connector"))
from processes import Json, free_port, prompt, running
from servers import FLAGS, Process, Server, router, vllm
from testbed import limit_link, model_folder, own_network, spread

__all__ = [
    "FLAGS",
    "NIXL",
    "SETTINGS",
    "Json",
    "Server",
    "free_port",
    "limit_link",
    "model_folder",
    "own_network",
    "pair",
    "prompt",
    "router",
    "running",
    "spread",
    "vllm",
]

NIXL: Json = {"kv_connector": "NixlConnector", "kv_connector_module_path": None}
SETTINGS = {
    # One process for each engine, as on a GPU. Otherwise four of them spin, waiting for messages.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "UCX_NET_DEVICES": "lo",
    # Both let UCX use its quicker lanes.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_TCP_TX_SEG_SIZE": "64k",
    "PYTHONPATH": str(HERE),
}


@contextlib.contextmanager
def pair(
    model: Path, logs: Path, dtype: str, connector: Json, lanes: str
) -> Iterator[Sequence[Process]]:
    """`lanes` are UCX's, for NIXL."""

    def start(role: str) -> Process:
        own = {"UCX_TLS": lanes, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        own["LOADS"] = str(logs / "loads")
        flags = f"--dtype {dtype} --max-model-len 2100"
        return vllm(model, logs / role, flags, connector | {"kv_role": role}, **SETTINGS, **own)

    with running(start("kv_producer"), start("kv_consumer")) as servers:
        yield servers
