"""Between two hosts, on links that are slower than the CPUs."""

from pathlib import Path

from .. import kvferry, rivals
from ..links import FarHost, Link, far_host
from ..processes import output_of
from ..report import Targets, print_speeds
from ..workload import Plan, Times

TOKENS = 2048
LAYOUT = "fragmented"
# Links and connections add up if each brings this share of what one has alone.
ADDS_UP = 0.9


def links(plan: Plan, targets: Targets) -> None:
    """a rate-limited link and a delayed one, against a bare socket"""
    with far_host() as host, host.listening() as port:
        _against_bare("10 Gbit/s", plan, targets, host, host.cable(10), port)
        with host.long_line(round_trip_ms=10, gigabits=2) as link:
            _against_bare("2 Gbit/s with a 10 ms round trip", plan, targets, host, link, port)


def scaling(plan: Plan, targets: Targets) -> None:
    """several connections, and two NICs, adding up"""
    with far_host() as host, host.listening() as port:
        cables = [host.cable(4), host.cable(4)]
        by_nics = {count: _pull(plan, TOKENS, cables[:count], port) for count in (1, 2)}
        _judge_sum("NICs of 4 Gbit/s", TOKENS, by_nics, targets)

        # With a small send window, the round trip limits each connection and nothing else does.
        setting = Path("/proc/sys/net/ipv4/tcp_wmem")
        output_of([*host.enter, "sh", "-c", f"echo 4096 16384 1048576 > {setting}"])
        with host.long_line(round_trip_ms=10, gigabits=None) as link:
            tokens = TOKENS // 2
            by_connections = {
                count: _pull(plan, tokens, [link], port, "--connections", count) for count in (1, 4)
            }
        _judge_sum("Connections with 1 MiB windows over 10 ms", tokens, by_connections, targets)


def _requests(plan: Plan, tokens: int) -> list[int]:
    """Shaped links are slow and steady, so three requests after the first are enough."""
    return Plan([tokens], min(plan.repeat, 3), []).requests()


def _pull(plan: Plan, tokens: int, over: list[Link], port: str, *flags: object) -> Times:
    addresses = ",".join(f"{link.far}:{port}" for link in over)
    connect = (*kvferry.TCP, "--connect", addresses)
    return kvferry.bench(LAYOUT, _requests(plan, tokens), *connect, *flags)


def _against_bare(
    name: str, plan: Plan, targets: Targets, host: FarHost, link: Link, port: str
) -> None:
    across = ("-n", host.namespace, "-a", link.near)
    bare = {
        f"`{method}`": rivals.bare(method, LAYOUT, _requests(plan, TOKENS), *across)
        for method in ("writev", "vmsplice")
    }
    ours = _pull(plan, TOKENS, [link], port)
    print_speeds(
        f"A link of {name}",
        [TOKENS],
        {name: [it] for name, it in ({"kvferry": ours} | bare).items()},
    )
    share = ours.speed(TOKENS) / max(times.speed(TOKENS) for times in bare.values())
    targets.at_least(f"{name}, share of a bare socket", 100 * share, 97, "%")


def _judge_sum(name: str, tokens: int, by_count: dict[int, Times], targets: Targets) -> None:
    print_speeds(name, [tokens], {str(count): [times] for count, times in by_count.items()})
    most = max(by_count)
    gain = by_count[most].speed(tokens) / by_count[1].speed(tokens)
    targets.at_least(f"{name}, {most} over 1", gain, ADDS_UP * most, "x")
