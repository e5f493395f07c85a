"""Times kvferry's connector and NixlConnector inside real vLLM, one pair of servers at a time.

    $(.ci/vllm-env)/bin/python benchmarks/vllm/connectors.py

That environment needs kvferry installed. Prints Markdown, and exits 1 if the target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[2] / "python" / "tests" / "connector"))
from servers import Json, Process, free_port, running, vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = "--dtype float32 --max-model-len 2100"
NIXL = {"kv_connector": "NixlConnector", "kv_connector_module_path": None}
NIXL_SETTINGS = {
    "UCX_TLS": "tcp,sm,self",
    "UCX_NET_DEVICES": "lo",
    # Both let UCX use its quicker lanes.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_TCP_TX_SEG_SIZE": "64k",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


def start(model: str, log: Path, connector: Json) -> Process:
    if connector is not NIXL:
        return vllm(model, log, FLAGS, connector)
    return vllm(
        model, log, FLAGS, NIXL, **NIXL_SETTINGS, VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port())
    )


def sweep(model: str, connector: Json, sizes: str, repeat: int) -> list[Json]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running(*(start(model, folder / log, connector) for log in "pd")) as (prefill, decode):
            flags = (
                f"--prefill {prefill.url} --decode {decode.url} --tokens {sizes} --repeat {repeat}"
            )
            command = [
                sys.executable,
                "-m",
                "kvferry",
                "bench",
                *flags.split(),
                "--out",
                "out.json",
            ]
            subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
        rows: list[Json] = json.loads((folder / "out.json").read_text())["rows"]
        return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", default="16,512,2048")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    ours, theirs = (sweep(model, it, args.tokens, args.repeat) for it in ({}, NIXL))

    def median_ms(rows: list[Json], tokens: int, key: str) -> float:
        own = (float(row[key]) for row in rows if row["input_tokens_est"] == tokens)
        return 1e3 * statistics.median(own)

    print(f"Medians of {args.repeat}; kvferry's transport was {ours[0]['transport']}.\n")
    print("| Tokens | kvferry, ms | NixlConnector, ms | Share (target 50%) | First token, ms |")
    print("|---|---|---|---|---|")
    met = True
    for tokens in map(int, args.tokens.split(",")):
        own, other = (median_ms(rows, tokens, "rx_total_s") for rows in (ours, theirs))
        first = " and ".join(f"{median_ms(rows, tokens, 'ttft_s'):,.0f}" for rows in (ours, theirs))
        print(f"| {tokens:,} | {own:.1f} | {other:.1f} | {own / other:.0%} | {first} |")
        met &= own <= other / 2
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
