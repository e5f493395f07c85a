"""A second host, made of a network namespace, and links to it with a rate or a delay."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from . import kvferry
from .processes import first_line, output_of, running

# What a shaped link may send at once after a pause.
BURST = "512k"


@dataclass(frozen=True)
class Link:
    """The addresses of a link's two ends."""

    near: str
    far: str


class FarHost:
    """The sender's host. Its links vanish with it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.namespace = f"/proc/{pid}/ns/net"
        self.enter = ["nsenter", f"--net={self.namespace}"]

    def cable(self, gigabits: float, burst: str = BURST) -> Link:
        """Adds a veth pair, with the usual 1,500-byte frames, on which this host sends at a rate."""
        name = self._next_name()
        output_of(f"ip link add {name} type veth peer name {name} netns {self.pid}".split())
        return self._bring_up(name, gigabits, burst)

    @contextlib.contextmanager
    def long_line(self, round_trip_ms: float, gigabits: float | None) -> Iterator[Link]:
        """Adds a link whose packets, acknowledgements too, pass through a delay line."""
        name, far_name = self._next_name(), "far"
        line = [sys.executable, "-m", "harness.delay_line", round_trip_ms / 2e3, name, far_name]
        with running(line) as process:
            first_line(process)
            # Large packets keep the delay line's own work small.
            sizes = "mtu 65000 txqueuelen 10000"
            output_of(f"ip link set {name} {sizes}".split())
            output_of(f"ip link set {far_name} {sizes} netns {self.pid} name {name}".split())
            yield self._bring_up(name, gigabits)

    @contextlib.contextmanager
    def listening(self) -> Iterator[str]:
        """Runs `kvferry bench --listen` on this host, and gives its port."""
        listen = kvferry.command("--listen", "0.0.0.0:0", "--allow-unauthenticated")
        with running([*self.enter, *listen]) as process:
            yield first_line(process).rpartition(":")[2]

    # Devices vanish some time after their namespace, so no name or address is used twice.
    _links_made = 0

    @classmethod
    def _next_name(cls) -> str:
        cls._links_made += 1
        return f"link{cls._links_made}"

    def _bring_up(self, name: str, gigabits: float | None, burst: str = BURST) -> Link:
        link = Link(f"10.0.{self._links_made}.1", f"10.0.{self._links_made}.2")
        for enter, address in (([], link.near), (self.enter, link.far)):
            output_of([*enter, "ip", "address", "add", f"{address}/24", "dev", name])
            output_of([*enter, "ip", "link", "set", name, "up"])
        if gigabits:
            shaper = f"tbf rate {gigabits}gbit burst {burst} latency 50ms"
            output_of([*self.enter, *f"tc qdisc add dev {name} root {shaper}".split()])
        return link


@contextlib.contextmanager
def far_host() -> Iterator[FarHost]:
    """Makes the second host."""
    hold = "ip link set lo up && echo ready && exec sleep 3600"
    with running(["unshare", "--net", "sh", "-c", hold]) as process:
        first_line(process)
        yield FarHost(process.pid)
