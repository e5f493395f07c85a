"""The studies through `transformers`: against the native pass, and on models that have none."""

import json
import subprocess
import sys

import kvferry
import pytest
import torch
from kvferry import _native
from kvferry.__main__ import __file__ as script
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

TEXT = "".join(f"{n * n:x} " for n in range(400))
IDS = [(7 * n * n + n) % 250 + 2 for n in range(264)]
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 16, "v_head_dim": 24}
FOREIGN = {
    "gemma2": {"sliding_window": 100, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 70, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": MLA | {"first_k_dense_replace": 4},
    "gpt2": {},
    "lfm2": {"layer_types": 2 * ["conv", "full_attention"]},
    "bamba": {
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
pytestmark = pytest.mark.filterwarnings("ignore:a share is of the whole prompt")


@pytest.fixture
def command(tmp_path):
    """Runs the command in this process, which has imported torch already."""
    (tmp_path / "text").write_text(TEXT)

    def run(words, model, status=0):
        files = ["--model", model, "--text", tmp_path / "text", "--out", tmp_path / "out"]
        arguments = ["kvferry", *words.split(), *map(str, files)]
        assert _native.main([sys.executable, script], arguments) == status
        return None if status else json.loads((tmp_path / "out").read_text())

    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "fields"), [("mistral", {"sliding_window": 100}), ("qwen3_5_text", {})]
)
def test_both_runners_write_the_same_results(model_type, fields, device, saved, command):
    folder = saved(model_type, **fields)

    def both(words):
        runners = "--runner native", f"--runner transformers --device {device}"
        results = [command(f"{words} --ctx 300 --precision f32 {it}", folder) for it in runners]
        assert results[0].keys() == results[1].keys()
        return results

    ours, theirs = both("profile --chunk 128 --generate 4")
    for key in "token_ids_sha256_u32le", "kv_layers_hf_index", "weights_fingerprint", "model":
        assert theirs[key] == ours[key]
    assert theirs["generated"]["first_answer"] == ours["generated"]["first_answer"]
    for name, summary in ours["overall"].items():
        assert theirs["overall"][name]["mean"] == pytest.approx(summary["mean"], rel=2e-3)

    ours, theirs = both("sparse --keep 0.1 --policy top-k,quest --no-codes")
    assert "transformers" in theirs["machine"]
    for own, other in zip(ours["results"], theirs["results"], strict=True):
        for key in "mean_kl", "mass_kept", "bytes_per_step":
            assert other[key] == pytest.approx(own[key], rel=0.05)

    ours, theirs = both("handoff --codec raw,int4")
    for own, other in zip(ours["runs"], theirs["runs"], strict=True):
        assert (other["bytes"], len(other["layers"])) == (own["bytes"], len(own["layers"]))
        assert other["mean_kl"] == pytest.approx(own["mean_kl"], rel=0.05)
        logprobs = [it["retrieval"]["mean_logprob"] for it in (own, other)]
        assert logprobs[1] == pytest.approx(logprobs[0], rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", FOREIGN)
def test_a_model_without_a_native_pass_is_studied(model_type, device, seeded):
    model = seeded(model_type, **FOREIGN[model_type]).eval().to(device)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = model(torch.tensor([IDS], device=device)).logits[:, 200:]
    logits = []
    model.register_forward_hook(lambda _, __, output: logits.append(output.logits))

    runs = kvferry.handoff(model, IDS, ctx=200, codec=["lossless", "int8", "int4"])["runs"]
    assert [it["logits_identical"] for it in runs] == [True, False, False]
    assert 0 < 10 * runs[1]["mean_kl"] < runs[2]["mean_kl"]
    if model_type == "deepseek_v3":
        assert runs[2]["raw_bytes"] == 4 * 200 * (32 + 64) * 2 > 2.8 * runs[2]["bytes"]

    few, every = kvferry.sparse(model, IDS, ctx=200, policy="top-k", keep=[0.05, 1])["results"]
    assert every["mean_kl"] == 0 < few["mean_kl"]
    # Both studies' exact runs are the model's own, but for the cache's rounding to bf16.
    for exact in logits[0], logits[-1]:
        assert (exact - expected).std() < 0.01 * expected.std()


def test_a_model_that_resumes_only_token_by_token_is_not_cut_into_chunks(seeded):
    layers = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    model = seeded("jamba", **layers, num_experts=1, use_mamba_kernels=False).eval()
    whole, cut = (kvferry.profile(model, IDS, ctx=100, chunk=it)["overall"] for it in (100, 30))
    assert cut["top1"] == pytest.approx(whole["top1"], rel=1e-5)
    with torch.no_grad():
        expected, logits = model(torch.tensor([IDS[:80]])).logits[:, 16:], []
    model.register_forward_hook(lambda _, __, output: logits.append(output.logits))
    assert kvferry.handoff(model, IDS, ctx=16)["logits_identical"]
    assert (torch.cat(logits, 1)[:, :64] - expected).std() < 0.003 * expected.std()


def test_the_command_turns_to_transformers_by_itself(saved, command, capfd):
    folder = saved("gpt2")
    assert command("handoff --ctx 100", folder)["logits_identical"]
    assert "running it in transformers" in capfd.readouterr().err
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.h.1.attn.c_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    command("profile --ctx 100", folder, status=1)
    assert "the checkpoint lacks 1 tensors" in capfd.readouterr().err


def test_quantised_weights_give_the_native_figures(saved, command, tmp_path):
    folder, stored = saved("llama"), tmp_path / "nf4"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4).save_pretrained(stored)
    AutoTokenizer.from_pretrained(folder).save_pretrained(stored)
    words = "profile --ctx 64 --precision f32"
    expected = command(f"{words} --weights nf4", folder)["overall"]["top1"]["mean"]
    for model, flags in (folder, "--weights nf4"), (stored, ""):
        result = command(f"{words} --runner transformers {flags}", model)
        assert result["weights"] == "nf4"
        assert result["overall"]["top1"]["mean"] == pytest.approx(expected, rel=2e-3)


def test_without_torch_the_message_has_the_line_that_installs_it(saved, tmp_path):
    hide = (
        "import sys; sys.modules['torch'] = None; from kvferry.__main__ import main; exit(main())"
    )
    flags = ["calibrate", "--model", saved("gpt2"), "--out", tmp_path / "out"]
    run = subprocess.run(
        [sys.executable, "-c", hide, *flags], capture_output=True, text=True, check=False
    )
    assert run.returncode == 1
    assert f"{sys.executable} -m pip install torch\n" in run.stderr


def test_bad_requests_are_refused_and_a_failed_prefill_ends_the_handoff(seeded):
    model = seeded("llama")
    for study, options, cause in [
        (kvferry.sparse, {"keep": 0}, "above 0"),
        (kvferry.sparse, {"policy": "best"}, "expected top-k"),
        (kvferry.sparse, {"dense_layers": [9]}, "dense_layers names layer 9"),
        (kvferry.handoff, {"codec": "calibrated"}, "needs a codebook"),
        (kvferry.handoff, {"ctx": 201}, "too short for ctx 201"),
    ]:
        with pytest.raises(ValueError, match=cause):
            study(model, IDS, **{"ctx": 200} | options)

    prefills = []

    def fail_the_streamed_one(_, inputs, __):
        prefills.extend(it for it in inputs if it.shape[1] == 200)
        if len(prefills) == 2:
            raise KeyboardInterrupt

    model.model.layers[2].mlp.register_forward_hook(fail_the_streamed_one)
    with pytest.raises(KeyboardInterrupt):
        kvferry.handoff(model, IDS, ctx=200)
