"""Times the first token through vllm-router on one GPU, with kvferry and with NixlConnector.

    python benchmarks/vllm/gpu.py

Both servers share the GPU, and run with vLLM's defaults. It downloads nothing, and makes a network
namespace of its own. Prints Markdown, and exits 1 if an answer is wrong or a target is missed.
"""

import argparse
import contextlib
import itertools
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pairs import (
    FLAGS,
    NIXL,
    SETTINGS,
    Json,
    Server,
    free_port,
    limit_link,
    own_network,
    prompt,
    router,
    running,
    vllm,
)

SIZES = {"cuda": (512, 2048, 8192, 32768), "cpu": (128, 512)}
# Only what lets two servers share a GPU.
GPU_FLAGS = [
    *("--served-model-name", "m", "--max-num-seqs", "16"),
    *("--kv-cache-memory-bytes", "5G", "--gpu-memory-utilization", "0.25"),
]
FIRST_TOKEN_TARGET, SLOWDOWN_TARGET, JUDGED_FROM_TOKENS = 1.15, 0.03, 2048
LEAST_SAMPLES, MOST_SAMPLES = 3, {"cuda": 15, "cpu": 3}
# Each link's bytes a second. With none, only the machine limits it.
RATES = {"one host": 0, "loopback": 0, "25 Gbit/s": 25e9 / 8, "10 Gbit/s": 10e9 / 8}
# On this one, the raw cache needs eight times as long as prefill.
TOO_SLOW = "8 times too slow"
TCP_LINKS = "loopback", "25 Gbit/s", "10 Gbit/s"
DAMAGED_TOKENS = 401
SEEDS = itertools.count()


@dataclass(frozen=True)
class Pair:
    name: str
    connector: Json
    links: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)
    is_exact: bool = True


class Sample(NamedTuple):
    """Seconds to the first token, and prefill's own, at the prefill server and through the router."""

    alone: float
    prefill_alone: float
    routed: float
    prefill_routed: float


# By link, tokens and pair.
Samples = defaultdict[tuple[str, int, str], list[Sample]]


