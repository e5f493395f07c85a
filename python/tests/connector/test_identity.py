"""Which servers take each other's caches, by vLLM's real configs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry import Engine, Layout, Mismatch, Pool
from kvferry._serving.settings import Settings
from kvferry.vllm._identity import identity
from stand_in import configure
from vllm.engine.arg_utils import EngineArgs


@pytest.fixture(scope="module")
def model(unloaded):
    return unloaded()


def server(model, model_id="", **flags):
    flags = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"} | flags
    return identity(configure(EngineArgs(model=str(model), **flags)), Settings(model_id=model_id))


def refusal(*identities):
    def engine(model):
        layout = Layout.paged(model, "bf16", layers=1, kv_heads=1, head_bytes=64, pages=1)
        return Engine(layout, [Pool.shared(layout.pool_bytes())])

    ours, theirs = map(engine, identities)
    with ours, theirs, pytest.raises(Mismatch) as caught:
        ours.connect(theirs.address)
    return str(caught.value)


def rope(**fields):
    return {
        "hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | fields}
    }


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (rope(rope_theta=5e5), "rope_theta=500000 here, rope_parameters.rope_theta=10000 there"),
        (rope(rope_type="linear", factor=2.0), "rope_type=linear"),
        ({"hf_overrides": {"rms_norm_eps": 0.01}}, "rms_norm_eps=0.01 here"),
        ({"hf_overrides": {"a_field_of_next_year": True}}, "a_field_of_next_year=true here"),
        ({"quantization": "fp8"}, "quantization=fp8"),
        ({"dtype": "float16"}, "dtype=torch.float16 here"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "kv_cache_dtype_skip_layers"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_setting_that_shapes_the_cache_is_named_in_the_refusal(model, flags, named):
    said = refusal(server(model, **flags), server(model))
    assert named in said and "hidden_size" not in said
    assert server(model, "pair", **flags) == server(model, "pair")


def test_other_settings_and_the_folder_may_differ(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    flags = {"max_model_len": 512, "max_num_seqs": 3, "seed": 5, "served_model_name": "x"}
    flags |= {"enable_lora": True, "block_size": 32, "enable_prefix_caching": False}
    overrides = {"max_position_embeddings": 4096, "eos_token_id": 7}
    assert server(copy, hf_overrides=overrides, load_format="safetensors", **flags) == server(model)


def test_the_length_counts_where_it_changes_the_angles(model):
    factors = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
    long = rope(rope_type="longrope", original_max_position_embeddings=512, **factors)
    short, longer, longest = (server(model, max_model_len=it, **long) for it in (512, 600, 900))
    assert "max_model_len" in refusal(short, longer) and longer == longest


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_one_changed_weight_is_refused(model, tmp_path, name):
    def side(folder, change):
        folder = shutil.copytree(model, tmp_path / folder / "model")
        weights = load_file(model / "model.safetensors")
        weights["table"] = weights["table"].clone()
        weights["table"][3, 3] += change
        (folder / "model.safetensors").unlink()
        (torch.save if name.endswith("bin") else save_file)(weights, folder / name)
        return folder

    first = side("a", 0)
    assert "differ in model: weights=" in refusal(server(first), server(side("b", 0.5)))
    assert server(first) == server(shutil.copytree(first, tmp_path / "copy"))


def test_unknown_weights_need_a_model_id(model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    for folder, flags in (model, {"load_format": "dummy"}), (tmp_path, {}):
        with pytest.raises(ValueError, match="set model_id"):
            server(folder, **flags)
        assert server(folder, "ours", **flags) != server(folder, "theirs", **flags)
