"""Ways to wait: the completion queue, `await`, and Ctrl-C."""

import asyncio
import select
import signal
import socket
import threading

import kvferry
import numpy as np
import pytest
from kvferry import CompletionQueue, Engine, Layout, Pages

LAYOUT = Layout.paged("m", "bf16", layers=2, kv_heads=1, head_bytes=128, pages=64)


class Link:
    def __init__(self):
        self.source, self.target = (np.full((2, 2, 64, 16, 64), n, np.int16) for n in (7, 0))
        self.sender, self.receiver = Engine(LAYOUT, [self.source]), Engine(LAYOUT, [self.target])
        self.peer = self.receiver.connect(self.sender.address)

    def begin(self, page=0):
        """A pull of which no layer is ready yet."""
        offer = self.sender.offer(Pages([page]), layer_by_layer=True)
        return offer, self.peer.pull(offer.ticket, Pages([page]))


@pytest.fixture
def link():
    link = Link()
    with link.sender, link.receiver:
        yield link


def test_one_call_reports_everything_that_has_ended(link):
    queue, offers = CompletionQueue(), []
    for page in range(64):
        offer, transfer = link.begin(page)
        offers.append(offer)
        queue.watch(transfer, page)
    assert queue.wait(0) == [] and not select.select([queue], [], [], 0.02)[0]
    offers.pop().withdraw()
    for offer in offers:
        offer.mark_ready(1)
    ended = []
    while len(ended) < 64:
        assert select.select([queue], [], [], 30)[0]
        ended += queue.wait(0)
    *good, bad = sorted(ended, key=lambda completion: completion.key)
    assert [completion.result().bytes for completion in good] == [4 * 2048] * 63
    with pytest.raises(kvferry.Refused):
        bad.result()
    with pytest.raises(ValueError, match="only a transfer"):
        queue.watch(offers[0], layer=0)
    queue.watch(offers[0], "late")
    assert [(it.key, it.result()) for it in queue.wait()] == [("late", "delivered")]


def test_a_reader_follows_a_stream_through_the_queue(link):
    queue, stream = CompletionQueue(), link.sender.open_stream()
    claim = link.peer.claim(stream.ticket)
    queue.watch(claim, "key")
    transfer = kvferry.gather([claim], Pages([9], tokens=range(16, 32)), stall_timeout=30)

    def hear(*wanted):
        while True:
            (news,) = queue.wait(30)
            state = news.result()
            if (state.tokens, state.ready_layers, state.ready_tokens, state.finished) == wanted:
                return news

    stream.add(Pages([0, 1]))
    link.sender.mark_ready([stream], 0)
    assert hear(32, 1, 0, False).key == "key"
    stream.restart()
    hear(0, 0, 0, False)
    link.source[:] = 8
    stream.add(Pages([3, 2]))
    stream.finish()
    assert transfer.wait().streaming_s > 0 and (link.target[:, :, 9] == 8).all()
    assert stream.wait() == "delivered"
    while (last := queue.wait(30)[-1]).state:
        assert last.state.finished or last.state.tokens == 32
    assert last.result() is None

    aborted = link.sender.open_stream()
    aborted.abort()
    queue.watch(link.peer.claim(aborted.ticket))
    with pytest.raises(kvferry.Refused, match="withdrew"):
        queue.wait(30)[0].result()


def test_layers_pulls_and_offers_are_awaited_without_threads(link):
    async def serve(page):
        offer, transfer = link.begin(page)
        asyncio.get_running_loop().call_later(0.01, offer.mark_ready, 0)
        await transfer.layer(0)
        assert link.target[0, :, page].all() and not link.target[1, :, page].any()
        assert threading.active_count() == threads
        offer.mark_ready(1)
        return (await transfer).bytes, await offer

    async def main():
        with pytest.raises(kvferry.Refused):
            await link.peer.pull("0" * 32, Pages([0]))
        return await asyncio.gather(*map(serve, range(64)))

    threads = threading.active_count()
    assert asyncio.run(main()) == [(4 * 2048, "delivered")] * 64


@pytest.mark.parametrize("awaited", ["transfer", "layer", "offer"])
def test_a_cancelled_await_has_freed_the_pages_when_it_raises(link, awaited):
    offer, transfer = link.begin()

    async def wait():
        await (transfer.layer(0) if awaited == "layer" else {"offer": offer}.get(awaited, transfer))

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0.01)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()

    asyncio.run(main())
    if awaited == "offer":
        assert offer.wait(0) == "withdrawn"
    else:
        with pytest.raises(kvferry.Cancelled):
            transfer.wait(0)


@pytest.mark.parametrize("wait", ["connect", "transfer", "layer", "offer", "notice", "queue"])
def test_every_wait_gives_way_to_a_signal(link, wait):
    offer, transfer = link.begin()
    patient = Engine(LAYOUT, [link.target], connect_timeout=20)
    silent = socket.create_server(("127.0.0.1", 0))
    waits = {
        "connect": lambda: patient.connect(f"127.0.0.1:{silent.getsockname()[1]}"),
        "transfer": transfer.wait,
        "layer": lambda: transfer.wait_for_layer(0),
        "offer": offer.wait,
        "notice": link.receiver.next_notice,
        "queue": CompletionQueue().wait,
    }
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with silent, patient, pytest.raises(KeyboardInterrupt):
        waits[wait]()
    signal.signal(signal.SIGALRM, previous)
    # Had the wait run its course, the lease or the handshake's time would be over.
    assert offer.wait(0) is None and transfer.wait(0) is None
