"""The shapes and devices that a CPU server cannot run, on SGLang's own pools."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang.srt", reason="needs SGLang: see .ci/sglang-env")

from kvferry._serving.settings import Settings
from kvferry.sglang import _bootstrap, _internals
from processes import free_port
from ranks import KV_HEADS, OnGpu, hand_over, server
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

SLOTS, LAYERS = 256, 4
ON_CPU = {"device": "cpu", "enable_memory_saver": False}


@pytest.fixture(scope="module", autouse=True)
def published():
    publish(ServerArgs(model_path="dummy", device="cpu"), role="tokenizer")


@pytest.fixture(autouse=True)
def use(monkeypatch):
    def settings(**given):
        monkeypatch.setenv("KVFERRY_SETTINGS", json.dumps({"model_id": "m"} | given))

    settings()
    return settings


def attention(degree=1, page=1, dtype=torch.bfloat16, **more):
    heads = max(1, KV_HEADS // degree)
    return memory_pool.MHATokenToKVPool(SLOTS, page, dtype, heads, 64, LAYERS, **ON_CPU, **more)


def tensors(pool):
    groups = _internals.groups_of(pool, (KV_HEADS, KV_HEADS), 1)
    return [it.tensor for group in groups for it in group.buffers]


def filled(pool):
    for tensor in tensors(pool):
        tensor.copy_(
            torch.randn(tensor.shape)
            if tensor.is_floating_point()
            else torch.randint(99, tensor.shape)
        )
    return pool


def slots(pages, size):
    return [page * size + at for page in pages for at in range(size)]


@pytest.mark.parametrize(("sending", "receiving"), [(4, 1), (1, 4), (2, 4), (4, 2)])
def test_each_rank_gets_its_own_heads_across_degrees_and_page_sizes(sending, receiving):
    def own(tensor, rank, degree):
        return tensor[:, rank * KV_HEADS // degree :][:, : max(1, KV_HEADS // degree)]

    whole, sources = (
        tensors(filled(attention(page=16))),
        [attention(sending, 16) for _ in range(sending)],
    )
    for rank, pool in enumerate(sources):
        for ours, theirs in zip(tensors(pool), whole, strict=True):
            ours.copy_(own(theirs, rank, sending))
    targets, wanted = [attention(receiving) for _ in range(receiving)], [*range(200, 170, -1)]
    hand_over(server(sources), server(targets), 40, [[3, 9, 1]], [wanted], prefix=10)
    for rank, pool in enumerate(targets):
        for landed, theirs in zip(tensors(pool), whole, strict=True):
            assert landed[wanted].equal(own(theirs, rank, receiving)[slots([3, 9, 1], 16)[10:40]])
            assert not landed[:171].any()


@pytest.fixture(scope="module")
def made_for(saved, tmp_path_factory):
    """By codec: the settings that it needs."""
    model, folder = saved("llama"), tmp_path_factory.mktemp("codecs")
    for command in "calibrate --max-kl 0.0001", f"profile --ctx 256 --text {__file__}":
        flags = [*command.split(), "--model", model, "--out", folder / command.split()[0]]
        subprocess.run([sys.executable, "-m", "kvferry", *flags], check=True)
    return {
        "calibrated": {"codebook": str(folder / "calibrate")},
        "guided": {"profile": str(folder / "profile")},
    }


CODECS = {
    "raw": (1, 0),
    "lossless": (1.2, 0),
    "fp8": (1.9, 0.04),
    "int8": (1.7, 0.01),
    "int4": (3.1, 0.1),
    "guided": (3.1, 0.1),
    "calibrated": (2, 0.5),
}


def assert_codes(codec, source, target, copy_back=lambda: None):
    sent, wanted = [*range(1, 200, 2)], [*range(250, 150, -1)]
    (receiver,) = hand_over(server([source]), server([target]), 100, [sent], [wanted])
    copy_back()
    ours, theirs = torch.stack(tensors(target))[:, wanted], torch.stack(tensors(source))[:, sent]
    (smaller, most_error), timing = CODECS[codec], receiver._timing
    error = (ours - theirs).float().square().mean().sqrt()
    assert timing.bytes / timing.wire_bytes >= smaller
    assert 0 < error < most_error if most_error else error == 0
    return timing


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_acts_on_pages_of_one_token(codec, made_for, use):
    use(codec=codec, same_host=False, **made_for.get(codec, {}))
    assert_codes(codec, filled(attention()), attention())


@pytest.mark.skipif("cuda-stand-in" not in os.getenv("LD_LIBRARY_PATH", ""), reason="see .ci/run")
@pytest.mark.parametrize(("codec", "same_host"), [("raw", True), ("raw", False), ("int4", False)])
def test_a_cache_on_a_gpu_moves_while_the_metadata_stays_on_the_host(
    codec, same_host, use, monkeypatch
):
    on_gpu, start = [], Settings.start_engine

    def start_on_gpu(settings, layout, pools, listen):
        on_gpu.extend(map(OnGpu, pools))
        return start(settings, layout, on_gpu[-len(pools) :], listen)

    def copy_back():
        assert not any(it.any() for it in tensors(target))
        for it in on_gpu:
            it.copy_back()

    monkeypatch.setattr(Settings, "start_engine", start_on_gpu)
    use(codec=codec, same_host=same_host)
    target = attention()
    timing = assert_codes(codec, filled(attention()), target, copy_back)
    assert timing.transport == ("cuda-ipc" if same_host else "tcp")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_every_rank_gets_the_whole_latent(dtype):
    def pool():
        return memory_pool.MLATokenToKVPool(SLOTS, 4, dtype, 512, 64, LAYERS, **ON_CPU)

    source, targets = filled(pool()), [pool(), pool()]
    hand_over(server([source]), server(targets), 8, [[5, 2]], [[1, 7]])
    for landed, sent in zip(
        tensors(targets[0]) + tensors(targets[1]), tensors(source) * 2, strict=True
    ):
        assert landed[slots([1, 7], 4)].equal(sent[slots([5, 2], 4)])


def test_a_sparse_indexers_pages_move_whole():
    def pool():
        shape = {
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "index_head_dim": 128,
            "kv_cache_dim": 576,
        }
        return memory_pool.DSATokenToKVPool(
            SLOTS, 64, dtype=torch.bfloat16, layer_num=2, **shape, **ON_CPU
        )

    source, target = filled(pool()), pool()
    hand_over(server([source]), server([target]), 130, [[1, 3, 2]] * 2, [[4, 1]] * 2, prefix=64)
    for landed, sent in zip(
        *(it.index_k_with_scale_buffer for it in (target, source)), strict=True
    ):
        assert landed[[4, 1]].equal(sent[[3, 2]]) and not landed[2:4].any()


def test_a_window_has_pages_of_its_own_and_needs_equal_page_sizes():
    def pool(page=8):
        return SWAKVPool(SLOTS, 64, page, torch.bfloat16, KV_HEADS, 64, [0, 2], [1, 3], "cpu")

    source, target = filled(pool()), pool()
    hand_over(server([source]), server([target]), 29, [[4, 3, 2, 1], [7, 5]], [[9], [2]], prefix=24)
    for landed, sent in zip(tensors(target.swa_kv_pool), tensors(source.swa_kv_pool), strict=True):
        assert landed[16:21].equal(sent[40:45]) and not landed[21:].any()
    with pytest.raises(KVTransferError, match="page_size=4 here, page_size=8 there"):
        hand_over(server([source]), server([pool(4)]), 4, [[1], [1]], [[1], [1]])


def hybrid(degree, parts=(32, 32, 64)):
    sizes = {"intermediate_size": 64, "n_groups": 4, "num_heads": 8, "head_dim": 8, "state_size": 8}
    shape = Mamba2StateShape.create(tp_world_size=degree, conv_kernel=4, **sizes)
    params = Mamba2CacheParams(shape=shape, layers=[0, 1, 2])
    state = memory_pool.MambaPool(
        size=4, spec_state_size=0, cache_params=params, mamba_layer_ids=[0, 1, 2], device="cpu"
    )
    state.conv_shard_groups = parts
    heads = max(1, KV_HEADS // degree)
    return memory_pool.HybridLinearKVPool(SLOTS, torch.bfloat16, 1, heads, 64, [3], "cpu", state)


@pytest.mark.parametrize(("sending", "receiving"), [(2, 1), (1, 4)])
def test_recurrent_state_is_resharded_part_by_part_and_stays_exact(sending, receiving, use):
    use(codec="int4", same_host=False)
    whole = filled(hybrid(1)).mamba_pool.mamba_cache

    def shard(rank, degree):
        parts = whole.conv[0][:, 3].split([32, 32, 64], 1)
        convolution = torch.cat([it.chunk(degree, 1)[rank] for it in parts], 1)
        return convolution, whole.temporal[:, 3].chunk(degree, 1)[rank]

    sources, targets = ([hybrid(degree) for _ in range(degree)] for degree in (sending, receiving))
    for rank, cache in enumerate(it.mamba_pool.mamba_cache for it in sources):
        cache.conv[0][:, 3], cache.temporal[:, 3] = shard(rank, sending)
    hand_over(server(sources), server(targets), 2, [[1, 2], [3]], [[1, 2], [1]])
    for rank, cache in enumerate(it.mamba_pool.mamba_cache for it in targets):
        assert all(
            map(torch.equal, (cache.conv[0][:, 1], cache.temporal[:, 1]), shard(rank, receiving))
        )


def test_a_convolution_whose_parts_are_unknown_needs_equal_degrees():
    def side(degree):
        return server([hybrid(degree, parts=None) for _ in range(degree)])

    hand_over(side(2), side(2), 1, [[1], [1]], [[1], [1]])
    with pytest.raises(KVTransferError, match="differ"):
        hand_over(side(2), side(1), 1, [[1], [1]], [[1], [1]])


def test_two_8_bit_formats_do_not_pass_for_each_other():
    one, other = (server([attention(dtype=it)]) for it in (torch.float8_e4m3fn, torch.float8_e5m2))
    with pytest.raises(KVTransferError, match="float8_e5m2 here"):
        hand_over(one, other, 1, [[1]], [[1]])


def test_what_cannot_be_moved_is_refused_by_name():
    with pytest.raises(ValueError, match="laid out as hnd"):
        tensors(attention(kv_cache_layout="hnd"))
    pool = attention()
    groups, addresses = _internals.groups_of(pool, (2, 2), 1), pool.get_contiguous_buf_infos()[0]
    args = SimpleNamespace(kv_data_ptrs=addresses, state_types=[], state_data_ptrs=[])
    _internals.check_covered(groups, args)
    args.state_types, args.state_data_ptrs = [StateType.QSA_PENDING], [[4096]]
    with pytest.raises(ValueError, match="qsa_pending"):
        _internals.check_covered(groups, args)
    defaults = {name: getattr(ServerArgs(model_path="dummy"), name) for name in _internals._REFUSED}
    _internals.refuse_unsupported(SimpleNamespace(**defaults))
    for flag, value in ("attn_cp_size", 2), ("enable_hisparse", True):
        with pytest.raises(ValueError, match=flag.replace("_", "-")):
            _internals.refuse_unsupported(SimpleNamespace(**defaults | {flag: value}))


def test_a_hook_that_does_not_take_is_an_error():
    with pytest.raises(ValueError, match="cannot hook mem_cache.common.renamed"):
        _internals._replace_everywhere("mem_cache.common.renamed", print)
    with pytest.raises(ValueError, match="cannot hook SimpleNamespace.run_batch"):
        _internals._wrap(SimpleNamespace(), "run_batch", print)


def test_another_back_end_runs_no_hook_of_ours():
    script = """
