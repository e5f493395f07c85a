"""The calibrated codec's transforms in torch, against the native ones."""

import contextlib
import hashlib
import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import kvferry
import pytest
import torch
from kvferry import Codebook, Engine, Layout, Pages, Region, TorchTransforms
from safetensors.torch import save_file

LAYERS, HEADS, DIM, PAGES, STEP = 24, 4, 16, 160, 0.125
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def write_codebook(path, layers=LAYERS, heads=HEADS, group=2, dim=DIM):
    """Its bases are seeded rotations, and each layer is predicted as a rotation of the last."""
    torch.manual_seed(0)
    width, tensors = 2 * group * dim, {}
    basis, turn = (torch.linalg.qr(torch.randn(width, width))[0] for _ in range(2))
    for layer, number in itertools.product(range(layers), range(heads // group)):
        own, shift = basis.roll(layer + number, 0), torch.randn(width)
        maps = {"analysis": (own, shift), "synthesis": (own.T, -own.T @ shift)}
        for name, (weight, bias) in (maps | {"prediction": (0.98 * turn, shift / 2)}).items():
            tensors[f"layers.{layer}.{number}.{name}.weight"] = weight.half().contiguous()
            tensors[f"layers.{layer}.{number}.{name}.bias"] = bias
    rates = [0.7**pair for pair in range(dim // 4)]
    chain = [
        {"index": n, "after": n - 1 if n else None, "frequencies": rates} for n in range(layers)
    ]
    for layer in chain[1::2]:
        layer |= {"interleaved": layer["index"] % 4 == 1, "rotary_start": 2, "units": [0.9, 1.09]}
    shape = {"kv_heads": heads, "head_dim": dim, "group_heads": group, "layers": chain}
    facts = json.dumps(
        shape | {"model": "m", "weights": "", "step": STEP, "ratio": 1, "mean_kl": 0}
    )
    content = facts.encode() + b"".join(it.numpy().tobytes() for _, it in sorted(tensors.items()))
    identity = hashlib.sha256(content).hexdigest()[:32]
    save_file(tensors, path, {"kvferry_codebook": "2", "id": identity, "facts": facts})
    return Codebook(path)


@pytest.fixture(scope="module")
def codebook(tmp_path_factory):
    return write_codebook(tmp_path_factory.mktemp("transforms") / "codebook")


def apart(cache):
    """Keys and values in regions of their own, with tokens before heads."""
    layout = Layout.paged(
        "m",
        "bf16",
        layers=LAYERS,
        kv_heads=HEADS,
        head_bytes=2 * DIM,
        pages=PAGES,
        tokens_first=True,
    )
    return layout, cache.bfloat16(), lambda pool: pool


def joined(cache, content="keys_and_values_f32"):
    """As vLLM has it on a GPU: each head of a page has, for each token, a key and then a value."""
    cell, shape = 8 * DIM, {"pages": PAGES, "page_tokens": 16, "heads": range(HEADS)}
    strides = {"token_stride": cell, "head_stride": 16 * cell, "page_stride": HEADS * 16 * cell}
    regions = [
        Region(
            n,
            "kv",
            cell,
            offset=n * PAGES * strides["page_stride"],
            content=content,
            total_heads=HEADS,
            **shape,
            **strides,
        )
        for n in range(LAYERS)
    ]
    pool = cache.permute(0, 2, 4, 3, 1, 5).contiguous()
    return Layout("m", "f32", regions), pool, lambda pool: pool.permute(0, 4, 1, 3, 2, 5)


def by_column(cache):
    """As on a CPU: each head of a page has its keys by channel, and then its values by token."""
    keys, values = cache.transpose(3, 4).unbind(1)
    pool = torch.stack([keys.transpose(3, 4).flatten(3), values.flatten(3)], 3)

    def read(pool):
        keys = pool[..., 0, :].unflatten(3, (DIM, 16)).transpose(3, 4)
        return torch.stack([keys, pool[..., 1, :].unflatten(3, (16, DIM))], 1).transpose(3, 4)

    return joined(cache, "key_columns_f32")[0], pool, read


def seeded_cache():
    cache = torch.randn(
        LAYERS, 2, PAGES, 16, HEADS, DIM, generator=torch.Generator().manual_seed(1)
    )
    # Tokens then resemble each other, so a wrong search costs bytes.
    cache[:, 1] += torch.linspace(-3, 3, DIM)
    cache[3, 0, 9, 5, 0, 1], cache[4, 1, 9, 6, 3, 2], cache[5, 1, 9, 7, 2, 3] = (
        torch.nan,
        -torch.inf,
        1e9,
    )
    return cache


@contextlib.contextmanager
def pair(layout, codebook, pools, transforms):
    settings = {"same_host": False, "codebook": codebook}
    with (
        Engine(layout, [pools[0]], transforms=transforms[0], **settings) as sender,
        Engine(layout, [pools[1]], transforms=transforms[1], **settings) as receiver,
    ):
        peer = receiver.connect(sender.address)

        def move(source, target):
            offer = sender.offer(source)
            return peer.pull(offer.ticket, target, codec="calibrated", checksum=True).wait()

        yield move


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arrange", [apart, joined, by_column])
def test_either_side_decodes_the_other_and_no_error_builds_up(arrange, device, codebook):
    layout, source, read = arrange(seeded_cache())
    source, order = source.to(device), torch.randperm(PAGES).tolist()
    wanted, sizes = read(source).float().cpu(), []
    for transforms in itertools.product([None, TorchTransforms], repeat=2):
        target = torch.zeros_like(source).cpu().to(device)
        with pair(layout, codebook, (source, target), transforms) as move:
            sizes.append(move(Pages(range(PAGES)), Pages(order)).wire_bytes)
        landed = read(target).float().cpu()[:, :, order]
        for exact in (
            (slice(None), slice(None), 0, slice(4)),
            (3, 0, 9, 5, 0),
            (4, 1, 9, 6, 3),
            (5, 1, 9, 7, 2),
        ):
            torch.testing.assert_close(landed[exact], wanted[exact], rtol=0, atol=0, equal_nan=True)
        errors = (landed - wanted).nan_to_num()[:, :, 1:-4].square().mean((1, 2, 3, 4, 5)).sqrt()
        # That of rounding up from 0.58, in every layer.
        assert errors.tolist() == pytest.approx([0.3 * STEP] * LAYERS, rel=0.02)
        assert (landed - wanted)[:, :, -1].std() < 0.06 * STEP
    assert max(sizes) < 1.02 * min(sizes)


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_pulled_tokens_are_written(device, codebook):
    layout, source, _ = apart(seeded_cache().nan_to_num(0, 0, 0).to(device))
    target, pages = (
        torch.zeros_like(source).cpu().to(device),
        Pages([2, 3, 4], tokens=range(37, 70)),
    )
    with pair(layout, codebook, (source, target), [TorchTransforms] * 2) as move:
        move(pages, pages)
    landed, wanted = (it.flatten(2, 3).float() for it in (target, source))
    assert (landed - wanted)[:, :, 37:70].abs().max() < STEP
    assert not (landed[:, :, :37].any() or landed[:, :, 70:].any())


@pytest.mark.parametrize("side", [0, 1])
def test_an_error_in_torch_fails_the_pull_or_changes_nothing(side, codebook):
    calls = itertools.count()

    class FailsOnce(TorchTransforms):
        def _after(self, *arguments):
            if next(calls) == 7:
                raise MemoryError("out of memory")
            return super()._after(*arguments)

    layout, source, _ = apart(seeded_cache().nan_to_num(0, 0, 0))
    target, pages = torch.zeros_like(source), Pages(range(PAGES))
    transforms = [FailsOnce if side == at else None for at in (0, 1)]
    with pair(layout, codebook, (source, target), transforms) as move:
        try:
            move(pages, pages)
        except kvferry.TransferError as error:
            assert side == 0 or "out of memory" in str(error)
        else:
            assert side == 0 and (target - source).abs().max() < 2 * STEP
    assert next(calls) > 7


def test_what_torch_cannot_code_is_refused(codebook):
    layout, pool, _ = apart(seeded_cache())
    with pytest.raises(ValueError, match="contiguous torch tensors"):
        Engine(
            layout,
            [kvferry.Pool.shared(pool.nbytes)],
            codebook=codebook,
            transforms=TorchTransforms,
        )
    with pytest.raises(ValueError, match="need a codebook"):
        Engine(layout, [pool], transforms=TorchTransforms)


@pytest.mark.parametrize(
    ("change", "changed", "usual"),
    [
        (torch.set_default_dtype, torch.float16, torch.float32),
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch.set_default_device, "meta", None),
        (torch.set_float32_matmul_precision, "medium", "highest"),
    ],
)
def test_torchs_global_settings_change_nothing(codebook, change, changed, usual):
    layout, source, _ = joined(seeded_cache().nan_to_num(0, 0, 0))
    targets, pages = [torch.zeros_like(source) for _ in range(2)], Pages(range(PAGES))
    try:
        for target, setting in zip(targets, (usual, changed), strict=True):
            change(setting)
            with pair(layout, codebook, (source, target), [None, TorchTransforms]) as move:
                move(pages, pages)
    finally:
        change(usual)
    torch.testing.assert_close(*targets, rtol=0, atol=1e-4)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("finaliser", ["drops", "closes", "waits"])
def test_a_finaliser_on_an_engines_thread_does_not_wait_for_it(codebook, finaliser, side):
    held, ready, ran = [], threading.Event(), threading.Event()

    class Collects(TorchTransforms):
        def _after(self, *arguments):
            ready.wait()
            if held and not ran.is_set():
                if finaliser == "closes":
                    engines[side].close()
                with pytest.raises(RuntimeError, match="outside finalisers"):
                    held[side].wait()
                held.clear() if finaliser == "drops" else None
                ran.set()
            return super()._after(*arguments)

    layout, source, _ = apart(seeded_cache())
    settings, pages = {"same_host": False, "codebook": codebook}, Pages(range(PAGES))
    engines = [
        Engine(layout, [source.clone()], transforms=Collects if at == side else None, **settings)
        for at in (0, 1)
    ]
    held.append(engines[0].offer(pages))
    peer = engines[1].connect(engines[0].address)
    held.append(peer.pull(held[0].ticket, pages, codec="calibrated"))
    ready.set()
    assert ran.wait(30)
    for engine in engines:
        engine.close()


def test_python_exits_in_the_middle_of_a_pull(tmp_path):
    script = """
import sys, time
from test_transforms import *
layout, source, _ = apart(seeded_cache())
how = {"same_host": False, "codebook": write_codebook(sys.argv[1]), "transforms": TorchTransforms}
sender, receiver = (Engine(layout, [source.clone()], **how) for _ in range(2))
peer, pages = receiver.connect(sender.address), Pages(range(PAGES))
offers = [sender.offer(pages) for _ in range(200)]
transfers = [peer.pull(it.ticket, pages, codec="calibrated") for it in offers]
time.sleep(0.3)"""
    command = [sys.executable, "-c", script, tmp_path / "codebook"]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=120)
