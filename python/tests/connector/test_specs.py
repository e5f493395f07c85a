"""Every kind of cache in the installed vLLM has been looked at."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

vllm = pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry._serving.blocks import Blocks
from kvferry._serving.workers import Place
from kvferry.vllm import _layout, _specs
from vllm.v1 import kv_cache_interface as kv

REFUSED_SPECS = {
    *("CrossAttentionSpec", "EncoderOnlyAttentionSpec"),
    *("HiSparseHotSpec", "HiSparseResidentSpec", "HiSparsePageSpec", "HiSparseHotPageSpec"),
    # No layer has these: they are parts or groups of other specs.
    *("ComponentSpec", "MultiComponentSpec", "ConvComponentSpec", "UniformTypeKVCacheSpecs"),
}
REFUSED_MANAGERS = {
    *("CrossAttentionManager", "_HiSparseAuxiliaryManager"),
    *("HiSparseHostManager", "HiSparseHotManager", "HiSparseDeviceManager"),
}


def descendants(root):
    """From the source, since many models' modules cannot be imported without a GPU."""
    bases, defines = [], re.compile(r"^\s*class \w+\([^)]*(Spec|Manager)\b", re.MULTILINE)
    for path in Path(vllm.__file__).parent.rglob("*.py"):
        if defines.search(source := path.read_text()):
            classes = (it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.ClassDef))
            bases += [
                (it.name, {ast.unparse(b).split(".")[-1] for b in it.bases}) for it in classes
            ]
    found = {root}
    while more := {name for name, own in bases if own & found} - found:
        found |= more
    return found - {root}


def test_no_spec_or_manager_is_unknown():
    specs = descendants("KVCacheSpec")
    assert {"MambaSpec", "MLAAttentionSpec"} <= specs
    assert not specs - _specs.ROWS - _specs.OPAQUE - {_specs.STATE} - _specs.RINGS - REFUSED_SPECS
    for name in _specs.ROWS & specs:
        assert not getattr(kv, name).__dataclass_fields__.keys() - _specs.KNOWN_FIELDS, name
    if hasattr(kv, "ManagerConfig"):
        assert (
            not descendants("SingleTypeKVCacheManager")
            - _specs.MANAGERS
            - _specs.RINGS
            - REFUSED_MANAGERS
        )


def latent(**fields):
    plain = {"num_kv_heads": 1, "head_size": 132, "dtype": torch.bfloat16}
    return kv.MLAAttentionSpec(64, **plain | fields)


def tokens_moved(monkeypatch, specs):
    """Of a prompt of 70 tokens, in one group on a GPU."""
    monkeypatch.setattr(_layout.CacheMap, "_holds_tokens_in_order", lambda _: True)
    monkeypatch.setattr(_layout, "Pages", lambda *_, tokens, **__: tokens)
    named = {f"layers.0.cache{'ab'[at]}": spec for at, spec in enumerate(specs)}
    policy = SimpleNamespace(manager_cls=object, params=None)
    group = SimpleNamespace(manager_config=policy, kv_cache_specs=named, block_size=64)
    described = SimpleNamespace(
        num_blocks=4, needs_kv_cache_zeroing=False, transfer_group_ids=[0], kv_cache_groups=[group]
    )
    model = SimpleNamespace(get_total_num_kv_heads=lambda: 1)
    config = SimpleNamespace(model_config=model, cache_config=SimpleNamespace(cache_dtype="auto"))
    caches = {name: torch.zeros(4, 1, 64, 132, dtype=it.dtype) for name, it in named.items()}
    cache_map = _layout.CacheMap(config, described, caches, Place(0, 1, 1))
    return len(cache_map.pages(Blocks(70, {0: (0, [1, 2])}))[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": torch.uint8, "cache_role": kv.SparseCacheRole.INDEXER},
        {"cache_role": kv.SparseCacheRole.INDEXER},
        {"dtype": torch.uint8},
        {"dtype": torch.uint8, "cache_dtype_str": "fp8_ds_mla", "state_content_bytes": 132},
        {"tokens_per_state": 4},
        {"num_head_slots": 1},
        *({"kv_quant_mode": it} for it in kv.KVQuantMode if it > kv.KVQuantMode.FP8_PER_TENSOR),
    ],
    ids=str,
)
def test_one_page_of_its_own_order_makes_its_group_move_whole(monkeypatch, fields):
    for specs in [latent(**fields), latent()], [latent(), latent(**fields)]:
        assert tokens_moved(monkeypatch, specs) == 128


def test_plain_pages_are_cut_by_token(monkeypatch):
    fp8 = replace(latent(), dtype=torch.uint8, kv_quant_mode=kv.KVQuantMode.FP8_PER_TENSOR)
    assert tokens_moved(monkeypatch, [latent(), fp8]) == 70


def test_a_spec_of_a_plugin_is_refused(monkeypatch):
    class NextYearsSpec(kv.MLAAttentionSpec):
        pass

    spec = NextYearsSpec(64, num_kv_heads=1, head_size=132, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="cannot move this model's NextYearsSpec"):
        tokens_moved(monkeypatch, [spec])
