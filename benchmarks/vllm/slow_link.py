"""Times the first token through vllm-router on a link that is far too slow, with several codecs.

    unshare -rn $(.ci/vllm-env)/bin/python benchmarks/vllm/slow_link.py CODEBOOK TEXT

The codebook is for SmolLM2-135M-Instruct, and the text is one that it was not fitted to. See
`streaming.py` for the network namespace. Prints Markdown, and exits 1 if the target is missed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pairs import Json, Server, limit_link, model_folder, own_network, pair, router, running, spread
from transformers import AutoTokenizer

TOKENS, TOKEN_BYTES = 2048, 23040
# The time that the bf16 cache needs on the link, over prefill's time.
LINK = 8
TARGET = 1.3
# Under the other codecs the link sets the time, so a few requests show it.
REPEAT, OTHERS_REPEAT = 7, 3


def first_token_s(server: Server, prompts: Iterator[list[int]], tokens: int = TOKENS) -> float:
    ids, started = next(prompts)[:tokens], time.perf_counter()
    server.complete(ids, max_tokens=1, logprobs=None)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("codebook", type=Path)
    parser.add_argument("text", type=Path, help="of 70,000 tokens or more")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--codecs", nargs="*", default=["int4", "raw"], help="beside `calibrated`")
    args = parser.parse_args()
    own_network()
    model = model_folder(download=False)
    ids = AutoTokenizer.from_pretrained(model)(args.text.read_text(), verbose=False).input_ids
    prompts = (ids[at : at + TOKENS] for at in range(0, len(ids) - TOKENS, TOKENS))

    print("| Codec | Smaller than bf16 | Prefill alone, s | First token, s | Over prefill alone |")
    print("|---" * 5 + "|")
    ratios: dict[str, list[float]] = {}
    bytes_per_s = 0.0
    repeats = {"calibrated": REPEAT} | dict.fromkeys(args.codecs, OTHERS_REPEAT)
    for codec, repeat in repeats.items():
        settings: Json = {"stream": True, "same_host": False, "codec": codec, "timeout_s": 600}
        connector = {"kv_connector_extra_config": settings | {"codebook": str(args.codebook)}}
        limit_link(1e10)
        with (
            tempfile.TemporaryDirectory() as logs,
            pair(model, Path(logs), args.dtype, connector, "") as (prefill, decode),
            running(router([prefill], [decode], Path(logs, "router"))) as (front,),
        ):
            for _ in range(2):
                first_token_s(front, prompts, 512)
            if not bytes_per_s:
                alone_s = statistics.median(first_token_s(prefill, prompts) for _ in range(3))
                bytes_per_s = TOKENS * TOKEN_BYTES / (LINK * alone_s)
            limit_link(bytes_per_s)
            counters = [f"kvferry_{name}_total" for name in ("bytes", "wire_bytes")]
            before = list(map(decode.metric, counters))
            servers = itertools.islice(itertools.cycle([prefill, front]), 2 * repeat)
            times = [first_token_s(server, prompts) for server in servers]
            held, sent = (decode.metric(it) - old for it, old in zip(counters, before, strict=True))
            held /= 2 if args.dtype == "float32" else 1
            if held < 0.99 * repeat * TOKENS * TOKEN_BYTES:
                raise SystemExit("error: decode computed prompts itself, so this timed no transfer")
        alone, routed = times[::2], times[1::2]
        ratios[codec] = [a / b for a, b in zip(routed, alone, strict=True)]
        cells = f"{held / sent:.1f}x | {' | '.join(map(spread, (alone, routed, ratios[codec])))}"
        print(f"| `{codec}` | {cells} |", flush=True)
    met = statistics.median(ratios["calibrated"]) <= TARGET
    print(f"\nThe link has {8e-6 * bytes_per_s:.1f} Mbit/s.", end=" ")
    print(f"The target is {TARGET}x for `calibrated`: {'met' if met else '**missed**'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
