"""Workers in one process, on vLLM's own specs: the shapes that CPU servers cannot show."""

from types import SimpleNamespace

import pytest
import torch
from servers import eventually

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry.vllm import _layout, _worker
from kvferry.vllm._messages import Blocks, Orders
from kvferry.vllm._params import Voucher
from kvferry.vllm._settings import Settings
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

BLOCKS, KV_HEADS, KEY_HEADS, LAYER = 8, 2, 4, "model.layers.0.attn"


def config(degree=1, **settings):
    parallel = SimpleNamespace(
        tensor_parallel_size=degree,
        pipeline_parallel_size=1,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
        data_parallel_index=0,
        world_size=degree,
        rank=0,
    )
    model = SimpleNamespace(
        model="m",
        is_encoder_decoder=False,
        get_total_num_kv_heads=lambda: KV_HEADS,
        hf_text_config=SimpleNamespace(linear_num_key_heads=KEY_HEADS),
    )
    transfer = SimpleNamespace(kv_connector_extra_config=settings)
    return SimpleNamespace(
        parallel_config=parallel, model_config=model, kv_transfer_config=transfer
    )


@pytest.fixture
def server(monkeypatch):
    """Makes one worker for each cache. `gpu` describes its pages as a GPU's."""

    def make(spec, caches, gpu=True, **settings):
        monkeypatch.setattr(_layout.CacheMap, "_holds_tokens_in_order", lambda _: gpu)
        described = kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroupSpec([LAYER], spec)])
        own, workers = config(len(caches), **settings), []
        for rank, cache in enumerate(caches):
            monkeypatch.setattr(_worker, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
            workers.append(_worker.Worker(own, described, Settings.of(own), {LAYER: cache}))
        return workers

    return make


def hand_over(prefill, decode, offered, wanted):
    voucher = Voucher("1" * 32, offered.tokens, "", (tuple(it.address for it in prefill),))
    for worker in decode:
        worker.carry_out(Orders(claims={"d": voucher}, loads={"d": wanted}))
    for worker in prefill:
        worker.carry_out(Orders(offers={"p": (voucher.ticket, offered)}))
    ended = []

    def all_have_ended():
        for results in [worker.poll() for worker in decode + prefill]:
            assert not results.failed_recving
            ended.extend([*results.finished_recving, *results.finished_sending])
        return sorted(ended) == ["d"] * len(decode) + ["p"] * len(prefill)

    eventually("every worker reports", all_have_ended, 20)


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
    decode = server(attention(1, 16), [target], codec="int8")
    assert "int8 codec is lossy" in warnings[0]
    hand_over(prefill, decode, *[Blocks(16, {0: (0, [2])})] * 2)
    assert 0 < (target[2] - source[2]).abs().max() < 0.04
    with pytest.raises(ValueError, match="int8 codec cannot act .* packed"):
        server(attention(1, 16), [target], gpu=False, codec="int8")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lease": 5}, "no setting 'lease'"),
        ({"checksum": "false"}, "must be a bool"),
        ({"host": "0.0.0.0"}, "address at which"),
        ({"codec": "zip"}, "is no codec"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Settings.of(config(**settings))


def test_a_request_can_name_only_the_hosts_that_the_settings_allow(monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)
    hosts = "127.0.0.1", "192.0.2.7", "198.51.100.7"
    assert list(map(Settings().may_dial, hosts)) == [True, False, False]
    monkeypatch.setenv("KVFERRY_SECRET", "s")
    assert list(map(Settings().may_dial, hosts)) == [True, True, True]
    assert list(map(Settings(prefill_networks=["192.0.2.0/24"]).may_dial, hosts)) == [
        False,
        True,
        False,
    ]
