"""Times the first token through sglang-router, with kvferry and SGLang's Mooncake and NIXL back ends.

    unshare -rn $(.ci/sglang-env)/bin/python benchmarks/sglang/first_token.py [CODEBOOK TEXT]

It slows the loopback device, so it needs a network namespace of its own, and SmolLM2-135M-Instruct
in the hub's cache. With a codebook for that, and a text that it was not fitted to, it also times
`calibrated` on a link that is far too slow. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[2] / "python" / "tests"
sys.path[:0] = map(str, (Path(__file__).parents[1], TESTS, TESTS / "backend"))
from processes import Json, prompt, running
from sglang_servers import Server, router, sglang
from testbed import limit_link, model_folder, own_network, spread
from transformers import AutoTokenizer

CHUNK, AT_ONCE, TOKEN_BYTES = 256, 8, 46080
# Tokens, requests at once, and the time that their cache needs on the link over prefill's time.
ROWS = (CHUNK, 1, 1), (4 * CHUNK, 1, 1), (CHUNK, 1, 0), (4 * CHUNK, 1, 0), (CHUNK // 2, AT_ONCE, 1)
TARGET, SLOW_LINK, SLOW_LINK_TARGET = 1.15, 8, 1.3
NIXL = {
    "LOAD_NIXL_FIRST": "1",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "64k",
}
BACK_ENDS: dict[str, dict[str, str]] = {"kvferry": {}, "mooncake_tcp": {}, "nixl": NIXL}
SEEDS = itertools.count()


@contextlib.contextmanager
def serving(name: str, settings: Json, chunk: int = CHUNK) -> Iterator[tuple[Server, Server]]:
    """The prefill server and the router. On a CPU the peers need overlap scheduling off."""
    flags = f"--dtype float32 --disable-overlap-schedule --chunked-prefill-size {chunk}"
    settings = settings | {"same_host": False}
    limit_link(0)
    with tempfile.TemporaryDirectory() as logs:
        model, variables = model_folder(download=False), BACK_ENDS[name]
        pair = [
            sglang(model, Path(logs, role), role, flags, settings, name, None, **variables)
            for role in ("prefill", "decode")
        ]
        with running(*pair), running(router(pair[:1], pair[1:], Path(logs, "router"))) as (front,):
            for _ in range(2):
                first_token_s(front, prompt(CHUNK, next(SEEDS)))
            yield pair[0], front


def first_token_s(server: Server, tokens: Sequence[int]) -> float:
    started = time.perf_counter()
    server.generate(tokens, 1, return_logprob=False)
    return time.perf_counter() - started


def timed(prefill: Server, server: Server, prompts: list[list[int]]) -> tuple[float, float]:
    """Until the last of them has its first token, and how long prefill computed in that time."""

    def busy_s() -> float:
        time.sleep(0.1)  # The scheduler publishes it when it has become idle.
        return (
            float(json.loads(prefill.call("/v1/loads"))["loads"][0]["total_prefill_busy_us"]) / 1e6
        )

    before = busy_s()
    with ThreadPoolExecutor(len(prompts)) as threads:
        seconds = max(threads.map(first_token_s, [server] * len(prompts), prompts))
    return seconds, busy_s() - before


def compare(repeat: int) -> bool:
    """kvferry's first prefills set each row's link, and the other back ends get the same."""
    rates: dict[object, float] = {}
    ratios: dict[object, list[float]] = {}
    beyond: dict[object, list[float]] = {}
    for name in BACK_ENDS:
        with serving(name, {}) as (prefill, front):
            for row, _ in itertools.product(ROWS, range(repeat)):
                tokens, count, link = row
                own, routed = (
                    [prompt(tokens, next(SEEDS)) for _ in range(count)] for _ in range(2)
                )
                if link and row not in rates:
                    fresh = ([prompt(tokens, next(SEEDS)) for _ in range(count)] for _ in range(3))
                    alone = statistics.median(timed(prefill, prefill, it)[0] for it in fresh)
                    rates[row] = count * tokens * TOKEN_BYTES / (link * alone)
                limit_link(rates.get(row, 0))
                if link:
                    alone = timed(prefill, prefill, own)[0]
                    ratios.setdefault((row, name), []).append(
                        timed(prefill, front, routed)[0] / alone
                    )
                else:
                    seconds, busy = timed(prefill, front, routed)
                    beyond.setdefault((row, name), []).append(1000 * (seconds - busy))
        print(name, rates, ratios, beyond, file=sys.stderr, flush=True)
    print(f"Medians of {repeat}, with the least and the most.\n")
    print(f"| Requests | Link | Measure | {' | '.join(BACK_ENDS)} |\n{'|---' * 6}|")
    met = True
    for row in ROWS:
        tokens, count, link = row
        results = [(ratios if link else beyond)[row, name] for name in BACK_ENDS]
        speed = f"{8e-6 * rates[row]:.0f} Mbit/s" if link else "unlimited"
        measure = "over prefill alone" if link else "ms beyond its own prefill"
        cells = " | ".join(spread(it, 2 if link else 0) for it in results)
        print(f"| {count} of {tokens:,} tokens | {speed} | {measure} | {cells} |")
        ours, *others = map(statistics.median, results)
        met &= ours < min(others) and (not link or count > 1 or ours <= TARGET)
    print(f"\nThe targets are {TARGET}x, and first in every row: {'met' if met else '**missed**'}.")
    return met


def slow_link(codebook: Path, text: Path, chunk: int, repeat: int) -> bool:
    tokenizer, tokens = AutoTokenizer.from_pretrained(model_folder(download=False)), 4 * CHUNK
    ids = tokenizer(text.read_text(), verbose=False).input_ids
    prompts = (ids[at : at + tokens] for at in range(0, len(ids) - tokens, tokens))
    settings = {"codec": "calibrated", "codebook": str(codebook)}
    with serving("kvferry", settings, chunk) as (prefill, front):
        alone = statistics.median(first_token_s(prefill, next(prompts)) for _ in range(3))
        # Too slow even for a cache in bf16, which has half of this one's bytes.
        limit_link(rate := tokens * TOKEN_BYTES / 2 / (SLOW_LINK * alone))
        pairs = [
            [first_token_s(it, next(prompts)) for it in (front, prefill)] for _ in range(repeat)
        ]
    ratios = [routed / own for routed, own in pairs]
    met = statistics.median(ratios) <= SLOW_LINK_TARGET
    print(f"\n`calibrated` at {8e-6 * rate:.1f} Mbit/s, in chunks of {chunk:,} tokens:", end=" ")
    print(f"{spread(ratios)} times prefill alone.", end=" ")
    print(f"The target is {SLOW_LINK_TARGET}x: {'met' if met else '**missed**'}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("codebook", type=Path, nargs="?")
    parser.add_argument("text", type=Path, nargs="?", help="of 20,000 tokens or more")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--slow-link-only", action="store_true")
    args = parser.parse_args()
    if not args.text and (args.codebook or args.slow_link_only):
        parser.error("the slow link needs a codebook and a text")
    own_network()
    met = args.slow_link_only or compare(args.repeat)
    # The codec's block has 1,024 tokens, so in smaller chunks it waits for the last of them.
    for chunk in (CHUNK, 4 * CHUNK) if args.text else ():
        met &= slow_link(args.codebook, args.text, chunk, args.repeat)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
