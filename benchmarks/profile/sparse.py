"""Times a study of five policies at four shares beside a profile, and beside transformers.

Prints Markdown; exits 1 if a target is missed. See docs/benchmarks.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
STUDY = ["--policy", "top-k,top-pages,quest,window,random", "--keep", "0.02,0.05,0.1,0.25"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", required=True)
    parser.add_argument("--ctx", default="8128", help="with the 64 forced tokens, 8,192")
    parser.add_argument("--kvferry", default=HERE.parents[1] / "target/release/kvferry")
    args = parser.parse_args()
    inputs = ["--model", args.model, "--text", args.text, "--ctx", args.ctx]

    def ours(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [args.kvferry, *flags, *inputs, "--out", f"{folder}/out.json"]
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

    print("| Run | Precision | Seconds | Profiles | Target |\n|---|---|---|---|---|")
    missed = False
    for precision in ("auto", "f32"):
        profile = ours("profile", "--precision", precision)
        print(f"| `profile` | {precision} | {profile:.1f} | 1 | |")
        for flags, target in (["--no-codes"], 2), ([], 4):
            seconds = ours("sparse", "--precision", precision, *STUDY, *flags)
            name, ratio = " ".join(["sparse", *flags]), seconds / profile
            print(
                f"| `{name}` | {precision} | {seconds:.1f} | {ratio:.2f} | {target} |", flush=True
            )
            missed |= ratio > target
    peer = [sys.executable, HERE / "transformers_sparse.py", *inputs, *STUDY]
    seconds = json.loads(subprocess.check_output(peer))["elapsed_s"]
    print(f"| transformers, no codes | f32 | {seconds:.1f} | {seconds / profile:.2f} | |")
    sys.exit(missed)


if __name__ == "__main__":
    main()
