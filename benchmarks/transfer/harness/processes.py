"""Child processes that never outlive their use."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

TIME_LIMIT_S = 300


class ContenderFailed(Exception):
    """A contender ended with an error, or did not end."""


@contextlib.contextmanager
def running(
    command: Sequence[object], settings: Mapping[str, str] | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """Starts a command in a process group of its own, and ends that group afterwards."""
    with subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **(settings or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process: "subprocess.Popen[str]") -> str:
    """Waits for success, and returns what the process printed."""
    name = str(process.args)[:160]
    try:
        printed, complaints = process.communicate(timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise ContenderFailed(f"{name} did not end within {TIME_LIMIT_S} s") from None
    if process.returncode:
        raise ContenderFailed(f"{name} failed ({process.returncode}):\n{complaints[-2000:]}")
    return printed


def output_of(command: Sequence[object], settings: Mapping[str, str] | None = None) -> str:
    """Runs a command to its end."""
    with running(command, settings) as process:
        return finish(process)


def first_line(process: "subprocess.Popen[str]") -> str:
    """What a server prints once it is ready."""
    line: str = process.stdout.readline() if process.stdout else ""
    return (line or finish(process)).strip()
