"""Times the first token through vllm-router, with kvferry's streaming and both NIXL connectors.

    unshare -rn $(.ci/vllm-env)/bin/python benchmarks/vllm/streaming.py

It slows the loopback device, so it needs a network namespace of its own, and the model that
`connectors.py` has fetched. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pairs import (
    NIXL,
    Json,
    Server,
    limit_link,
    model_folder,
    own_network,
    pair,
    prompt,
    router,
    running,
    spread,
)

# On the slowest link a transfer outlasts the default lease.
PATIENT_NIXL: Json = NIXL | {"kv_connector_extra_config": {"kv_lease_duration": 300}}
CONNECTORS: dict[str, Json] = {
    "kvferry": {"kv_connector_extra_config": {"stream": True, "same_host": False}},
    "NixlConnector": PATIENT_NIXL,
    "NixlPushConnector": PATIENT_NIXL | {"kv_connector": "NixlPushConnector"},
}
SIZES = 2048, 512
AT_ONCE = 8
# Single prefills differ by more than the slowdown that is looked for, so kvferry gets many pairs.
SLOWDOWN_PAIRS = {2048: 12, 512: 48}
FIRST_TOKEN_TARGET, SLOWDOWN_TARGET = 1.15, 0.03
SEEDS = itertools.count()

# Seconds, by what was timed, tokens and link.
Samples = defaultdict[tuple[str, int, float], list[float]]


def first_token_s(server: Server, tokens: int) -> float:
    fresh = prompt(tokens, next(SEEDS))
    started = time.perf_counter()
    server.complete(fresh, max_tokens=1, logprobs=None)
    return time.perf_counter() - started


def measure(
    servers: tuple[Server, Server, Server],
    alone_s: dict[int, float],
    token_bytes: int,
    links: list[float],
    repeat: int,
) -> Samples:
    """The first connector sets `alone_s`, so that all of them get the same links."""
    (prefill, decode, front), samples = servers, Samples(list)
    pairs = dict.fromkeys(SIZES, repeat) if alone_s else SLOWDOWN_PAIRS

    def sample(what: str, server: Server, tokens: int, link: float) -> None:
        before = prefill.metric("request_prefill_time_seconds_sum")
        samples[what, tokens, link].append(first_token_s(server, tokens))
        busy = prefill.metric("request_prefill_time_seconds_sum") - before
        samples[f"prefill {what}", tokens, link].append(busy)

    limit_link(1e10)
    for _ in range(3):
        first_token_s(front, SIZES[-1])
    for tokens in SIZES:
        if tokens not in alone_s:
            alone_s[tokens] = statistics.median(first_token_s(prefill, tokens) for _ in range(3))
        # The link with a target gets more samples.
        for link in [*links * repeat, *[1] * (pairs[tokens] - repeat)]:
            limit_link(tokens * token_bytes / (link * alone_s[tokens]))
            sample("alone", prefill, tokens, link)
            sample("routed", front, tokens, link)
    tokens = SIZES[-1]
    limit_link(tokens * token_bytes / alone_s[tokens])
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for _ in range(repeat):
            together = list(threads.map(first_token_s, [front] * AT_ONCE, [tokens] * AT_ONCE))
            samples["middle", tokens, 1].append(statistics.median(together))
            samples["last", tokens, 1].append(max(together))
    if decode.prompt_tokens("local_compute") > 0.01 * decode.prompt_tokens("external_kv_transfer"):
        raise SystemExit("error: decode computed prompts itself, so this timed no transfer")
    return samples


def report(results: dict[str, Samples], links: list[float]) -> bool:
    def ratios(samples: Samples, kind: str, tokens: int, link: float) -> list[float]:
        routed, alone = (samples[kind + it, tokens, link] for it in ("routed", "alone"))
        return [a / b for a, b in zip(routed, alone, strict=True)]

    def row(tokens: int, what: str, cells: Iterable[list[float]]) -> None:
        print(f"| {tokens:,} | {what} | {' | '.join(map(spread, cells))} |")

    print("Medians, with the least and the most.\n")
    print(f"| Tokens | Measure | {' | '.join(results)} |\n{'|---' * (2 + len(results))}|")
    met, everyone = True, results.values()
    for tokens in SIZES:
        row(tokens, "Prefill alone, s", (it["alone", tokens, 1] for it in everyone))
        for link in links:
            what = f"First token over that, on a link of {link:g}x"
            row(tokens, what, (ratios(it, "", tokens, link) for it in everyone))
        what = "Prefill's own time over that"
        row(tokens, what, (ratios(it, "prefill ", tokens, 1) for it in everyone))
        ours = results["kvferry"]
        met &= statistics.median(ratios(ours, "", tokens, 1)) <= FIRST_TOKEN_TARGET
        met &= statistics.median(ratios(ours, "prefill ", tokens, 1)) - 1 < SLOWDOWN_TARGET
    for which in "middle", "last":
        what = f"The {which} first token of {AT_ONCE} at once, s"
        row(SIZES[-1], what, (it[which, SIZES[-1], 1] for it in everyone))
    targets = f"{FIRST_TOKEN_TARGET}x on the link of 1x, and under {SLOWDOWN_TARGET:.0%} slower"
    print(f"\nThe targets are {targets}: {'met' if met else '**missed**'}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument(
        "--links",
        type=float,
        nargs="*",
        default=[0.25, 4],
        help="beside the link of 1x: the time that a cache needs on each, over prefill's time",
    )
    parser.add_argument("--ours-only", action="store_true", help="leave out NIXL's connectors")
    args = parser.parse_args()
    links = sorted({1, *args.links})
    own_network()
    model = model_folder(download=False)
    config = json.loads((model / "config.json").read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head
    token_bytes = values * (4 if args.dtype == "float32" else 2)

    results: dict[str, Samples] = {}
    alone_s: dict[int, float] = {}
    for name, connector in itertools.islice(CONNECTORS.items(), 1 if args.ours_only else None):
        with (
            tempfile.TemporaryDirectory() as logs,
            pair(model, Path(logs), args.dtype, connector, "tcp,self") as (prefill, decode),
            running(router([prefill], [decode], Path(logs, "router"))) as (front,),
        ):
            servers = prefill, decode, front
            results[name] = measure(servers, alone_s, token_bytes, links, args.repeat)
        print(name, dict(results[name]), file=sys.stderr)
    return int(not report(results, links))


if __name__ == "__main__":
    sys.exit(main())
