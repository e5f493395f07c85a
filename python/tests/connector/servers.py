"""Real vLLM servers on loopback, and the two steps that a router takes."""

import contextlib
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": str(Path(__file__).parent),
    "VLLM_NO_USAGE_STATS": "1",
    # Without it, vLLM finds its own address by pointing a socket at a public host.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "KVFERRY_SECRET": secrets.token_hex(16),
    # Each of a server's processes would otherwise compile its dependencies anew.
    "PYTHONDONTWRITEBYTECODE": "",
}
FLAGS = [
    *("--served-model-name", "m", "--enforce-eager", "--block-size", "32"),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "512"),
    *("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.05"),
]
RECORDING = {"kv_connector": "RecordingConnector", "kv_connector_module_path": "recording"}
START_S = 600
_ports = iter(range(random.randrange(20_000, 28_000), 29_000))
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """A port that was not handed out before, since two vLLM servers would share one in silence.
    It is below those that the system gives to a listener on port 0."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def eventually(what: str, holds: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.1)


def prompt(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 250), k=tokens)


class Server:
    """Anything that answers completions on a port."""

    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def call(
        self, path: str, body: Json | None = None, timeout: float = 300, method: str | None = None
    ) -> str:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}, method=method
        )
        with _direct.open(request, timeout=timeout) as answer:
            text: str = answer.read().decode()
            return text

    def is_up(self) -> bool:
        with contextlib.suppress(OSError):
            self.call("/health", timeout=5)
            return True
        return False

    def complete(self, tokens: Sequence[Any], timeout: float = 300, **more: Any) -> Json:
        body = {"model": "m", "prompt": tokens, "max_tokens": 12, "temperature": 0, "logprobs": 2}
        body |= {"ignore_eos": True, "return_tokens_as_token_ids": True, **more}
        answer: Json = json.loads(self.call("/v1/completions", body, timeout))
        return answer

    def offer(self, tokens: Sequence[Any], **more: Any) -> Json:
        """Prefills, and returns what the decode server must be given."""
        ask = {"do_remote_decode": True, "do_remote_prefill": False}
        answer = self.complete(tokens, max_tokens=1, kv_transfer_params=ask, **more)
        params: Json = answer["kv_transfer_params"]
        return params

    def metric(self, name: str, label: str = "") -> float:
        lines = self.call("/metrics").splitlines()
        named = (line for line in lines if line.startswith(f"vllm:{name}{{") and label in line)
        return sum(float(line.split()[-1]) for line in named)

    def prompt_tokens(self, source: str) -> float:
        return self.metric("prompt_tokens_by_source_total", source)

    def holds_pages(self) -> bool:
        return self.metric("kv_cache_usage_perc") > 0


class Process(Server):
    """A server whose processes are a group of their own."""

    def __init__(
        self, port: int, command: Sequence[object], log: Path, settings: Mapping[str, str]
    ) -> None:
        super().__init__(port)
        self.log = log
        with log.open("w") as out:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **ENVIRONMENT, **settings},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_until_up(self) -> None:
        eventually("a start", lambda: self.process.poll() is not None or self.is_up(), START_S)
        assert self.is_up(), self.log.read_text()[-6000:]

    def stop(self) -> None:
        self.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.signal(signal.SIGKILL)
        self.process.wait()


def vllm(
    model: object,
    log: Path,
    flags: str,
    connector: Json | None = None,
    base: Sequence[str] = FLAGS,
    **settings: str,
) -> Process:
    """Starts a server. `connector` changes kvferry's `--kv-transfer-config`; without it there is none."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host", "127.0.0.1", "--port", port, *base, *flags.split()]
    if connector is not None:
        ours = {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm"}
        command += ["--kv-transfer-config", json.dumps(ours | {"kv_role": "kv_both"} | connector)]
    return Process(port, command, log, settings)


@contextlib.contextmanager
def running(*processes: Process) -> Iterator[Sequence[Process]]:
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.callback(process.stop)
        for process in processes:
            process.wait_until_up()
        yield processes


def assert_same_output(got: Json, expected: Json, tolerance: float = 1e-3) -> None:
    """The tokens are equal, up to a place where the best two are too close to call."""
    for ours, theirs in zip(got["choices"], expected["choices"], strict=True):
        _assert_same_choice(ours["logprobs"], theirs["logprobs"], tolerance)


def _assert_same_choice(ours: Json, theirs: Json, tolerance: float) -> None:
    assert len(ours["tokens"]) == len(theirs["tokens"])
    for place, best_two in enumerate(theirs["top_logprobs"]):
        assert abs(ours["token_logprobs"][place] - theirs["token_logprobs"][place]) < tolerance
        if ours["tokens"][place] != theirs["tokens"][place]:
            assert max(best_two.values()) - min(best_two.values()) < tolerance
            return


def assert_every_byte_arrived(recordings: Path, lengths: Sequence[int]) -> None:
    """In what `RECORDING` has saved of a model with four layers."""
    import torch

    for length in lengths:
        offered, loaded = (
            torch.load(recordings / f"{it}-{length}") for it in ("offered", "loaded")
        )
        assert len(offered) == 4 and offered.keys() == loaded.keys()
        for name, pages in offered.items():
            assert pages.any() and torch.equal(pages, loaded[name]), name


def assert_no_page_is_held(*servers: Server, within: float = 60) -> None:
    eventually("all pages are free", lambda: not any(it.holds_pages() for it in servers), within)


def router(prefill: Sequence[Server], decode: Sequence[Server], log: Path) -> Process:
    """Starts vllm-router before servers that are up."""
    port = free_port()
    command: list[object] = [sys.executable, "-m", "vllm_router.launch_router"]
    command += ["--vllm-pd-disaggregation", "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    for flag, servers in ("--prefill", prefill), ("--decode", decode):
        command += [word for server in servers for word in (flag, server.url)]
    return Process(port, command, log, {})
