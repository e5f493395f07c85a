"""Measures kvferry, its peers and the machine's limits, and prints Markdown tables."""

import argparse
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

from .processes import ContenderFailed, output_of
from .report import Targets
from .sections.codecs import codecs
from .sections.congestion import bbr
from .sections.costs import costs
from .sections.load import fan_in, planned, replayed
from .sections.network import links, scaling
from .sections.speed import private, shm, sockets, tcp
from .sections.tails import beside, idle, sweep
from .sections.ucx import ucx
from .workload import LAYOUTS, PAGE_TOKENS, POOL_PAGES, Plan

SECTIONS = {
    section.__name__: section
    for section in (
        tcp,
        sockets,
        shm,
        private,
        ucx,
        bbr,
        costs,
        codecs,
        links,
        scaling,
        idle,
        beside,
        sweep,
        fan_in,
        planned,
        replayed,
    )
}
# Larger requests would meet their own pages again in the rivals' pools.
MOST_TOKENS = POOL_PAGES * PAGE_TOKENS // 2


def read_arguments() -> tuple[list[str], Plan]:
    listing = [f"  {name:8} {section.__doc__}" for name, section in SECTIONS.items()]
    parser = argparse.ArgumentParser(
        prog="benchmarks/transfer/run",
        description=__doc__,
        epilog="\n".join(["sections:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default all")
    parser.add_argument("--tokens", default="16,512,8192", help="by default %(default)s")
    parser.add_argument("--layout", choices=LAYOUTS, help="by default both")
    parser.add_argument("--repeat", type=int, default=5, help="requests that count, for each size")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender in a race")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    allowed = map(str, range(PAGE_TOKENS, MOST_TOKENS + 1, PAGE_TOKENS))
    if not set(given.tokens.split(",")) <= set(allowed):
        parser.error(f"--tokens takes multiples of {PAGE_TOKENS} up to {MOST_TOKENS}")
    if given.repeat < 2 or given.rounds < 1:
        parser.error("--repeat must be at least 2, and --rounds at least 1")
    tokens = list(dict.fromkeys(map(int, given.tokens.split(","))))
    layouts = [given.layout] if given.layout else LAYOUTS
    return given.sections or list(SECTIONS), Plan(tokens, given.repeat, layouts, given.rounds)


def prepare_namespace() -> None:
    """Brings up loopback, with Reno for everyone: pacing only slows a link that has no queue."""
    if "UP" in output_of(["ip", "-brief", "link", "show", "lo"]):
        sys.exit("error: start the benchmark with benchmarks/transfer/run, which isolates it")
    output_of(["ip", "link", "set", "lo", "up"])
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = models[0] if models else platform.machine()
    return f"{len(os.sched_getaffinity(0))} CPUs of {cpu}, Linux {platform.release()}"


def main() -> int:
    sections, plan = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are ended too
    prepare_namespace()
    print(f"{describe_machine()}. Medians of {plan.repeat} requests after the first.")
    print(
        f"In a race each contender keeps its best of {plan.rounds} rounds. Its worst is in brackets.\n"
    )
    targets, failed = Targets(), []
    for name in sections:
        started = time.monotonic()
        try:
            SECTIONS[name](plan, targets)
        except ContenderFailed as failure:
            print(f"error: {failure}", file=sys.stderr)
            failed.append(name)
        print(f"[{name}: {time.monotonic() - started:.0f} s]", file=sys.stderr)
    targets.print()
    if failed:
        print(f"Not measured, because a contender failed: {', '.join(failed)}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
