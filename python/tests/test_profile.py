"""`kvferry.profile`, against eager attention and against the command."""

import csv
import json
import subprocess
import sys
import weakref

import kvferry
import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

IDS = [(7 * n * n + n) % 250 + 2 for n in range(600)]
TEXT = "".join(f"{n * n:x} " for n in range(400))
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 24}
CASES = {
    "llama": {},
    "mistral": {"sliding_window": 100},
    "qwen3_5_text": {},
    # These have no native pass. They bring a soft cap, sinks, MLA and learned positions.
    "gemma2": {"sliding_window": 300, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 70, "num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": MLA | {"first_k_dense_replace": 4},
    "gpt2": {},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*positions to sample")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("model_type", CASES)
def test_rows_agree_with_eager_attention(model_type, device, seeded, tmp_path):
    model = seeded(model_type, **CASES[model_type]).eval().to(device)
    result = kvferry.profile(model, IDS, ctx=600, queries=8, chunk=280, rows=tmp_path / "rows.csv")
    model.set_attn_implementation("eager")
    with torch.no_grad():
        eager = model(torch.tensor([IDS], device=device), output_attentions=True).attentions
    by_layer = dict(
        zip(result["kv_layers_hf_index"], [it for it in eager if it is not None], strict=True)
    )
    with open(tmp_path / "rows.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(by_layer) * 4 * 8
    for row in rows:
        weights = by_layer[int(row["layer"])][0, int(row["qhead"]), int(row["pos"])]
        weights = (weights / weights.sum()).cpu()
        expected = weights.max(), weights[int(row["pos"])], weights[:4].sum()
        measured = [float(row[key]) for key in ("top1", "self_mass", "first4_sink_mass")]
        assert measured == pytest.approx(list(map(float, expected)), rel=2e-3, abs=1e-7)


def test_it_writes_the_file_that_the_command_writes(saved, tmp_path):
    folder = saved("llama")
    (tmp_path / "text").write_text(TEXT)
    flags = f"--model {folder} --text text --ctx 500 --precision f32 --out native.json"
    for command in f"profile {flags}", "report native.json python.json --threshold 0.1":
        if command.startswith("report"):
            model = AutoModelForCausalLM.from_pretrained(folder)
            returned = kvferry.profile(model, TEXT, ctx=500, out=tmp_path / "python.json")
        subprocess.run(
            [sys.executable, "-m", "kvferry", *command.split()], cwd=tmp_path, check=True
        )
    native, ours = (
        json.loads((tmp_path / f"{it}.json").read_text()) for it in ("native", "python")
    )
    assert ours == returned
    assert set(native) == set(ours)
    assert ours["token_ids_sha256_u32le"] == native["token_ids_sha256_u32le"]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_no_n_by_n_matrix_is_built(model_type, seeded):
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                assert result.shape.count(600) < 2, function
            return result

    model = seeded(model_type, **CASES[model_type])
    with Watch():
        kvferry.profile(model, IDS, ctx=600)


class PeakMemory(TorchFunctionMode):
    """The most bytes that tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if (
            type(result) is torch.Tensor
            and id(storage := result.untyped_storage()) not in self.held
        ):
            self.held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, id(storage))
            self.peak = max(self.peak, sum(self.held.values()))
        return result


def test_beyond_the_cache_memory_follows_the_chunk_and_not_the_prompt(seeded):
    layers = ["linear_attention", "full_attention"]
    shape = {"num_hidden_layers": 2, "layer_types": layers, "intermediate_size": 2048}
    model = seeded("qwen3_5_text", **shape, num_key_value_heads=1, head_dim=16)

    def peak(ctx, chunk):
        with PeakMemory() as memory:
            kvferry.profile(model, IDS * 4, ctx=ctx, chunk=chunk)
        return memory.peak

    short = peak(512, 256)
    assert peak(2048, 256) < 1.1 * short < peak(2048, 2048) / 4


def test_an_sdpa_model_is_left_as_it_was_after_an_exception_too(seeded):
    model = seeded("llama").train()
    tokens = torch.tensor([IDS[:20]])
    before = model(tokens).logits

    def fail(*_):
        raise KeyboardInterrupt

    kvferry.profile(model, IDS, ctx=100)
    with model.model.layers[2].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        kvferry.profile(model, IDS, ctx=100)
    assert model.config._attn_implementation == "sdpa"
    assert all(module.training for module in model.modules())
    assert torch.equal(model(tokens).logits, before)


def test_bad_requests_are_refused(seeded, tmp_path):
    model = seeded("llama")
    for text, ctx, cause in [
        (IDS, 601, "600 tokens, too short"),
        (IDS, 4, "ctx must be from 8"),
        (IDS * 9, 4096, "beyond the 2048 positions"),
        ([999] * 50, 50, "outside the model's vocabulary"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kvferry.profile(model, text, ctx=ctx)
    with pytest.raises(OSError, match="folder"):
        kvferry.profile(model, IDS, ctx=50, out=tmp_path)


def test_compiled_and_wrapped_models_give_the_profile_of_the_model_within(seeded):
    model, ids = seeded("llama"), list(range(64))
    expected = kvferry.profile(model, ids, ctx=64)["overall"]
    compiled = torch.compile(model, backend="eager")
    for wrapped in compiled, torch.nn.DataParallel(compiled):
        assert kvferry.profile(wrapped, ids, ctx=64)["overall"] == expected
    model.base_model.compile(backend="eager")
    assert kvferry.profile(model, ids, ctx=64)["overall"] == expected


def test_a_full_disk_leaves_the_profile_on_the_exception(seeded):
    with pytest.raises(OSError, match="free some space") as raised:
        kvferry.profile(seeded("llama").eval(), IDS, ctx=64, out="/dev/full")
    assert raised.value.profile["ctx"] == 64
