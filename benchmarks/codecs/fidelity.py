"""Runs `kvferry handoff` with each codec on several texts, and prints Markdown.

The guided codec's profile is taken from a text of its own, which is not among those.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CODECS = ("lossless", "fp8", "int8", "int4", "guided")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--profile-text", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ctx", default="2048")
    parser.add_argument("--kvferry", default="target/release/kvferry")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        profile, out = Path(folder, "profile.json"), Path(folder, "handoff.json")

        def run(job: str, *flags: str | Path) -> None:
            common = [args.kvferry, job, "--model", args.model, "--ctx", args.ctx]
            subprocess.run([*common, *flags], check=True, stdout=sys.stderr)

        run("profile", "--text", args.profile_text, "--out", profile)
        kls = " | ".join(f"KL, {text.stem}" for text in args.texts)
        print(f"| Codec | Smaller | {kls} | Top-1 | Codes found (raw) | Hidden |")
        print("|---" * (5 + len(args.texts)) + "|")
        for codec in CODECS:
            results, guide = [], ["--profile", str(profile)] if codec == "guided" else []
            for text in args.texts:
                run("handoff", "--text", text, "--codec", codec, *guide, "--out", out)
                results.append(json.loads(out.read_text()))
            found = [sum(it["retrieval"][key] for it in results) for key in ("found", "found_raw")]
            cells = [
                codec,
                f"{statistics.mean(it['raw_bytes'] / it['bytes'] for it in results):.2f}x",
                *(f"{it['mean_kl']:.2g}" for it in results),
                f"{statistics.mean(it['top1_agreement'] for it in results):.1%}",
                f"{found[0]} ({found[1]})",
                f"{statistics.median(it['hidden_share'] for it in results):.0%}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
