"""Workers in one process, on vLLM's own specs: the shapes that CPU servers cannot show."""

import subprocess
import threading
from dataclasses import replace
from types import SimpleNamespace

import kvferry
import pytest
import torch
from processes import eventually

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry._serving import receiver
from kvferry._serving.blocks import Blocks, Group, blocks_of
from kvferry._serving.links import Sources
from kvferry._serving.messages import NewBlocks, NewClaim, NewStream, StepMetadata
from kvferry._serving.settings import Settings
from kvferry.vllm import _internals, _layout, _worker
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

BLOCKS, KV_HEADS, KEY_HEADS, LAYER = 8, 2, 4, "model.layers.0.attn"
TICKET = "1" * 32
ONE_PAGE = Blocks(16, {0: (0, [2])})


def config(degree, stages=1, cache_dtype="auto"):
    parallel = SimpleNamespace(
        tensor_parallel_size=degree,
        pipeline_parallel_size=stages,
        data_parallel_index=0,
        world_size=degree,
        rank=0,
        use_ubatching=False,
    )
    model = SimpleNamespace(
        get_total_num_kv_heads=lambda: KV_HEADS,
        get_total_num_hidden_layers=lambda: 4,
        hf_text_config=SimpleNamespace(linear_num_key_heads=KEY_HEADS),
    )
    cache = SimpleNamespace(cache_dtype=cache_dtype)
    return SimpleNamespace(
        parallel_config=parallel,
        model_config=model,
        cache_config=cache,
        kv_transfer_config=SimpleNamespace(is_kv_consumer=True),
        speculative_config=None,
    )


