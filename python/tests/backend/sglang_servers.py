"""Real SGLang servers and their router, on loopback."""

import json
import pkgutil
import random
import secrets
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from processes import Json, Process, eventually, free_port

FLAGS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--served-model-name", "m", "--host", "127.0.0.1", "--enable-metrics"),
    *("--max-total-tokens", "4096", "--context-length", "2048", "--chunked-prefill-size", "256"),
    *("--max-running-requests", "8", "--mem-fraction-static", "0.6", "--sleep-on-idle"),
]
ARCHITECTURES = {"llama", "gemma3_causal"}


class Server(Process):
    bootstrap_port = 0

    def stop(self) -> None:
        """It has nothing to save, and takes ten seconds over a SIGTERM."""
        self.signal(signal.SIGKILL)
        self.process.wait()

    def generate(
        self, tokens: Sequence[Any], new: int = 8, timeout: float = 300, **more: Any
    ) -> Any:
        sampling = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True} | more
        return json.loads(self.call("/generate", body, timeout))

    def metric(self, name: str, *labels: str) -> float:
        return self.total(f"sglang:{name}", *labels)

    def holds_pages(self) -> bool:
        """Pages that only the radix cache has are free."""
        loads = json.loads(self.call("/v1/loads"))["loads"]
        return any(it["num_used_tokens"] or it["num_waiting_reqs"] for it in loads)


def other_architectures() -> str:
    """Importing them takes most of a server's start."""
    package = find_spec("sglang")
    assert package and package.origin
    models = pkgutil.iter_modules([str(Path(package.origin).parent / "srt" / "models")])
    return ",".join(it.name for it in models if it.name not in ARCHITECTURES)


def sglang(
    model: object,
    log: Path,
    role: str | None,
    flags: str = "",
    settings: Json | None = None,
    backend: str = "kvferry",
    ports: tuple[int, int] | None = None,
    **variables: str,
) -> Server:
    """Starts a server. Without a role it is a single one."""
    port, bootstrap_port = ports or (free_port(), free_port())
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *FLAGS]
    # Pausing and updating a server take this key.
    key = secrets.token_hex(16)
    command += ["--port", port, "--admin-api-key", key]
    if role:
        command += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", backend]
        command += ["--disaggregation-bootstrap-port", bootstrap_port]
    if role == "decode":
        command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    variables = {
        "KVFERRY_SETTINGS": json.dumps(settings or {}),
        "SGLANG_DISABLED_MODEL_ARCHS": other_architectures(),
        # An idle server then ends itself if it has lost a page, or freed one twice.
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    } | variables
    server = Server(port, [*command, *flags.split()], log, variables)
    server.bootstrap_port, server.api_key = bootstrap_port, key
    return server


def router(
    prefill: Sequence[Server], decode: Sequence[Server], log: Path, flags: str = ""
) -> Server:
    """Starts sglang-router before servers that are up."""
    port = free_port()
    command: list[object] = [sys.executable, "-m", "sglang_router.launch_router"]
    command += ["--pd-disaggregation", "--host", "127.0.0.1", "--port", port, *flags.split()]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += [it for server in prefill for it in ("--prefill", server.url, server.bootstrap_port)]
    command += [it for server in decode for it in ("--decode", server.url)]
    front = Server(port, command, log, {})
    front.health_path = "/readiness"
    return front


def room_at(prefill: Server) -> Json:
    """What the router adds to a request."""
    where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
    return where | {"bootstrap_room": random.getrandbits(63)}


def assert_same_answer(got: Json, expected: Json, tolerance: float = 1e-3) -> None:
    ours, theirs = (it["meta_info"]["output_token_logprobs"] for it in (got, expected))
    assert [it[1] for it in ours] == [it[1] for it in theirs]
    assert max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True)) < tolerance


def assert_no_page_is_held(*servers: Server, within: float = 10) -> None:
    eventually("all pages are free", lambda: not any(it.holds_pages() for it in servers), within)
