"""Engines in processes that fork, run short of things, or whose log nobody reads."""

import os
import signal
import socket
import subprocess

import kvferry
import pytest
from node import assert_moves, eventually

TRANSPORTS = pytest.mark.parametrize("config", [{"same_host": False}, {"shared": True}], ids=str)


def linked(remote, config):
    """Two nodes, each with a link to the other."""
    nodes = remote(), remote()
    addresses = [node.start(**config) for node in nodes]
    for node, address in zip(nodes, reversed(addresses), strict=True):
        node.connect(address)
    return *nodes, addresses[0]


@TRANSPORTS
@pytest.mark.parametrize("then", ["exit", "close", "use"])
def test_a_forked_child_leaves_the_parents_links_and_offers_alone(remote, config, then):
    parent, other, address = linked(remote, config)
    ticket = parent.offer(5)
    assert parent.reap(parent.fork(then)) == 0
    other.begin(ticket)
    assert other.landed(5)
    assert_moves(other, parent)
    other.connect(address)


@TRANSPORTS
@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_lingering_child_hides_neither_the_parents_end_nor_its_free_port(remote, config, end):
    parent, other, address = linked(remote, config | {"peer_timeout": 3600})
    child = parent.fork("linger")
    try:
        if end == "kill":
            parent.process.kill()
            parent.process.wait()
        else:
            parent.close()
        eventually(lambda: not other.connected(), within=20)
        assert remote().start(listen=address) == address
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize(("secret", "transport"), [(None, "tcp"), ("s" * 16, "shm")])
def test_another_user_maps_a_pool_only_with_the_secret(remote, secret, transport):
    """The reader is root, so the system would let it in."""
    owner, reader = remote(), remote()
    owner.start()
    owner.offer(0)  # Loads what it needs while it can.
    owner.become(65534)
    address = owner.start(shared=True, secret=secret)
    back = reader.start(secret=secret)
    assert reader.connect(address) == transport
    assert_moves(owner, reader)
    assert owner.connect(back) == "tcp"


def test_a_log_that_nobody_reads_stops_nothing(remote):
    sender, receiver = remote(), remote(stderr=subprocess.PIPE)
    receiver.start()
    receiver.connect(address := sender.start())
    receiver.make_warnings(12_000)
    receiver.begin(sender.offer(1, layer_by_layer=True), timeout=0.05)
    with pytest.raises(kvferry.DeadlineExceeded):
        receiver.landed(1)
    receiver.connect(address)
    assert_moves(sender, receiver)
    receiver.close()


@pytest.mark.parametrize("shortage", ["NOFILE", "NPROC", "AS"])
def test_a_connection_that_came_during_a_shortage_is_served_after_it(remote, shortage):
    starved, other = remote(), remote()
    address = starved.start(same_host=False)
    other.start(connect_timeout=0.3)
    starved.offer(0)  # Loads what it needs while it can.
    if shortage == "NPROC" and os.geteuid() == 0:
        starved.become(65534)  # Root may always have more threads.
    starved.limit(shortage, 0)
    with pytest.raises(kvferry.ConnectFailed):
        other.connect(address)
    host, port = address.split(":")
    with socket.create_connection((host, port), timeout=20) as waiting:
        starved.limit(shortage, None)
        assert waiting.recv(7) == b"kvferry"
    other.start()
    other.connect(address)
    assert_moves(starved, other)
