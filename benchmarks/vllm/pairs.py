"""A prefill and a decode server, set up alike for every connector."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "python" / "tests" / "connector"))
from servers import FLAGS, Json, Process, Server, free_port, prompt, router, running, vllm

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
    "vllm",
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def model_folder(download: bool = True) -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files, local_files_only=not download))


def own_network() -> None:
    """Makes sure that the loopback device, which is going to be slowed, is nobody else's."""
    if "UP" in subprocess.check_output(["ip", "link"], text=True):
        raise SystemExit("error: this network is in use; run it under `unshare -rn`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def limit_link(bytes_per_s: float) -> None:
    """0 lifts the limit."""
    burst = min(max(128 << 10, bytes_per_s / 2000), 4 << 20)
    kind = (
        f"tbf rate {8 * bytes_per_s:.0f}bit burst {burst:.0f} limit 16mb"
        if bytes_per_s
        else "noqueue"
    )
    subprocess.run(["tc", *f"qdisc replace dev lo root {kind}".split()], check=True)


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
