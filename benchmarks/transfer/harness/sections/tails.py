"""The slow cases: after idling, at 12 GiB, and beside a large transfer."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from .. import kvferry, rivals
from ..report import Targets, print_table
from ..workload import PAGE_TOKENS, TOKEN_BYTES, Plan

TRANSPORTS = {"TCP": kvferry.TCP, "Shared memory": kvferry.SHARED}
LARGEST_TOKENS = 131_072
IDLE_S = 60
# Idling runs start this far apart, so that none sets up or leaves during another's request.
STAGGER_S = 6


def idle(plan: Plan, targets: Targets) -> None:
    """a request after a minute's idling, and the CPU used meanwhile"""
    small = Plan([PAGE_TOKENS], plan.repeat, []).requests()
    usual = {
        name: kvferry.bench("contiguous", small, *flags).median(PAGE_TOKENS)
        for name, flags in TRANSPORTS.items()
    }
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        runs = {}
        for name, flags in TRANSPORTS.items():
            two_requests = ("--tokens", PAGE_TOKENS, "--repeat", 2, "--gap", IDLE_S)
            runs[name] = stack.enter_context(kvferry.started(*flags, *two_requests))
            time.sleep(STAGGER_S)
        bare = threads.submit(
            rivals.bare, "vmsplice", "contiguous", small[:1], "-g", IDLE_S * 10**6
        )
        time.sleep(STAGGER_S)
        before = {name: run.cpu_seconds() for name, run in runs.items()}
        time.sleep(IDLE_S / 2)
        for name, run in runs.items():
            share = (run.cpu_seconds() - before[name]) / (IDLE_S / 2)
            targets.at_most(f"{name}, CPU of both idle processes", 100 * share, 0.1, "%")
        woken = {name: run.result().seconds[1] for name, run in runs.items()}
    for name, seconds in woken.items():
        targets.as_quick_as(f"{name}, 16 tokens after {IDLE_S} s idle", seconds, usual[name])
    woken["Bare socket"] = bare.result().seconds[0]
    rows = [[name, f"{seconds * 1e3:.3f} ms"] for name, seconds in woken.items()]
    print_table(f"After {IDLE_S} s idle", ["", "16 tokens"], rows)


def sweep(plan: Plan, targets: Targets) -> None:
    """the default sweep up to 12 GiB: its spread, and memory beyond the pools"""
    for name, flags in TRANSPORTS.items():
        sizes = ",".join(map(str, [PAGE_TOKENS, *(LARGEST_TOKENS >> n for n in range(8, -1, -1))]))
        with kvferry.started(
            *flags, "--layout", "fragmented", "--tokens", sizes, "--repeat", plan.repeat
        ) as run:
            peak_mib = 0.0
            while run.process.poll() is None:
                peak_mib = max(peak_mib, run.private_mib())
                time.sleep(0.25)
            result = run.result()
        rows = []
        for size in dict.fromkeys(result.tokens):
            seconds = result.of(size)
            speed = size * TOKEN_BYTES / statistics.median(seconds) / 1e9
            extremes = [f"{pick(seconds) * 1e3:.2f}" for pick in (min, max)]
            rows.append([f"{size:,}", f"{speed:.2f}", *extremes])
        header = ["Tokens", "Median, GB/s", "Fastest, ms", "Slowest, ms"]
        print_table(f"{name}, the whole sweep, fragmented", header, rows)
        print(*result.notes, end="\n\n")

        largest = result.of(LARGEST_TOKENS)
        spread = max(largest) / min(largest)
        targets.at_most(f"{name}, slowest over fastest at 12 GiB", spread, 1.3, "x")
        private_pools = ["receiver"] if flags == kvferry.SHARED else ["receiver", "sender"]
        beyond = peak_mib - sum(map(result.pool_mib, private_pools))
        targets.at_most(f"{name}, both processes' memory beyond the pools", beyond, 64, " MiB")


def beside(plan: Plan, targets: Targets) -> None:
    """16-token requests during a 12 GiB transfer"""
    for name, flags in TRANSPORTS.items():
        load = ("--beside", LARGEST_TOKENS, "--gap", 0.002)
        seconds = kvferry.bench("fragmented", 500 * [PAGE_TOKENS], *flags, *load).seconds
        percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
        what = f"{name}, 16 tokens during 12 GiB"
        targets.at_most(f"{what}, median", percentiles[49] * 1e3, 2, " ms")
        targets.at_most(f"{what}, 99th percentile", percentiles[98] * 1e3, 10, " ms")