def pairs_for(args: argparse.Namespace) -> list[Pair]:
    def ours(**settings: object) -> Json:
        own = {"kv_connector": "DamagingConnector", "kv_connector_module_path": "damaging"}
        return own | {"kv_connector_extra_config": {"stream": True, **settings}}

    lanes = "tcp,self" + ",cuda_copy" * (args.device == "cuda")
    tcp = {"UCX_TLS": lanes, "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    pairs = [Pair("kvferry", ours(same_host=False), TCP_LINKS)]
    if args.codec:
        book = {"codebook": str(args.codebook.resolve())} if args.codebook else {}
        connector = ours(same_host=False, codec=args.codec, **book)
        links = (TOO_SLOW,) if args.codec == "calibrated" else TCP_LINKS
        return [
            *pairs,
            Pair(f"kvferry, {args.codec}", connector, links, is_exact=args.codec == "lossless"),
        ]
    pairs.append(Pair("NixlConnector", NIXL, TCP_LINKS, tcp))
    if not args.tcp_only:
        pairs += [
            Pair("kvferry", ours(), ("one host",)),
            Pair("NixlConnector", NIXL, ("one host",)),
        ]
    return pairs


@contextlib.contextmanager
def serving(pair: Pair, model: Path, device: str, logs: Path) -> Iterator[list[Server]]:
    """The prefill server, the decode server and the router."""
    base = GPU_FLAGS if device == "cuda" else FLAGS
    flags = f"--max-model-len {SIZES[device][-1] + 32}"
    if device == "cuda":
        shared = {name: it for name, it in SETTINGS.items() if "MULTIPROCESSING" not in name}
    else:
        shared = SETTINGS
    servers = []
    for role in "kv_producer", "kv_consumer":
        own = shared | pair.variables | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        own["DAMAGED_TOKENS"] = str(DAMAGED_TOKENS)
        own["PYTHONPATH"] += f":{os.environ.get('PYTHONPATH', '')}".rstrip(":")
        servers.append(
            vllm(model, logs / role, flags, pair.connector | {"kv_role": role}, base, **own)
        )
    with running(*servers), running(router(servers[:1], servers[1:], logs / "router")) as fronts:
        yield [*servers, *fronts]


def deviation(front: Server, single: Server, tokens: int) -> float:
    """How far apart the two put the likeliest next tokens, in mean nats."""
    ids, likeliest = prompt(tokens, next(SEEDS)), []
    for server in front, single:
        # With the salt, it computes the whole prompt again.
        answer = server.complete(ids, max_tokens=1, logprobs=20, cache_salt=secrets.token_hex())
        likeliest.append(answer["choices"][0]["logprobs"]["top_logprobs"][0])
    got, wanted = likeliest
    return statistics.fmean(abs(got.get(it, min(got.values())) - wanted[it]) for it in wanted)


def time_request(server: Server, prefill: Server, tokens: int) -> tuple[float, float]:
    ids, busy = prompt(tokens, next(SEEDS)), "request_prefill_time_seconds_sum"
    before, started = prefill.metric(busy), time.perf_counter()
    server.complete(ids, max_tokens=1, logprobs=None)
    return time.perf_counter() - started, prefill.metric(busy) - before


def measure(
    pair: Pair, servers: list[Server], device: str, token_bytes: int, until: float, samples: Samples
) -> None:
    """Takes rounds of every cell while another fits in the time, so that drift affects all alike."""
    prefill, decode, front = servers
    for count in range(1, MOST_SAMPLES[device] + 1):
        began = time.monotonic()
        for link, tokens in itertools.product(pair.links, SIZES[device]):
            limit_link(0)
            alone = time_request(prefill, prefill, tokens)
            limit_link(tokens * token_bytes / (8 * alone[0]) if link == TOO_SLOW else RATES[link])
            loaded = decode.prompt_tokens("external_kv_transfer")
            routed = time_request(front, prefill, tokens)
            if decode.prompt_tokens("external_kv_transfer") - loaded < tokens - 1:
                raise SystemExit(f"error: with {pair.name}, decode computed the prompt itself")
            samples[link, tokens, pair.name].append(Sample(*alone, *routed))
        if count >= LEAST_SAMPLES and 2 * time.monotonic() - began > until:
            break
    limit_link(0)


def report(samples: Samples, token_bytes: int) -> bool:
    def first_token(cell: list[Sample]) -> float:
        return statistics.median(it.routed for it in cell)

    print(
        "\n| Link | Tokens | Connector | Requests | Prefill alone, ms | First token, ms (least to most) | Over prefill alone | Prefill slows by | Missed |"
    )
    print("|---" * 9 + "|")
    met, links = True, [*RATES, TOO_SLOW]
    for link, tokens, name in sorted(samples, key=lambda it: (links.index(it[0]), it[1])):
        if len(cell := samples[link, tokens, name]) < LEAST_SAMPLES:
            continue
        alone, routed = statistics.median(it.alone for it in cell), first_token(cell)
        slower = statistics.median(it.prefill_routed / it.prefill_alone for it in cell) - 1
        is_judged = name.startswith("kvferry") and tokens >= JUDGED_FROM_TOKENS
        keeps_up = not RATES.get(link) or tokens * token_bytes / RATES[link] <= alone
        peer = samples.get((link, tokens, "NixlConnector"))
        misses = {
            f"{FIRST_TOKEN_TARGET}x": is_judged
            and keeps_up
            and routed > FIRST_TOKEN_TARGET * alone,
            f"{SLOWDOWN_TARGET:.0%}": is_judged and slower >= SLOWDOWN_TARGET,
            "NixlConnector's time": peer and routed > first_token(peer),
        }
        met &= not any(misses.values())
        least, most = (1e3 * end(it.routed for it in cell) for end in (min, max))
        times = f"{1e3 * alone:.0f} | {1e3 * routed:.0f} ({least:.0f} to {most:.0f})"
        missed = ", ".join(target for target, is_missed in misses.items() if is_missed)
        print(
            f"| {link} | {tokens:,} | {name} | {len(cell)} | {times} | {routed / alone:.2f} | {slower:.1%} | {missed} |"
        )
    return met


def run(args: argparse.Namespace, scratch: Path, token_bytes: int, samples: Samples) -> None:
    end, pairs, tolerance = (
        time.monotonic() + signal.getitimer(signal.ITIMER_REAL)[0],
        pairs_for(args),
        0.0,
    )
    for done, pair in enumerate(pairs):
        until = time.monotonic() + (end - time.monotonic()) / (len(pairs) - done)
        with serving(pair, args.model, args.device, scratch) as servers:
            prefill, _, front = servers
            # The first answer also makes the router ask both servers at once.
            intact = max(
                deviation(front, prefill, tokens)
                for tokens in (100, 333, SIZES[args.device][1] + 1)
            )
            if not done:
                damaged = min(deviation(front, prefill, DAMAGED_TOKENS) for _ in range(3))
                print(
                    f"With a quarter of the cache wiped, answers are off by at least {damaged:.3f} nats."
                )
                tolerance = damaged / 3
            print(
                f"With {pair.name} ({pair.links[0]}) they are off by at most {intact:.3f}.",
                flush=True,
            )
            if pair.is_exact and not intact < tolerance:
                raise SystemExit("error: that is not clearly less than with a damaged cache")
            time_request(front, prefill, SIZES[args.device][-1])
            measure(pair, servers, args.device, token_bytes, until - 10, samples)


class OutOfTime(SystemExit):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--device",
        choices=SIZES,
        default="cuda",
        help="cpu checks this script on a tiny model, and judges no speed",
    )
    parser.add_argument("--model", type=Path, help="a Llama's folder, in place of seeded weights")
    parser.add_argument("--codec", help="compare this codec with raw, and leave NIXL out")
    parser.add_argument("--codebook", type=Path, help="for --codec calibrated")
    parser.add_argument("--tcp-only", action="store_true", help="leave out the pairs on one host")
    parser.add_argument("--seconds", type=int, default=480, help="when to stop and report")
    args = parser.parse_args()
    if not os.environ.get("KVFERRY_BENCHMARK_IS_ISOLATED"):
        command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"KVFERRY_BENCHMARK_IS_ISOLATED": "1"})
    own_network()

    def stop(*_: object) -> None:
        raise OutOfTime("error: the time ran out; raise --seconds or add --tcp-only")

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(args.seconds)
    samples = Samples(list)
    with tempfile.TemporaryDirectory() as scratch:
        if not args.model:
            args.model = Path(scratch, "model")
            # In a process of its own, which takes its memory on the GPU with it.
            writer = Path(__file__).with_name("seeded.py")
            subprocess.run([sys.executable, writer, args.model, args.device], check=True)
        config = json.loads((args.model / "config.json").read_text())
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head
        try:
            run(args, Path(scratch), token_bytes, samples)
        except OutOfTime:
            report(samples, token_bytes)
            raise
        signal.alarm(0)
    return int(not report(samples, token_bytes) and args.device == "cuda")


if __name__ == "__main__":
    sys.exit(main())
