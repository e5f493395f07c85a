"""kvferry's UCX transport beside NIXL, which is built on UCX too."""

import functools
from collections.abc import Callable

from .. import kvferry, rivals
from ..report import Targets, print_speeds
from ..workload import PAGE_TOKENS, Plan
from .speed import Contender

LANES: dict[str, tuple[Callable[[str], dict[str, str]], Contender]] = {
    "TCP": (rivals.ucx_tcp_settings, functools.partial(rivals.nixl_tcp, "read")),
    "shared-memory": (rivals.ucx_shared_memory_settings, rivals.nixl_shared_memory),
}


def ucx(plan: Plan, targets: Targets) -> None:
    """UCX against NIXL, both reading, on the lanes and settings that suit NIXL best"""
    for lanes, (settings, nixl) in LANES.items():
        for layout in plan.layouts:
            flags = ("--transport", "ucx")
            ours = kvferry.bench(layout, plan.requests(), *flags, settings=settings(layout))
            theirs = nixl(layout, plan.requests())
            title = f"UCX's {lanes} lanes, {layout}"
            print_speeds(title, plan.tokens, {"kvferry": ours, "NIXL": theirs})
            for size in plan.tokens:
                ratio = theirs.median(size) / ours.median(size)
                if size > PAGE_TOKENS or layout == "fragmented":
                    goal = 2 if size == PAGE_TOKENS else 1
                    targets.at_least(f"{title}, over NIXL, {size:,} tokens", ratio, goal, "x")
