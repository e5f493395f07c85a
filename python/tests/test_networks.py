"""Engines in network namespaces of their own, joined by two NICs that can fail."""

import json
import os
import shutil
import subprocess

import kvferry
import pytest
from node import assert_moves, eventually

UCX = pytest.mark.skipif("KVFERRY_UCX_LIB" not in os.environ, reason="needs UCX")
SECRET = "0123456789abcdef"
OPEN = {"listen": "0.0.0.0:7000", "secret": SECRET}
NICS = ["10.77.0.1:7000", "10.77.1.1:7000"]


class Hosts:
    """The first listens, and the second dials."""

    def __init__(self):
        self.names = [f"kvferry-{os.getpid()}-{side}" for side in "ab"]

    def inside(self, side):
        return ["ip", "netns", "exec", self.names[side]]

    def run(self, side, command):
        return subprocess.check_output([*self.inside(side), *command.split()], text=True)

    def wire(self):
        for nic in range(2):
            self.run(0, f"ip link add n{nic} type veth peer name n{nic} netns {self.names[1]}")
            for side in range(2):
                self.run(side, f"ip address add 10.77.{nic}.{side + 1}/24 dev n{nic}")
                self.run(side, f"ip link set n{nic} up")
                self.run(side, "ip link set lo up")

    def fail(self, nic, how):
        if how == "black hole":
            for side in range(2):
                self.run(side, "nft add table inet t")
                self.run(side, "nft add chain inet t c { type filter hook input priority 0 ; }")
                self.run(side, f"nft add rule inet t c iifname n{nic} drop")
        else:
            self.run(how == "dialler down", f"ip link set n{nic} down")

    def mend(self, nic):
        for side in range(2):
            self.run(side, "nft flush ruleset")
            self.run(side, f"ip link set n{nic} up")

    def bytes_on(self, nic):
        counters = json.loads(self.run(0, f"ip -json -stats link show n{nic}"))[0]["stats64"]
        return counters["rx"]["bytes"] + counters["tx"]["bytes"]


@pytest.fixture
def hosts():
    hosts = Hosts()
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    if any(subprocess.call(["ip", "netns", "add", name]) for name in hosts.names):
        pytest.skip("cannot make network namespaces")
    try:
        hosts.wire()
        yield hosts
    finally:
        for name in hosts.names:
            subprocess.run(["ip", "netns", "delete", name], check=True)


def pair(remote, hosts, pages=4, **config):
    listener, dialler = remote(hosts.inside(0)), remote(hosts.inside(1))
    listener.start(pages, **OPEN, **config)
    dialler.start(pages, secret=SECRET, **config)
    return listener, dialler


@pytest.mark.parametrize("dialler_pulls", [True, False])
@pytest.mark.parametrize("how", ["black hole", "listener down", "dialler down"])
@pytest.mark.parametrize("nic", [0, 1])
def test_a_pull_outlives_a_nic_which_is_used_again_later(remote, hosts, nic, how, dialler_pulls):
    listener, dialler = pair(remote, hosts, 256, same_host=False, connections=2)
    dialler.connect(",".join(NICS))
    dialler.offer(0, push=True)
    listener.take_notice()
    sender, receiver = (listener, dialler) if dialler_pulls else (dialler, listener)
    for each in range(2):
        limit = f"tc qdisc add dev n{each} root tbf rate 500mbit burst 256k latency 20ms"
        hosts.run(not dialler_pulls, limit)

    receiver.begin(sender.offer(1, layer_by_layer=True), checksum=True)
    sender.mark_ready(0)
    hosts.fail(nic, how)
    sender.mark_ready(1)
    assert receiver.landed(1) and sender.released() == "delivered"

    hosts.mend(nic)
    before = hosts.bytes_on(nic)
    eventually(lambda: assert_moves(sender, receiver) or hosts.bytes_on(nic) > before + 2**21)


@pytest.mark.parametrize("nic", [0, 1])
def test_connect_needs_only_one_nic(remote, hosts, nic):
    listener, dialler = pair(remote, hosts, 128, same_host=False, connect_timeout=2)
    hosts.fail(nic, "black hole")
    dialler.connect(",".join(NICS))
    assert_moves(listener, dialler)


@pytest.mark.parametrize(
    "config", [{"same_host": False}, pytest.param({"ucx": "always"}, marks=UCX)], ids=str
)
@pytest.mark.parametrize("nics", [1, 2])
def test_a_black_hole_is_noticed_by_both_sides(remote, hosts, config, nics):
    listener, dialler = pair(remote, hosts, peer_timeout=2, **config)
    dialler.connect(",".join(NICS[:nics]))
    dialler.begin(listener.offer(1, layer_by_layer=True), timeout=3600)
    listener.mark_ready(0)
    assert dialler.first_layer_is(1)
    for nic in range(2):
        hosts.fail(nic, "black hole")
    with pytest.raises(kvferry.PeerLost, match="no answer for 2s"):
        dialler.landed(1)
    assert listener.released() == "peer_lost"


def test_pods_that_share_a_pid_namespace_get_shm_and_can_still_use_a_codec(remote, hosts):
    listener, dialler = pair(remote, hosts, shared=True)
    assert dialler.connect(NICS[0]) == "shm" and not dialler.needs_checksum()
    before = hosts.bytes_on(0)
    assert_moves(listener, dialler)
    assert hosts.bytes_on(0) < before + 10_000
    assert_moves(listener, dialler, codec="lossless")


def test_only_plain_tcp_between_hosts_needs_a_checksum(remote, hosts):
    _, far = pair(remote, hosts, same_host=False)
    neighbour = remote(hosts.inside(0))
    neighbour.start(secret=SECRET, same_host=False)
    assert far.connect(NICS[0]) == neighbour.connect(NICS[0]) == "tcp"
    assert far.needs_checksum() and not neighbour.needs_checksum()


def test_other_pods_are_told_once_what_would_give_them_shm(remote, hosts, tmp_path):
    own_pids = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with open(tmp_path / "log", "w") as log:
        listener, dialler = remote(hosts.inside(0) + own_pids), remote(hosts.inside(1), stderr=log)
    listener.start(shared=True, **OPEN)
    dialler.start(shared=True, secret=SECRET)
    assert [dialler.connect(NICS[0]) for _ in range(3)] == ["tcp"] * 3
    assert_moves(listener, dialler)
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert "Not shm: the peer is in another PID namespace. It needs" in line and "hostPID" in line
    assert all(f"Not {name}:" in line for name in ("cuda-ipc", "cma", "ucx"))


def test_only_connections_within_a_host_leave_the_systems_congestion_control(remote, hosts):
    setting = "/proc/sys/net/ipv4/tcp_congestion_control"
    default = hosts.run(0, f"cat {setting}").strip()
    if default == "reno":
        pytest.skip("the system's choice is ours")
    _, dialler = pair(remote, hosts, same_host=False, connections=1)
    neighbour = remote(hosts.inside(0))
    neighbour.start(secret=SECRET, same_host=False, connections=1)
    dialler.connect(NICS[0])
    neighbour.connect(NICS[0])

    def algorithms(side, to):
        listed = hosts.run(side, f"ss -tiH state established dst {to}")
        return [line.split()[0] for line in listed.splitlines()[1::2]]

    assert algorithms(0, "10.77.0.2") == algorithms(1, "10.77.0.1") == [default] * 3
    assert algorithms(0, "10.77.0.1") == ["reno"] * 6