@pytest.fixture
def server(monkeypatch):
    """Makes one worker for each cache. `gpu` describes its pages as a GPU's."""

    def make(spec, caches, gpu=True, settings=None, layer=LAYER, more_groups=(), **changes):
        monkeypatch.setattr(_layout.CacheMap, "_holds_tokens_in_order", lambda _: gpu)
        monkeypatch.setattr(_worker, "identity", lambda *_: "one model")
        described = kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroupSpec([layer], spec), *more_groups])
        own, workers = config(len(caches), **changes), []
        for rank, cache in enumerate(caches):
            monkeypatch.setattr(_worker, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
            workers.append(
                _worker.Worker(own, described, Settings.of(settings or {}), {layer: cache})
            )
        return workers

    return make


def ask(prefill, decode, wanted):
    claim = NewClaim((tuple(it.address for it in prefill),), TICKET, early=True)
    for worker in decode:
        worker.apply(StepMetadata(claims={"d": claim}, loads={"d": wanted}))


def offer(prefill, offered):
    streams, blocks = {"p": NewStream(TICKET, "2" * 32)}, [("p", NewBlocks(offered, 7, True))]
    for worker in prefill:
        worker.apply(StepMetadata(9, streams=streams, blocks=blocks, ended={"p": True}))


def assert_all_end_well(prefill, decode):
    ended = []

    def all_have_ended():
        for results in [worker.poll() for worker in decode + prefill]:
            assert not results.failed_recving
            ended.extend([*results.finished_recving, *results.finished_sending])
        return sorted(ended) == ["d"] * len(decode) + ["p"] * len(prefill)

    eventually("every worker reports", all_have_ended, 20)


def hand_over(prefill, decode, offered, wanted):
    ask(prefill, decode, wanted)
    offer(prefill, offered)
    assert_all_end_well(prefill, decode)


def failure_of(prefill, decode, offered=ONE_PAGE):
    ask(prefill, decode, ONE_PAGE)
    offer(prefill, offered)
    eventually("the load fails", lambda: decode[0].poll().failed_recving, 20)
    return decode[0].take_reports().loads[0][1].error


def pages(heads=KV_HEADS, dtype=torch.bfloat16):
    return torch.randint(1, 100, (BLOCKS, heads, 16, 128)).to(dtype)


def attention(degree, block_size):
    heads = max(1, KV_HEADS // degree)
    return kv.FullAttentionSpec(block_size, num_kv_heads=heads, head_size=64, dtype=torch.bfloat16)


def heads_of(whole, rank, degree):
    first = rank * KV_HEADS // degree
    return whole[:, first : first + max(1, KV_HEADS // degree)]


@pytest.mark.parametrize(("sending", "receiving"), [(4, 1), (1, 4), (2, 4), (4, 2)])
def test_each_rank_gets_its_own_heads_across_page_sizes_and_orders(server, sending, receiving):
    whole = torch.randn(BLOCKS, KV_HEADS, 16, 128).bfloat16()
    sources = [heads_of(whole, rank, sending).clone() for rank in range(sending)]
    # Tokens first, and each block of 32 tokens is four pages of the kernel's.
    shape = 4 * BLOCKS, 8, max(1, KV_HEADS // receiving), 128
    targets = [torch.zeros(shape).bfloat16().transpose(1, 2) for _ in range(receiving)]
    prefill, decode = (
        server(attention(sending, 16), sources),
        server(attention(receiving, 32), targets),
    )
    hand_over(prefill, decode, Blocks(70, {0: (0, [3, 1, 7, 2, 5])}), Blocks(70, {0: (1, [6, 4])}))
    for rank, target in enumerate(targets):
        sent = heads_of(whole, rank, receiving)[[7, 2, 5]].transpose(1, 2).flatten(0, 1)
        landed = target.transpose(1, 2).reshape(BLOCKS, 32, -1, 128)[[6, 4]].flatten(0, 1)
        assert torch.equal(landed[:38], sent[:38]) and not landed[38:].any()


@pytest.mark.parametrize("dim_first", [True, False])
@pytest.mark.parametrize(("sending", "receiving"), [(2, 1), (1, 4)])
def test_recurrent_state_is_resharded_part_by_part(
    server, monkeypatch, dim_first, sending, receiving
):
    monkeypatch.setattr(_layout, "is_conv_state_dim_first", lambda: dim_first)
    tags = torch.arange(1, 4096.0)
    convolution, state = tags[: 80 * 3].view(80, 3), tags[1000:][: 8 * 6 * 4].view(8, 6, 4)

    def shard(rank, degree):
        own = torch.cat([part.chunk(degree)[rank] for part in convolution.split([16, 16, 48])])
        parts = own if dim_first else own.T, state.chunk(degree)[rank]
        spec = kv.MambaSpec(
            16,
            shapes=tuple(tuple(part.shape) for part in parts),
            dtypes=(torch.float32,) * 2,
            mamba_type=MambaAttentionBackendEnum.GDN_ATTN,
        )
        return spec, torch.cat([part.flatten() for part in parts]).view(torch.int8)

    def side(degree):
        spec, page = shard(0, degree)
        caches = [
            torch.zeros(BLOCKS, 1, 1, len(page) + 64, dtype=torch.int8)[..., :-64]
            for _ in range(degree)
        ]
        return server(spec, caches), caches

    (prefill, sources), (decode, targets) = side(sending), side(receiving)
    for rank, cache in enumerate(sources):
        cache[3] = shard(rank, sending)[1]
    hand_over(prefill, decode, Blocks(9, {0: (0, [3])}), Blocks(9, {0: (0, [5])}))
    for rank, cache in enumerate(targets):
        assert torch.equal(cache[5].flatten(), shard(rank, receiving)[1])


def test_a_lossy_codec_is_named_in_the_log_and_refused_on_packed_pages(server, monkeypatch):
    warnings = []
    monkeypatch.setattr(_worker.logger, "warning", lambda text, *args: warnings.append(text % args))
    source, target = (
        torch.randn(BLOCKS, KV_HEADS, 16, 128).bfloat16(),
        torch.zeros(BLOCKS, KV_HEADS, 16, 128).bfloat16(),
    )
    prefill = server(attention(1, 16), [source])
    assert not warnings
    decode = server(attention(1, 16), [target], settings={"codec": "int8", "same_host": False})
    assert "int8 codec is lossy" in warnings[0]
    hand_over(prefill, decode, *[Blocks(16, {0: (0, [2])})] * 2)
    assert 0 < (target[2] - source[2]).abs().max() < 0.04
    monkeypatch.setattr(_internals, "cpu_packing", lambda *_: "amx")
    with pytest.raises(ValueError, match="int8 codec cannot act .* packed"):
        server(attention(1, 16), [target], gpu=False, settings={"codec": "int8"})


def test_on_one_host_pages_move_exactly_whatever_the_codec(server, monkeypatch):
    said, source, target = [], torch.randn(BLOCKS, KV_HEADS, 16, 128).bfloat16(), pages()
    monkeypatch.setattr(_worker.logger, "info", lambda text, *args: said.append(text % args))
    prefill, decode = (
        server(attention(1, 16), [it], settings={"codec": "int4"}) for it in (source, target)
    )
    hand_over(prefill, decode, ONE_PAGE, ONE_PAGE)
    timing = decode[0].take_reports().loads[0][1]
    assert target[2].equal(source[2]) and (timing.transport, timing.codec) == ("cma", "raw")
    assert "exactly, which is faster than the int4 codec" in said[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gpu", [True, False])
def test_a_lossy_codec_scales_keys_by_channel_and_ignores_unwritten_slots(server, dtype, gpu):
    """On a CPU, vLLM's own kernel writes the pages. A wrong order would smear the outliers."""
    from vllm._custom_ops import cpu_attn_reshape_and_cache

    def written(keys, values, stale):
        cache = torch.full((BLOCKS, KV_HEADS, 32, 128), stale, dtype=dtype)
        if gpu:
            cache[2, :, :21] = torch.cat([keys, values], -1).transpose(0, 1)
        else:
            halves = cache.view(BLOCKS, KV_HEADS, 64, 64).chunk(2, dim=2)
            cpu_attn_reshape_and_cache(keys, values, *halves, torch.arange(64, 85), "vec")
        return cache

    keys, values = (2 * torch.rand(2, 21, KV_HEADS, 64) - 1).to(dtype)
    keys[:, :, 5] *= 100
    values[7] *= 100
    source, target = written(keys, values, 60000.0), written(0 * keys, 0 * values, 0.0)
    prefill = server(attention(1, 32), [source], gpu=gpu)
    decode = server(
        attention(1, 32), [target], gpu=gpu, settings={"codec": "int4", "same_host": False}
    )
    hand_over(prefill, decode, *[Blocks(21, {0: (0, [2])})] * 2)
    ordinary = (
        written(
            keys * 0 + (torch.arange(64) != 5),
            values * 0 + (torch.arange(21) != 7)[:, None, None],
            0.0,
        )
        > 0
    )
    assert 0 < (target - source).abs()[ordinary].max() < 0.1


def test_two_8_bit_formats_do_not_pass_for_each_other(server):
    def side(name):
        return server(attention(1, 16), [pages(dtype=torch.uint8)], cache_dtype=name)

    assert "dtype: fp8_e5m2; uint8 here" in failure_of(side("fp8_e4m3"), side("fp8_e5m2"))
    hand_over(side("fp8"), side("fp8_e4m3"), ONE_PAGE, ONE_PAGE)


def test_an_nvfp4_cache_is_not_resharded(server):
    def side(degree):
        spec = replace(attention(degree, 16), kv_quant_mode=kv.KVQuantMode.NVFP4)
        caches = [pages(KV_HEADS // degree, torch.uint8) for _ in range(degree)]
        return server(spec, caches, cache_dtype="nvfp4")

    assert "tensor-parallel degree 1" in failure_of(side(2), side(1))
    hand_over(side(2), side(2), ONE_PAGE, ONE_PAGE)


def test_an_offer_that_cannot_be_made_fails_the_load_at_once(server):
    prefill, decode = (server(attention(1, 16), [pages()]) for _ in range(2))
    assert "peer" not in failure_of(prefill, decode, offered=Blocks(16, {0: (0, [BLOCKS])}))
    assert prefill[0].poll().finished_sending == {"p"}


class Event:
    """Stands in for a CUDA event."""

    def __init__(self):
        self.done = threading.Event()
        self.query, self.synchronize = self.done.is_set, self.done.wait


def test_on_a_gpu_each_side_waits_for_its_own_step_and_not_for_the_next(server, monkeypatch):
    monkeypatch.setattr(kv.KVCacheConfig, "needs_kv_cache_zeroing", True)
    source, target = pages(), pages() * 0
    prefill, decode = server(attention(1, 16), [source]), server(attention(1, 16), [target])
    written, later, pages_free = Event(), Event(), Event()
    for step, event in (7, written), (8, later):
        prefill[0].sender.apply(StepMetadata(step))
        prefill[0].sender.end_step(None, event)
    decode[0].event = lambda: pages_free
    ask(prefill, decode, ONE_PAGE)
    offer(prefill, ONE_PAGE)
    for event in pages_free, written:
        assert not event.done.wait(0.2) and not target.any()
        event.done.set()
    eventually("the page lands with no further step", lambda: target[2].equal(source[2]), 20)
    assert_all_end_well(prefill, decode)


def test_a_load_waits_for_no_step_where_none_can_write_its_pages(server):
    source, target = pages(), pages() * 0
    prefill, decode = server(attention(1, 16), [source]), server(attention(1, 16), [target])
    decode[0].event = Event
    hand_over(prefill, decode, ONE_PAGE, ONE_PAGE)
    assert target[2].equal(source[2])


def test_a_stage_skips_the_groups_of_others_and_a_drafter_has_a_layer_of_its_own(server):
    elsewhere = [kv.KVCacheGroupSpec([], attention(1, 16))]
    first, last = (
        server(attention(1, 16), [pages()], layer=name, more_groups=elsewhere, stages=2)[0]
        for name in (LAYER, "mtp.layers.0.attn")
    )
    assert len(first._map.pages(Blocks(16, {0: (0, [2]), 1: (0, [3])}))) == 1
    assert first.engine.connect(last.engine.address).connected


def test_a_window_in_larger_pages_asks_only_for_what_the_sender_still_has(server):
    source, target = pages(), torch.zeros(BLOCKS, KV_HEADS, 64, 128).bfloat16()
    prefill, decode = server(attention(1, 16), [source]), server(attention(1, 64), [target])
    offered = blocks_of(
        {0: 0}, 100, [[0, 0, 0, 0, 0, 4, 6]], {0: Group(16, window=20, null_block=0)}
    )
    wanted = blocks_of({0: 0}, 100, [[0, 3]], {0: Group(64, window=20, null_block=0)}, [16])
    hand_over(prefill, decode, offered, wanted)
    assert target[3, :, 16:36].equal(torch.cat([source[4], source[6, :, :4]], dim=1))


def test_a_ring_moves_exactly_and_between_degrees_only_if_ranks_hold_copies(server):
    def ring(**more):
        return kv.CircularBufferSpec(16, num_kv_heads=2, head_size=64, dtype=torch.bfloat16, **more)

    source, targets = pages(), [pages() * 0 for _ in range(2)]
    lossy = {"codec": "int4", "same_host": False}
    prefill, decode = (
        server(ring(max_tp_shards=1), it, settings=lossy) for it in ([source], targets)
    )
    hand_over(prefill, decode, Blocks(70, {0: (0, [2])}), Blocks(70, {0: (0, [5])}))
    assert all(it[5].equal(source[2]) and not it[:5].any() for it in targets)
    one, two = server(ring(), [source])[0], server(ring(), targets)[0]
    with pytest.raises(kvferry.TransferError, match="heads"):
        two.engine.connect(one.engine.address)


@pytest.mark.parametrize(
    ("setting", "on_bare_tcp", "checked"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"checksum": False}, True, False),
        ({"checksum": True}, False, True),
    ],
)
def test_a_load_is_checked_where_tcp_alone_would_guard_it(
    server, monkeypatch, setting, on_bare_tcp, checked
):
    asked, real = [], receiver.gather
    monkeypatch.setattr(Sources, "need_checksum", lambda _: on_bare_tcp)
    monkeypatch.setattr(
        receiver, "gather", lambda *it, **how: asked.append(how["checksum"]) or real(*it, **how)
    )
    prefill, decode = (server(attention(1, 16), [pages()], settings=it) for it in ({}, setting))
    hand_over(prefill, decode, ONE_PAGE, ONE_PAGE)
    assert asked == [checked]


def test_tls_and_a_network_for_a_host(server, tmp_path):
    command = (
        "openssl req -x509 -days 1 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a "
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 -out c -keyout k"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_cert": "c", "tls_key": "k", "tls_ca": "c"}
    settings = {name: str(tmp_path / it) for name, it in files.items()} | {"host": "127.0.0.0/8"}
    prefill, decode = (server(attention(1, 16), [pages()], settings=settings) for _ in range(2))
    assert prefill[0].address.host == "127.0.0.1"
    hand_over(prefill, decode, ONE_PAGE, ONE_PAGE)
    assert "TLS" in failure_of(prefill, server(attention(1, 16), [pages()]))
