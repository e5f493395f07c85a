"""Real vLLM servers on loopback, and the two steps that a router takes."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import processes
from processes import Json, eventually, free_port

ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent),
    "VLLM_NO_USAGE_STATS": "1",
    # Without it, vLLM finds its own address by pointing a socket at a public host.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
FLAGS = [
    *("--served-model-name", "m", "--enforce-eager", "--block-size", "32"),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "512"),
    *("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.05"),
]
RECORDING = {"kv_connector": "RecordingConnector", "kv_connector_module_path": "recording"}


class Server(processes.Http):
    """Anything that answers completions on a port."""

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
        return self.total(f"vllm:{name}", label)

    def prompt_tokens(self, source: str) -> float:
        return self.metric("prompt_tokens_by_source_total", source)

    def holds_pages(self) -> bool:
        return self.metric("kv_cache_usage_perc") > 0


class Process(processes.Process, Server):
    def __init__(
        self, port: int, command: Sequence[object], log: Path, settings: Mapping[str, str]
    ) -> None:
        super().__init__(port, command, log, {**ENVIRONMENT, **settings})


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
