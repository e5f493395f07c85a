"""The engine from Python."""

import gc
import resource
import subprocess
import sys
import threading
import weakref

import kvferry
import numpy as np
import pytest
import torch
from kvferry import Engine, Layout, Pages, Pool

SHAPE = (2, 2, 8, 4, 16, 64)


def layout(model="m", **changes):
    return Layout.paged(model, "bf16", layers=2, kv_heads=4, head_bytes=128, pages=8, **changes)


def cache(seed=None):
    if seed is None:
        return torch.zeros(SHAPE, dtype=torch.bfloat16)
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).bfloat16()


def test_pages_land_in_the_callers_own_tensor_and_array():
    source, tensor, array = cache(1), cache(), np.zeros(SHAPE, np.int16)
    with Engine(layout(), [source]) as sender:
        for target in tensor, array:
            with Engine(layout(), [target]) as receiver:
                offer = sender.offer(Pages([5, 2]))
                peer = receiver.connect(sender.address)
                receipt = peer.pull(offer.ticket, Pages([0, 7]), checksum=True).wait()
                assert (receipt.bytes, offer.wait()) == (4 * 2 * 8192, "delivered")
    assert torch.equal(tensor[:, :, [0, 7]], source[:, :, [5, 2]])
    assert not tensor[:, :, 1:7].any()
    assert (array == tensor.view(torch.int16).numpy()).all()


def test_a_shared_pool_is_viewed_by_numpy_and_read_by_another_process():
    pool = Pool.shared(layout().pool_bytes())
    np.asarray(pool)[:] = 7
    with Engine(layout(), [pool], secret="s" * 16) as sender:
        offer = sender.offer(Pages([3]))
        script = f"""
import numpy, kvferry
layout = kvferry.Layout.paged("m", "bf16", layers=2, kv_heads=4, head_bytes=128, pages=8)
pool = numpy.zeros(layout.pool_bytes(), "u1")
engine = kvferry.Engine(layout, [pool], secret=b"s" * 16)
peer = engine.connect("{sender.address}")
peer.pull("{offer.ticket}", kvferry.Pages([0])).wait()
print(peer.transport, pool.sum())"""
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["shm", str(7 * 4 * 8192)]


def test_a_buffer_lives_as_long_as_the_engine_may_touch_it_and_no_longer():
    array = np.ones(SHAPE, np.int16)
    watch, target = weakref.ref(array), np.zeros(SHAPE, np.int16)
    sender, receiver = Engine(layout(), [array]), Engine(layout(), [target])
    del array
    gc.collect()
    offer = sender.offer(Pages([0]))
    receiver.connect(sender.address).pull(offer.ticket, Pages([0])).wait()
    assert watch() is not None and target[:, :, 0].all()
    del offer, sender
    gc.collect()
    assert watch() is None


def test_a_wait_lets_other_threads_run_and_layers_arrive_when_ready():
    with Engine(layout(), [cache(1)]) as sender, Engine(layout(), [cache()]) as receiver:
        offer = sender.offer(
            Pages([1]), layer_by_layer=True, push_to=sender.connect(receiver.address)
        )
        notice = receiver.next_notice(30)
        assert (notice.ticket, notice.tokens) == (offer.ticket, [(0, 0, 16)])
        transfer = notice.peer.pull(notice.ticket, Pages([1]), timeout=20)
        assert transfer.wait(0.01) is None
        threading.Timer(0.1, offer.mark_ready, [1]).start()
        transfer.wait_for_layer(1)
        assert transfer.wait().bytes == 4 * 8192


def test_heads_are_gathered_through_a_codec():
    whole, target = cache(2), cache()
    halves = [range(2), range(2, 4)]
    senders = [Engine(layout(heads=it), [whole[:, :, :, it].contiguous()]) for it in halves]
    offers = [sender.offer(Pages(range(8))) for sender in senders]
    with Engine(layout(), [target], same_host=False) as receiver:
        claims = [
            receiver.connect(s.address).claim(o.ticket)
            for s, o in zip(senders, offers, strict=True)
        ]
        receipt = kvferry.gather(claims, Pages(range(8)), codec="int8").wait()
        with pytest.raises(ValueError, match="already pulled"):
            kvferry.gather(claims, Pages([0]))
    assert receipt.bytes > 1.75 * receipt.wire_bytes
    assert 0 < (target - whole).abs().max() < 0.04


