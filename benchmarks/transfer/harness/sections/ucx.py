"""kvferry's UCX transport beside NIXL, which is built on UCX too."""

import functools
from collections.abc import Callable

from .. import kvferry, rivals
from ..race import Contender, race
from ..report import Targets
from ..workload import PAGE_TOKENS, Plan

LANES: dict[str, tuple[Callable[[str], dict[str, str]], Contender]] = {
    "TCP": (lambda _: {"UCX_TLS": "tcp"}, functools.partial(rivals.nixl_tcp, "read")),
    "shared-memory": (rivals.ucx_shared_memory_settings, rivals.nixl_shared_memory),
}


def ucx(plan: Plan, targets: Targets) -> None:
    """UCX against NIXL, both reading, on the lanes that suit NIXL best"""
    for lanes, (settings, nixl) in LANES.items():
        for layout in plan.layouts:
            title, own = f"UCX's {lanes} lanes", functools.partial(_kvferry, settings(layout))
            ours, theirs = race(title, plan, layout, own, {"NIXL": nixl})
            for size in plan.tokens:
                ratio = theirs["NIXL"].median(size) / ours.median(size)
                if size > PAGE_TOKENS or layout == "fragmented":
                    goal = 2 if size == PAGE_TOKENS and lanes == "TCP" else 1
                    targets.at_least(
                        f"{title}, over NIXL, {layout}, {size:,} tokens", ratio, goal, "x"
                    )


def _kvferry(settings: dict[str, str], layout: str, requests: list[int]) -> kvferry.Result:
    return kvferry.bench(layout, requests, "--transport", "ucx", settings=settings)
