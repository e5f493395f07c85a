"""Servers of any framework on loopback, each in processes of its own."""

import contextlib
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]

ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "KVFERRY_SECRET": secrets.token_hex(16),
    # Each of a server's processes would otherwise compile its dependencies anew.
    "PYTHONDONTWRITEBYTECODE": "",
}
START_S = 600
_ports = iter(range(random.randrange(20_000, 28_000), 29_000))
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """A port that was not handed out before, since two servers may share one in silence.
    It is below those that the system gives to a listener on port 0."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def eventually(
    what: str, holds: Callable[[], object], seconds: float = 60, pause: float = 0.1
) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(pause)


def prompt(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 250), k=tokens)


class Http:
    health_path = "/health"
    api_key = ""

    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def call(
        self, path: str, body: Json | None = None, timeout: float = 300, method: str | None = None
    ) -> str:
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with _direct.open(request, timeout=timeout) as answer:
            text: str = answer.read().decode()
            return text

    def is_up(self) -> bool:
        with contextlib.suppress(OSError):
            self.call(self.health_path, timeout=5)
            return True
        return False

    def total(self, name: str, *labels: str) -> float:
        """The sum of a metric's series that have all these labels."""
        lines = (it for it in self.call("/metrics").splitlines() if it.startswith(f"{name}{{"))
        return sum(float(it.split()[-1]) for it in lines if all(label in it for label in labels))


class Process(Http):
    """A server whose processes are a group of their own."""

    def __init__(
        self, port: int, command: Sequence[object], log: Path, settings: Mapping[str, str]
    ) -> None:
        super().__init__(port)
        self.log = log
        with log.open("w") as out:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **ENVIRONMENT, **settings},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_until_up(self) -> None:
        eventually("a start", lambda: self.process.poll() is not None or self.is_up(), START_S)
        assert self.is_up(), self.log.read_text()[-6000:]

    def stop(self) -> None:
        self.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.signal(signal.SIGKILL)
        self.process.wait()


P = TypeVar("P", bound=Process)


@contextlib.contextmanager
def running(*processes: P) -> Iterator[Sequence[P]]:
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.callback(process.stop)
        for process in processes:
            process.wait_until_up()
        yield processes
