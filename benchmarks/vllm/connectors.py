"""Times kvferry's connector and NixlConnector inside real vLLM, one pair of servers at a time.

    $(.ci/vllm-env)/bin/python benchmarks/vllm/connectors.py

That environment needs kvferry installed. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from pairs import Json, model_folder, pair, prompt, spread

# kvferry's settings, NIXL's lanes, and the target for 16 tokens. For more it is one half.
PATHS: dict[str, tuple[Json, str, float]] = {
    "TCP, as between hosts": ({"same_host": False}, "tcp,self", 0.5),
    "One host": ({}, "tcp,sm,self", 1),
}
# Requests that are not counted. NIXL's first several loads are three times slower than the rest.
WARM_UP = 10


def sweep(
    name: str, settings: Json, lanes: str, sizes: list[int], repeat: int
) -> list[list[list[float]]]:
    """For each size, the milliseconds of each load, and of its longest delay to a step."""
    connector: Json = {"kv_connector": name, "kv_connector_module_path": "timed"}
    connector["kv_connector_extra_config"] = settings
    with (
        tempfile.TemporaryDirectory() as logs,
        pair(model_folder(), Path(logs), "float32", connector, lanes) as (prefill, decode),
    ):
        for seed, size in enumerate(
            [*[16] * WARM_UP, *(it for it in sizes for _ in range(repeat))]
        ):
            tokens = prompt(size, seed)
            decode.complete(tokens, max_tokens=1, kv_transfer_params=prefill.offer(tokens))
        rows = list(map(json.loads, Path(logs, "loads").read_text().splitlines()[WARM_UP:]))
    by_size = (rows[at : at + repeat] for at in range(0, len(rows), repeat))
    return [[[1e3 * s for s in it] for it in zip(*own, strict=True)] for own in by_size]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", default="16,512")
    parser.add_argument("--repeat", type=int, default=15)
    args = parser.parse_args()
    sizes = list(map(int, args.tokens.split(",")))

    print("Medians, with the least and the most, in ms.\n")
    columns = "kvferry | NixlConnector | Step held: kvferry | NixlConnector | Share | Target"
    print(f"| Path | Tokens | {columns} |\n{'|---' * 8}|")
    met = True
    for path, (settings, lanes, small_target) in PATHS.items():
        ours = sweep("Kvferry", settings, lanes, sizes, args.repeat)
        theirs = sweep("Nixl", {}, lanes, sizes, args.repeat)
        for tokens, (load, held), (its_load, its_held) in zip(sizes, ours, theirs, strict=True):
            target = small_target if tokens <= 16 else 0.5
            samples = load, its_load, held, its_held
            own, other, own_held, other_held = map(statistics.median, samples)
            cells = " | ".join(map(spread, samples))
            print(f"| {path} | {tokens:,} | {cells} | {own / other:.0%} | {target:.0%} |")
            met &= own <= target * other and own_held <= other_held
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
