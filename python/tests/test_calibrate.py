"""`kvferry.calibrate`, and its codebook in the engine and in the command."""

import json
import re
import subprocess
import sys

import kvferry
import pytest
import torch
from kvferry import Codebook, Engine, Layout, Pages
from kvferry._serving.settings import Settings
from safetensors import safe_open
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "".join(f"{n * n:x} " for n in range(1300))
SHORT = {"num_hidden_layers": 1, "head_dim": 32, "max_position_embeddings": 384}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore:the texts have", "ignore:the model.s weights")


def command(*words):
    started = [sys.executable, "-m", "kvferry", *map(str, words)]
    return subprocess.run(started, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("model_type", "fields", "max_kl"),
    [("llama", {}, 2e-3), ("mistral", {"sliding_window": 300}, 2e-3), ("qwen3_5_text", {}, 2e-6)],
)
def test_it_agrees_with_the_command_and_its_kl_holds_there(
    model_type, fields, max_kl, saved, tmp_path
):
    folder, text = saved(model_type, **fields), tmp_path / "text.txt"
    ours, theirs, result = (tmp_path / name for name in ("ours", "theirs", "handoff.json"))
    text.write_text(TEXT)
    model = AutoModelForCausalLM.from_pretrained(folder)
    figures = kvferry.calibrate(model, [TEXT], out=ours, max_kl=max_kl)
    said = command(
        "calibrate", "--model", folder, "--text", text, "--max-kl", max_kl, "--out", theirs
    )
    ratio, int4_kl = map(float, re.search(r"([\d.]+)x smaller.* has (\S+)\.", said).groups())
    assert (figures["ratio"], figures["int4_kl"]) == pytest.approx((ratio, int4_kl), rel=0.15)
    assert Codebook(ours).weights == Codebook(theirs).weights != ""

    text.write_text(TEXT[3000:])
    flags = ["--ctx", "1024", "--codec", "calibrated"]
    command(
        "handoff", "--model", folder, "--text", text, *flags, "--codebook", ours, "--out", result
    )
    assert 0.25 < json.loads(result.read_text())["mean_kl"] / max_kl < 2.5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt2"])
def test_a_model_without_a_native_pass_gets_a_codebook_that_engines_use(
    model_type, device, saved, seeded, tmp_path
):
    model = seeded(model_type, sliding_window=300).eval().to(device)
    tokenizer, out = AutoTokenizer.from_pretrained(saved("llama")), tmp_path / "codebook"
    figures = kvferry.calibrate(model, TEXT, out=out, tokenizer=tokenizer)
    assert 0 < figures["mean_kl"] < figures["int4_kl"]
    # Its weights were in no files, so a connector takes it only on the user's word.
    with pytest.raises(ValueError, match="names no weights.* model_id"):
        Settings(codebook=str(out)).check_weights([out])
    Settings(codebook=str(out), model_id="mine").check_weights([out])

    ids = torch.tensor([tokenizer(TEXT[-256:], add_special_tokens=False).input_ids], device=device)
    with torch.no_grad():
        layers = model(ids, use_cache=True).past_key_values.layers
    cache = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
    source = cache.unflatten(3, (16, 16)).transpose(2, 3).bfloat16().contiguous().cpu()
    _, _, pages, heads, _, width = source.shape
    layout = Layout.paged("m", "bf16", layers=4, kv_heads=heads, head_bytes=2 * width, pages=pages)
    target, codebook, everything = torch.zeros_like(source), Codebook(out), Pages(range(pages))
    with (
        Engine(layout, [source], same_host=False, codebook=codebook) as sender,
        Engine(layout, [target], codebook=codebook) as receiver,
    ):
        offer, peer = sender.offer(everything), receiver.connect(sender.address)
        receipt = peer.pull(offer.ticket, everything, codec="calibrated").wait()
    assert receipt.bytes > 2.5 * receipt.wire_bytes
    assert 0 < (target - source).float().std() < 0.3 * source.float().std()


@pytest.fixture
def fit(saved, tmp_path):
    """Calibrates on few and short passages. Returns the figures and the codebook's layers."""
    tokenizer, out = AutoTokenizer.from_pretrained(saved("llama")), tmp_path / "codebook"

    def run(model, text=TEXT[:2200]):
        figures = kvferry.calibrate(model, text, out=out, tokenizer=tokenizer)
        with safe_open(out, "pt") as file:
            return figures, json.loads(file.metadata()["facts"])["layers"]

    run.tokenizer, run.out = tokenizer, out
    return run