import sys
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
assert get_kv_class(TransferBackend("fake"), KVClassType.SENDER).__name__ == "FakeKVSender"
assert HookRegistry._patched == {"sglang.srt.disaggregation.utils.get_kv_class"}
assert "kvferry.sglang._manager" not in sys.modules"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"KVFERRY_SETTINGS": "{"}
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("{", "is not JSON"), ("[]", "a JSON object"), ('{"lease": 1}', "'lease'")],
)
def test_wrong_settings_end_the_server_with_one_line(settings, cause, monkeypatch):
    from kvferry.sglang import _check_settings

    monkeypatch.setenv("KVFERRY_SETTINGS", settings)
    with pytest.raises(SystemExit, match=cause):
        _check_settings()


def test_only_a_holder_of_the_secret_names_workers(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "one secret of enough bytes")
    (manager,), port = server([attention()]), free_port()
    bootstrap, workers = (
        _bootstrap.BootstrapServer("127.0.0.1", port),
        ((manager.endpoint.address,),),
    )
    with pytest.raises(ValueError, match="403"):
        _bootstrap.register("127.0.0.1", port, 0, 1, workers, 1, "another")
    with pytest.raises(ValueError, match="have not all started"):
        manager.directory.find("127.0.0.1", port).result()
    _bootstrap.register("127.0.0.1", port, 0, 1, workers, 1, manager.settings.secret)
    monkeypatch.setenv("KVFERRY_SECRET", "another secret of enough bytes")
    with pytest.raises(ValueError, match="no server with this one's secret"):
        manager.directory.find("127.0.0.1", port).result()
    bootstrap.close()


def test_a_bootstrap_host_outside_the_networks_is_not_asked(use):
    use(prefill_networks=["127.0.0.2/32"])
    with pytest.raises(ValueError, match="outside prefill_networks"):
        server([attention()])[0].directory.find("127.0.0.1", free_port()).result()
