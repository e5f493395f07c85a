"""Times each turn's first token through vllm-router, with two prefill servers and one decode server.

    $(.ci/vllm-env)/bin/python benchmarks/vllm/conversations.py

It needs the model that `connectors.py` has fetched. `--between-tokens` times instead what a prompt
that decode computes costs its other requests. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pairs import (
    NIXL,
    SETTINGS,
    Json,
    Server,
    free_port,
    model_folder,
    prompt,
    router,
    running,
    spread,
    vllm,
)

FIRST, ANSWER, NEW_PARTS = 200, 128, (20, 200, 20, 200)
CONNECTORS: dict[str, Json] = {
    "kvferry": {"kv_connector_extra_config": {"stream": True}},
    # Servers that do not settle turns: each prompt is prefill's, and decode pulls what it lacks.
    "kvferry without `stream`": {},
    "NixlConnector": NIXL,
}
SINGLE = "A single server"
SINGLE_TARGET, OTHERS_TARGET = 1.15, 0.5
SEEDS = itertools.count()


def token_times(server: Server, tokens: list[int], new: int) -> Iterator[tuple[float, list[int]]]:
    """For each piece of a streamed answer: the seconds since the request, and its tokens."""
    body = {"model": "m", "prompt": tokens, "max_tokens": new, "temperature": 0, "stream": True}
    content = json.dumps(body | {"ignore_eos": True, "return_token_ids": True}).encode()
    asked = urllib.request.Request(
        f"{server.url}/v1/completions", content, {"Content-Type": "application/json"}
    )
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked) as answer:
        for line in answer:
            if line.startswith(b"data: {"):
                yield time.perf_counter() - started, json.loads(line[6:])["choices"][0]["token_ids"]


def converse(front: Server, servers: list[Server]) -> list[tuple[int, float, float]]:
    """For each turn: its new tokens, its first token's time, and the prompt tokens computed."""

    def computed() -> float:
        return sum(it.prompt_tokens("local_compute") for it in servers)

    history: list[int] = []
    turns = []
    for new in FIRST, *NEW_PARTS:
        history += prompt(new, next(SEEDS))
        before, pieces = computed(), [*token_times(front, history, ANSWER)]
        history += [token for _, tokens in pieces for token in tokens]
        turns.append((new, pieces[0][0], computed() - before))
    return turns[1:]


def start(logs: str, name: str, connector: Json | None) -> Any:
    own = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} | SETTINGS
    flags = "--dtype float32 --max-model-len 2100"
    return vllm(model_folder(download=False), Path(logs, name), flags, connector, **own)


def measure(name: str, conversations: int) -> dict[str, list[tuple[int, float, float]]]:
    """Beside kvferry's, conversations on its decode server alone take turns with them."""
    roles = "kv_producer", "kv_producer", "kv_consumer"
    results: dict[str, list[tuple[int, float, float]]] = {}
    with tempfile.TemporaryDirectory() as logs:
        started = (
            start(logs, str(at), CONNECTORS[name] | {"kv_role": it}) for at, it in enumerate(roles)
        )
        with (
            running(*started) as servers,
            running(router(servers[:2], servers[2:], Path(logs, "router"))) as (front,),
        ):
            for _ in range(4):
                front.complete(prompt(100, next(SEEDS)), max_tokens=2)
            for _ in range(conversations):
                results.setdefault(name, []).extend(converse(front, [*servers]))
                if name == "kvferry":
                    results.setdefault(SINGLE, []).extend(converse(servers[2], [servers[2]]))
    print(results, file=sys.stderr, flush=True)
    return results


def report(results: dict[str, list[tuple[int, float, float]]]) -> bool:
    print("From the second turn on: medians, with the least and the most.\n")
    print(f"| New tokens | Measure | {' | '.join(results)} |\n{'|---' * (2 + len(results))}|")
    met = True
    for size in sorted(set(NEW_PARTS)):
        times = {name: [it[1] for it in turns if it[0] == size] for name, turns in results.items()}
        tokens = (
            statistics.median(it[2] for it in turns if it[0] == size) for turns in results.values()
        )
        print(f"| {size} | First token, s | {' | '.join(map(spread, times.values()))} |")
        print(f"| {size} | Prompt tokens computed | {' | '.join(f'{it:.0f}' for it in tokens)} |")
        medians = {name: statistics.median(it) for name, it in times.items()}
        ours, single = medians.pop("kvferry"), medians.pop(SINGLE)
        met &= ours <= SINGLE_TARGET * single and ours <= OTHERS_TARGET * min(medians.values())
    targets = f"{SINGLE_TARGET}x a single server's time, and {OTHERS_TARGET}x the others'"
    print(f"\nThe targets are {targets}: {'met' if met else '**missed**'}.")
    return met


def between_tokens() -> None:
    print(
        "| Tokens that decode computes | Longest pause of a running request, over its usual one |\n|---|---|"
    )
    with tempfile.TemporaryDirectory() as logs, running(start(logs, "single", None)) as (server,):

        def pause_with(tokens: int) -> float:
            times = []
            with ThreadPoolExecutor() as threads:
                for at, (seconds, _) in enumerate(token_times(server, prompt(32, 0), 20)):
                    times.append(seconds)
                    if at == 8:
                        threads.submit(server.complete, prompt(tokens, next(SEEDS)), max_tokens=1)
            pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
            return max(pauses) / statistics.median(pauses)

        for tokens in 1, 16, 32, 64, 128, 256:
            print(f"| {tokens} | {spread([pause_with(tokens) for _ in range(5)])} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conversations", type=int, default=3)
    parser.add_argument("--between-tokens", action="store_true")
    args = parser.parse_args()
    if args.between_tokens:
        between_tokens()
        return 0
    results = {
        at: it for name in CONNECTORS for at, it in measure(name, args.conversations).items()
    }
    return int(not report(results))


if __name__ == "__main__":
    sys.exit(main())