def test_only_layers_with_a_cache_of_their_own_are_fitted(seeded, fit):
    fields = SHORT | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * ["sliding_attention", "full_attention"],
        "sliding_window": 128,
        "activation_sparsity_pattern": 4 * [0.0],
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
        "altup_num_inputs": 2,
    }
    model = seeded("gemma3n_text", **fields)
    layers = fit(model)[1]
    assert [it["index"] for it in layers] == [0, 1]
    # Each kind of layer has a base of its own.
    assert [it["frequencies"][8] for it in layers] == pytest.approx([1e-2, 1e-3])
    result = kvferry.handoff(model, list(range(200)), ctx=100, codec="calibrated", codebook=fit.out)
    assert result["raw_bytes"] == 2 * 100 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("cohere", {}, [(16, 1, True)]),
        ("glm", {}, [(8, 1, True)]),
        ("phi", {}, [(8, 1, False)]),
        ("nanochat", {}, [(16, -1, False)]),
        ("gpt2", {}, [(0, 0, False)]),
        (
            "smollm3",
            {"num_hidden_layers": 2, "no_rope_layers": [1, 0]},
            [(16, 1, False), (0, 0, False)],
        ),
    ],
)
def test_each_layers_rope_is_learned_from_the_model(model_type, fields, expected, seeded, fit):
    layers = fit(seeded(model_type, **SHORT | fields).bfloat16(), TEXT[:1200])[1]
    found = [
        (len(it["frequencies"]), sum(it["frequencies"][:1]), it["interleaved"]) for it in layers
    ]
    assert found == expected


def test_every_passage_begins_with_the_bos(seeded, fit):
    model, firsts = seeded("llama", **SHORT), []
    framing = TemplateProcessing(single="^ $A", special_tokens=[("^", 255)])
    fit.tokenizer.backend_tokenizer.post_processor = framing

    def note(_, inputs):
        firsts.extend(int(ids[0]) for ids in inputs[0] if len(ids) == 256)

    model.get_input_embeddings().register_forward_pre_hook(note)
    fit(model)
    assert set(firsts) == {255}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_scores_change_nothing_in_16_bits(dtype, seeded, fit):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    window = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
    model = seeded("qwen2", **SHORT | window | {"num_hidden_layers": 2, "rope_parameters": rope})
    with torch.no_grad():
        for attention in (it.self_attn for it in model.model.layers):
            for projection, bias in (attention.q_proj, 700), (attention.k_proj, 128):
                projection.bias[15::32], projection.weight[15::16] = bias, 0
    expected, figures = fit(model)[0], fit(model.to(dtype))[0]
    assert figures["ratio"] == pytest.approx(expected["ratio"], rel=0.15)
    assert figures["mean_kl"] < figures["int4_kl"]


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24])
def test_the_size_of_activations_changes_nothing(factor, seeded, fit):
    model = seeded("llama", **SHORT)
    expected, attention = fit(model)[0], model.model.layers[0].self_attn
    with torch.no_grad():
        for name, power in {"q_proj": -1, "k_proj": 1, "v_proj": 1, "o_proj": -1}.items():
            getattr(attention, name).weight *= factor**power
    assert fit(model)[0] == pytest.approx(expected, rel=0.05)


def test_the_kl_is_measured_on_passages_that_chose_nothing(seeded, fit):
    model = seeded("llama", **SHORT)
    # Of four passages the last is measured, and no other reaches the end of the text.
    runs = []
    for ending in TEXT[1024:1152], TEXT[2000:2128]:
        figures = fit(model, TEXT[:1024] + ending)[0]
        with safe_open(fit.out, "pt") as file:
            step = json.loads(file.metadata()["facts"])["step"]
            runs.append((step, file.get_tensor("layers.0.0.analysis.weight").tolist(), figures))
    assert runs[0][:2] == runs[1][:2]
    assert runs[0][2]["mean_kl"] != runs[1][2]["mean_kl"]
    figures = fit(model)[0]
    assert 0 < figures["kl_deviation"] < figures["mean_kl"] < figures["worst_kl"]


def test_what_cannot_be_calibrated_is_refused_and_writes_nothing(saved, seeded, tmp_path):
    tokenizer, out = AutoTokenizer.from_pretrained(saved("llama")), tmp_path / "codebook"
    latent = {"num_key_value_heads": 4, "kv_lora_rank": 16, "first_k_dense_replace": 4}
    for model, text, more, cause in [
        (seeded("deepseek_v3", **latent), TEXT, {}, "must cache keys and values"),
        (seeded("llama"), "short", {}, "needs at least"),
        (seeded("llama"), TEXT, {"tensor_parallel": 3}, "tensor_parallel 3 does not divide"),
        (seeded("llama"), TEXT, {"max_kl": 0}, "max_kl must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kvferry.calibrate(model, text, out=out, tokenizer=tokenizer, **more)
    assert not out.exists()
