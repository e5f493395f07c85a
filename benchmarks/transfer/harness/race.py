"""Contenders take turns, since a shared machine's speed drifts from one second to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .kvferry import Result
from .report import print_speeds
from .workload import Plan, Times

Contender = Callable[[str, list[int]], Times]


def race(
    title: str,
    plan: Plan,
    layout: str,
    kvferry: Callable[[str, list[int]], Result],
    others: Mapping[str, Contender],
) -> tuple[Result, dict[str, Times]]:
    """Runs the rounds and prints a table. Every contender keeps its best round at each size."""
    ours: list[Result] = []
    theirs: dict[str, list[Times]] = {name: [] for name in others}
    for _ in range(plan.rounds):
        ours.append(kvferry(layout, plan.requests()))
        for name, contender in others.items():
            theirs[name].append(contender(layout, plan.requests()))
    overhead = _pick([run.overhead for run in ours], by=ours)
    best = replace(ours[0], seconds=_pick(ours, by=ours).seconds, overhead=overhead)
    rest = {name: _pick(rounds, by=rounds) for name, rounds in theirs.items()}
    print_speeds(f"{title}, {layout}", plan.tokens, {"kvferry": ours, **theirs})
    return best, rest


def _pick(rounds: Sequence[Times], by: Sequence[Times]) -> Times:
    tokens = rounds[0].tokens
    medians = {size: [run.median(size) for run in by] for size in set(tokens)}
    best = {size: rounds[own.index(min(own))] for size, own in medians.items()}
    return Times(tokens, [best[size].seconds[at] for at, size in enumerate(tokens)])
