"""Markdown tables of figures, and of targets met or missed."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from .workload import PAGE_TOKENS, Times


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints one table under a heading."""
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    print(f"### {title}", "", *lines, "", sep="\n", flush=True)


def spread(values: Sequence[float]) -> str:
    """The median, with the least and the most."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_speeds(
    title: str, sizes: Sequence[int], contenders: Mapping[str, Sequence[Times]]
) -> None:
    """Prints each contender's best median, and its worst if it has several rounds."""

    def cell(rounds: Sequence[Times], size: int) -> str:
        ranked = sorted(rounds, key=lambda times: times.median(size))
        if size == PAGE_TOKENS:
            figures = [f"{times.median(size) * 1e3:.3f} ms" for times in ranked]
        else:
            figures = [f"{times.speed(size):.2f} GB/s" for times in ranked]
        return figures[0] + (f" ({figures[-1]})" if len(rounds) > 1 else "")

    rows = [[name, *(cell(runs, size) for size in sizes)] for name, runs in contenders.items()]
    print_table(title, ["", *(f"{size:,} tokens" for size in sizes)], rows)


class Targets:
    """The verdicts of a run."""

    def __init__(self) -> None:
        self._rows: list[list[str]] = []

    def at_least(self, what: str, value: float, bound: float, unit: str) -> None:
        """Records a figure that must reach a bound."""
        self._add(what, value, f"≥ {bound:.4g}{unit}", unit, value >= bound)

    def at_most(self, what: str, value: float, bound: float, unit: str) -> None:
        """Records a figure that must stay within a bound."""
        self._add(what, value, f"≤ {bound:.4g}{unit}", unit, value <= bound)

    def as_quick_as(self, what: str, seconds: float, usual: float) -> None:
        """Records a request that may take 1.3 times the usual, or 0.5 ms more."""
        self.at_most(what, seconds * 1e3, max(1.3 * usual, usual + 0.0005) * 1e3, " ms")

    def _add(self, what: str, value: float, target: str, unit: str, met: bool) -> None:
        self._rows.append([what, f"{value:.4g}{unit}", target, "met" if met else "**missed**"])

    def print(self) -> None:
        """Prints the verdicts, if there are any."""
        if self._rows:
            met = sum(row[-1] == "met" for row in self._rows)
            title = f"Targets: {met} of {len(self._rows)} met"
            print_table(title, ["", "Measured", "Target", "Verdict"], self._rows)
