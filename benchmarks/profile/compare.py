"""Times `kvferry profile` beside the prefill of transformers and llama.cpp, and the CPU's peak.

Contenders take turns, and each keeps its best round. Prints Markdown; exits 1 if a target is
missed. See docs/benchmarks.md.
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import contenders
from contenders import Measurement, Workload

RELEASE = Path(__file__).resolve().parents[2] / "target" / "release"


@dataclass
class Contender:
    program: str
    precision: str
    variant: str
    run: Callable[[Workload], Measurement]
    rounds: list[Measurement] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.program} {self.precision} {self.variant}".strip()

    @property
    def seconds(self) -> float:
        return min(result.seconds for result in self.rounds)

    @property
    def resident_mib(self) -> float:
        return max(result.resident_mib for result in self.rounds)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-family model")
    add("--text", type=Path, required=True)
    add("--ctx", type=int, default=2048)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3)
    add("--also-isa", nargs="*", default=[], help="lesser instruction sets to time kvferry on")
    add("--reference", type=Path, help="profile to compare means with (default: the f32 run)")
    add("--llama-bench", type=Path, help="llama.cpp's llama-bench, built for this CPU")
    add("--llama-flash", nargs="+", choices=["on", "off"], default=["on", "off"])
    for dtype in ("f32", "bf16", "f16"):
        add(f"--gguf-{dtype}", type=Path, help=f"the model as GGUF in {dtype}")
    add("--kvferry", type=Path, default=RELEASE / "kvferry")
    add("--kernel-rates", type=Path, default=RELEASE / "examples" / "kernel_rates")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf_f32):
        parser.error("--llama-bench and --gguf-f32 go together")
    return args


def line_up(args: argparse.Namespace) -> list[Contender]:
    entries = []
    for dtype, precision in (("f32", "f32"), ("bf16", "auto")):
        for isa in ("", *args.also_isa):
            run = partial(contenders.kvferry, args.kvferry, precision, isa)
            entries.append(Contender("kvferry", precision, isa, run))
        entries.append(
            Contender("transformers", dtype, "sdpa", partial(contenders.transformers, dtype))
        )
    for dtype in ("f32", "bf16", "f16"):
        if args.llama_bench and (gguf := getattr(args, f"gguf_{dtype}")):
            for flash in args.llama_flash:
                run = partial(contenders.llama_cpp, args.llama_bench, gguf, flash)
                entries.append(Contender("llama.cpp", dtype, f"flash {flash}", run))
    return entries


def layer_gflop(work: Workload) -> tuple[float, int]:
    """The work of one layer's matrices and causal attention, and the number of layers."""
    # Imported only after the runs: a child's peak resident size starts from its parent's.
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(work.model)
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return 2 * work.ctx * (weights + queries * work.ctx) / 1e9, config.num_hidden_layers


def print_times(entries: list[Contender], work: Workload, peak: float) -> None:
    gflop, layers = layer_gflop(work)
    print("| Prefill | best, s | worst, s | share of f32 peak | peak resident, MiB |")
    print("|---|---|---|---|---|")
    for entry in entries:
        # A profile stops at the last layer's keys, so that layer earns kvferry no credit.
        share = gflop * (layers - (entry.program == "kvferry")) / entry.seconds / peak
        worst = max(result.seconds for result in entry.rounds)
        cells = f"{entry.seconds:.2f} | {worst:.2f} | {share:.0%} | {entry.resident_mib:,.0f}"
        print(f"| {entry.name} | {cells} |")


def check_targets(entries: list[Contender], reference: dict[str, float]) -> bool:
    peers = sorted((e for e in entries if e.program != "kvferry"), key=lambda e: e.seconds)
    wide = next(peer for peer in peers if peer.precision == "f32")
    narrow = next(peer for peer in peers if peer.precision != "f32")
    checks = []
    for ours in (entry for entry in entries if entry.program == "kvferry"):
        exact = ours.precision == "f32"
        speedups = [(wide, 1.3 if exact else 1.8)]
        # The 16-bit peers use instructions that a lesser instruction set denies kvferry.
        if not exact and not ours.variant:
            speedups.append((narrow, 1.3))
        for peer, least in speedups:
            ratio = peer.seconds / ours.seconds
            text = f"speed against {peer.name} | {ratio:.2f}x | at least {least}x"
            checks.append((ours, text, ratio >= least))
        twin = next(
            p for p in peers if p.program == "transformers" and (p.precision == "f32") == exact
        )
        share = ours.resident_mib / twin.resident_mib
        text = f"memory against {twin.name} | {share:.0%} | at most 50%"
        checks.append((ours, text, share <= 0.5))
        means = ours.rounds[0].means or {}
        error = max(abs(means[metric] / mean - 1) for metric, mean in reference.items())
        text = f"largest error of an `overall` mean | {error:.4%} | at most 1%"
        checks.append((ours, text, error <= 0.01))
    print("\n| Run | Measure | Result | Target | |\n|---|---|---|---|---|")
    for ours, text, met in checks:
        print(f"| {ours.name} | {text} | {'met' if met else 'MISSED'} |")
    return all(met for _, _, met in checks)


def main() -> int:
    args = parse_arguments()
    work = Workload(args.model, args.text, args.ctx, args.threads)
    entries = line_up(args)
    peaks = []
    for _ in range(args.rounds):
        for entry in entries:
            if entry.program == "kvferry":
                peaks.append(contenders.peak_gflops(args.kernel_rates, work.threads))
            entry.rounds.append(entry.run(work))
            print(f"{entry.name}: {entry.rounds[-1].seconds:.2f} s", file=sys.stderr)

    print(f"{work.model}, {work.ctx:,} tokens, {work.threads} threads, best of {args.rounds}.")
    print(f"f32 peak: {max(peaks):.0f} GFLOP/s (lowest reading {min(peaks):.0f}).")
    print("" if args.llama_bench else "llama.cpp was not run: give --llama-bench.\n")
    print_times(entries, work, max(peaks))
    own = entries[0].rounds[0].means or {}
    reference = contenders.overall_means(args.reference) if args.reference else own
    return 0 if check_targets(entries, reference) else 1


if __name__ == "__main__":
    sys.exit(main())
