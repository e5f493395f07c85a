"""Pools of PyTorch's CUDA tensors. Run as a script, this file is the tests' second process."""

import contextlib
import os
import subprocess
import sys

import kvferry
import pytest
import torch
from kvferry import Engine, Layout, Pages

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LAYERS, PAGES = 4, 64
SHAPE = (LAYERS, 2, PAGES, 4, 16, 128)
LAYOUT = Layout.paged("m", "bf16", layers=LAYERS, kv_heads=4, head_bytes=256, pages=PAGES)
ALL = Pages(range(PAGES))
# About half a second.
CYCLES = 10**9


def zeros():
    tensor = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    return tensor


def seeded():
    tensor = torch.randn(SHAPE, generator=torch.Generator().manual_seed(1)).bfloat16().cuda()
    torch.cuda.synchronize()
    return tensor


@contextlib.contextmanager
def pair(source, target, same_host):
    with (
        Engine(LAYOUT, [source], same_host=same_host) as sender,
        Engine(LAYOUT, [target], same_host=same_host) as receiver,
    ):
        yield sender, receiver.connect(sender.address)


@pytest.mark.parametrize("same_host", [True, False])
def test_a_transfer_waits_for_the_stream_that_writes_its_pages_and_not_for_later_work(same_host):
    values, source, target, stream = seeded(), zeros(), zeros(), torch.cuda.Stream()
    with pair(source, target, same_host) as (sender, peer), torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
        source.copy_(values)
        offer = sender.offer(ALL, stream=stream)
        torch.cuda._sleep(4 * CYCLES)
        peer.pull(offer.ticket, ALL).wait()
        assert not stream.query()
    assert torch.equal(target, values)


@pytest.mark.parametrize("same_host", [True, False])
def test_transfers_leave_the_capture_of_a_graph_alone(same_host):
    source, target, counter = seeded(), zeros(), torch.ones(1, device="cuda").add_(1)
    graph = torch.cuda.CUDAGraph()
    with pair(source, target, same_host) as (sender, peer), torch.cuda.graph(graph):
        counter.add_(1)
        with pytest.raises(kvferry.TransferError, match="capturing a graph"):
            sender.offer(ALL, stream=torch.cuda.current_stream())
        offer = sender.offer(ALL)
        peer.pull(offer.ticket, ALL).wait()
    graph.replay()
    assert counter.item() == 3
    assert torch.equal(target, source)


@pytest.mark.parametrize(
    ("allocator", "transport"),
    [
        ("backend:native", "cuda-ipc"),
        ("expandable_segments:True", "tcp"),
        ("backend:cudaMallocAsync", "tcp"),
    ],
)
def test_each_allocators_memory_is_read_or_the_log_says_why_not(allocator, transport, capfd):
    settings = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    target = zeros()
    with (
        subprocess.Popen([sys.executable, __file__], env=settings, **pipes) as sender,
        Engine(LAYOUT, [target]) as receiver,
    ):
        address, ticket = sender.stdout.readline().split()
        peer = receiver.connect(address)
        peer.pull(ticket, ALL, checksum=True).wait()
        assert peer.transport == transport
    assert torch.equal(target, seeded())
    assert ("expandable_segments" in capfd.readouterr().err) == (transport == "tcp")


if __name__ == "__main__":
    # The pool then starts in the middle of one of PyTorch's segments.
    padding = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
    with Engine(LAYOUT, [seeded()]) as engine:
        offer = engine.offer(ALL)
        print(engine.address, offer.ticket, flush=True)
        sys.stdin.read()
