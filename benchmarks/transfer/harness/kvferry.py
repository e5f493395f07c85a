"""kvferry, driven through its command line as a user would."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .processes import finish, running
from .workload import Load, Times

TCP = ("--transport", "tcp")
SHARED = ("--transport", "shm")
PRIVATE = (*SHARED, "--private-memory")


@dataclass(frozen=True)
class Result(Times):
    """What `kvferry bench` wrote. `seconds` is its `rx_total_s`."""

    overhead: Times
    notes: Sequence[str]
    # How many times smaller the codec made the last request.
    ratio: float

    def pool_mib(self, side: str) -> int:
        """The size of the sender's or the receiver's pool."""
        return int(re.findall(rf"{side}'s pool holds (\d+) MiB", " ".join(self.notes))[0])


@dataclass(frozen=True)
class Run:
    """A `kvferry bench` under way."""

    process: "subprocess.Popen[str]"
    out: Path

    def result(self) -> Result:
        """Waits for its end."""
        finish(self.process)
        written = json.loads(self.out.read_text())
        tokens, total, overhead = (
            [row[key] for row in written["rows"]]
            for key in ("input_tokens_est", "rx_total_s", "rx_overhead_s")
        )
        ratio = written["rows"][-1]["total_bytes"] / written["rows"][-1]["wire_bytes"]
        return Result(tokens, total, Times(tokens, overhead), written["notes"], ratio)

    def _processes(self) -> list[Path]:
        receiver = Path("/proc", str(self.process.pid))
        children = " ".join(path.read_text() for path in receiver.glob("task/*/children"))
        return [receiver, *(Path("/proc", child) for child in children.split())]

    def cpu_seconds(self) -> float:
        """The CPU time so far of all threads of both processes."""
        threads = [path for side in self._processes() for path in side.glob("task/*/schedstat")]
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def private_mib(self) -> float:
        """The resident private memory of both processes; nothing once they have gone."""
        try:
            status = "".join((side / "status").read_text() for side in self._processes())
        except OSError:
            return 0
        return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", status))) / 1024


def command(*flags: object) -> list[object]:
    """`kvferry bench` with these flags."""
    return [os.environ["KVFERRY"], "bench", *flags]


@contextlib.contextmanager
def started(*flags: object, settings: Mapping[str, str] | None = None) -> Iterator[Run]:
    """Starts `kvferry bench`, so that it can be watched."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "transfer.json")
        with running(command(*flags, "--out", out), settings) as process:
            yield Run(process, out)


def bench(
    layout: str, requests: Sequence[int], *flags: object, settings: Mapping[str, str] | None = None
) -> Result:
    """Makes exactly these requests."""
    sizes = ",".join(map(str, requests))
    with started(
        "--layout", layout, "--tokens", sizes, "--repeat", 1, *flags, settings=settings
    ) as run:
        return run.result()


def traffic(rate: float, requests: int, mix: Mapping[int, float]) -> list[object]:
    """The flags from which `bench` and `plan` draw the same arrivals."""
    shares = ",".join(f"{tokens}:{share}" for tokens, share in mix.items())
    return ["--rate", rate, "--requests", requests, "--tokens", shares, "--seed", 0]


def load(
    senders: int, rate: float, requests: int, mix: Mapping[int, float], *flags: object
) -> Load:
    """Makes a load of this mix of tokens and shares."""
    with started("--senders", senders, *traffic(rate, requests, mix), *flags) as run:
        finish(run.process)
        rows = json.loads(run.out.read_text())["rows"]
    peers, first = sorted({row["peer"] for row in rows}), rows[0]["rx_t_start_unix"]
    schedule = [
        (row["rx_t_start_unix"] - first, row["input_tokens_est"], peers.index(row["peer"]))
        for row in rows
    ]
    return Load(schedule, [row["rx_total_s"] for row in rows])