def test_failures_are_exceptions_that_name_the_cause():
    with Engine(layout(), [cache()], lease=0.05) as sender, Engine(layout(), [cache()]) as receiver:
        peer, offer = receiver.connect(sender.address), sender.offer(Pages([0]))
        assert offer.wait() == "expired"
        with pytest.raises(kvferry.LeaseExpired):
            peer.pull(offer.ticket, Pages([0])).wait()
        with pytest.raises(kvferry.Refused, match="no such offer"):
            peer.pull("0" * 32, Pages([0])).wait()
        with pytest.raises(ValueError, match="page 8 is beyond"):
            peer.pull(offer.ticket, Pages([8]))
        with pytest.raises(kvferry.Mismatch, match="model: other here, m there"):
            Engine(layout("other"), [cache()]).connect(sender.address)
        with pytest.raises(kvferry.Unauthorized):
            Engine(layout(), [cache()], secret="wrong" * 4).connect(sender.address)
    with pytest.raises(kvferry.TransferError, match="shut down"):
        sender.offer(Pages([0]))


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (lambda: torch.zeros(64, 64)[:, :32], "gaps"),
        (lambda: torch.zeros(1).expand(64), "gaps"),
        (lambda: np.zeros(64)[::-1], "gaps"),
        (lambda: np.frombuffer(bytes(64)), "read-only"),
        (lambda: np.zeros(0), "empty"),
        (lambda: b"bytes", "__dlpack__"),
        (lambda: np.zeros(64), "which has 512 bytes"),
    ],
)
def test_memory_that_cannot_be_a_pool_is_refused(buffer, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(layout(), [buffer()])


def test_every_setting_reaches_the_engine_and_both_sides_list_their_peers():
    settings = {"max_requests": 1, "congestion_control": "reno"}
    with Engine(layout(), [cache()], **settings) as a, Engine(layout(), [cache()]) as b:
        b.connect(a.address)
        assert [[peer.id for peer in engine.peers()] for engine in (a, b)] == [[b.id], [a.id]]
        _only = a.offer(Pages([0]))
        with pytest.raises(kvferry.Busy):
            a.offer(Pages([1]))
    with pytest.raises(kvferry.TransferError, match="congestion control"):
        Engine(layout(), [cache()], congestion_control="none such")
    with pytest.raises(ValueError, match="peer_timeout"):
        Engine(layout(), [cache()], peer_timeout=0)


def test_an_argument_of_the_wrong_type_says_what_is_wanted():
    layout = kvferry.Layout.paged("m", "bf16", layers=1, kv_heads=1, head_bytes=32, pages=2)
    pools = [kvferry.Pool.shared(layout.pool_bytes())]
    with kvferry.Engine(layout, pools) as engine, kvferry.Engine(layout, pools) as other:
        peer, pages = other.connect(engine.address), kvferry.Pages([0])
        for call, wanted in [
            (lambda: engine.offer([0, 1]), "pages must be a Pages, or a list of them; got list"),
            (lambda: peer.pull("0" * 32, pages, codec=8), "codec must be a Codec"),
            (lambda: kvferry.Engine(layout, pools, secret=1), "secret must be a str or bytes"),
            (lambda: kvferry.CompletionQueue().watch(pages, key=1), "an Offer or a Claim"),
        ]:
            with pytest.raises(TypeError, match=wanted):
                call()


@pytest.mark.parametrize("length", [10**12, 10**30])
def test_an_oversized_list_is_refused_before_it_is_copied(length):
    endless, longest = range(length), Pages(range(1 << 19))
    with Engine(layout(), [cache()]) as engine:
        for call in [
            lambda: Pages(endless),
            lambda: Layout("m", "t", endless),
            lambda: Engine(layout(), endless),
            lambda: engine.offer(endless),
            lambda: engine.offer([longest] * 60_000),
            lambda: engine.open_stream().add([longest] * 60_000),
            lambda: engine.mark_ready(endless, 0),
            lambda: kvferry.gather(endless, longest),
        ]:
            with pytest.raises(ValueError, match="at most"):
                call()
    for secrets in {"secret": endless}, {"tls": [endless] * 3}:
        with pytest.raises(TypeError):
            Engine(layout(), [cache()], **secrets)


def test_a_large_file_that_is_no_codebook_is_refused_from_its_header(tmp_path):
    size = 15 << 30
    header = b'{"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    for start, cause in (len(header).to_bytes(8, "little") + header, "other"), (b"", "damaged"):
        with open(tmp_path / "weights", "wb") as file:
            file.write(start)
            file.truncate(len(start) + size)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with pytest.raises(ValueError, match=cause):
            kvferry.Codebook(tmp_path / "weights")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20
