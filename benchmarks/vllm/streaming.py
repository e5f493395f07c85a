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
)

# On the slowest link a transfer outlasts the default lease.
PATIENT_NIXL: Json = NIXL | {"kv_connector_extra_config": {"kv_lease_duration": 300}}
CONNECTORS: dict[str, Json] = {
    "kvferry": {"kv_connector_extra_config": {"stream": True, "same_host": False}},
    "NixlConnector": PATIENT_NIXL,
    "NixlPushConnector": PATIENT_NIXL | {"kv_connector": "NixlPushConnector"},
}
SIZES = 2048, 512
# The time that a prompt's cache needs on the link, over prefill's time.
LINKS = 0.25, 1, 4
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
        for link in [*LINKS * repeat, *[1] * (pairs[tokens] - repeat)]:
            limit_link(tokens * token_bytes / (link * alone_s[tokens]))
            if link == 1:
                sample("alone", prefill, tokens, link)
            sample("routed", front, tokens, link)
    tokens = SIZES[-1]
    limit_link(tokens * token_bytes / alone_s[tokens])
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for _ in range(repeat):
            together = threads.map(first_token_s, [front] * AT_ONCE, [tokens] * AT_ONCE)
            samples["at once", tokens, 1] += together
    if decode.prompt_tokens("local_compute") > 0.01 * decode.prompt_tokens("external_kv_transfer"):
        raise SystemExit("error: decode computed prompts itself, so this timed no transfer")
    return samples


def report(results: dict[str, Samples]) -> bool:
    def median(name: str, what: str, tokens: int, link: float = 1) -> float:
        return statistics.median(results[name][what, tokens, link])

    links = " | ".join(f"Link of {link}x" for link in LINKS)
    print("The first token over kvferry's prefill alone, and in brackets over the connector's own.")
    print(f"\n| Tokens | Connector | Prefill alone, s | {links} | Prefill slows by |")
    print("|---" * (4 + len(LINKS)) + "|")
    met = True
    for tokens, name in itertools.product(SIZES, results):
        base, own = median("kvferry", "alone", tokens), median(name, "alone", tokens)
        routed = [median(name, "routed", tokens, link) for link in LINKS]
        ratios = " | ".join(f"{it / base:.2f} ({it / own:.2f})" for it in routed)
        busy = (results[name][f"prefill {it}", tokens, 1] for it in ("routed", "alone"))
        slower = statistics.median(a / b for a, b in zip(*busy, strict=True)) - 1
        print(f"| {tokens:,} | {name} | {own:.2f} | {ratios} | {slower:.1%} |")
        if name == "kvferry":
            met &= routed[LINKS.index(1)] <= FIRST_TOKEN_TARGET * base and slower < SLOWDOWN_TARGET
    print(
        f"\n| {AT_ONCE} requests of {SIZES[-1]} tokens at once | p50, s | p99, s |\n|---|---|---|"
    )
    for name, samples in results.items():
        cuts = statistics.quantiles(samples["at once", SIZES[-1], 1], n=100, method="inclusive")
        print(f"| {name} | {cuts[49]:.2f} | {cuts[98]:.2f} |")
    targets = f"{FIRST_TOKEN_TARGET}x on the link of 1x, and under {SLOWDOWN_TARGET:.0%} slower"
    print(f"\nThe targets are {targets}: {'met' if met else '**missed**'}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--ours-only", action="store_true", help="leave out NIXL's connectors")
    args = parser.parse_args()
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
            results[name] = measure((prefill, decode, front), alone_s, token_bytes, args.repeat)
        print(name, dict(results[name]), file=sys.stderr)
    return int(not report(results))


if __name__ == "__main__":
    sys.exit(main())
