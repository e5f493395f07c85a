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
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "".join(f"{n * n:x} " for n in range(1300))
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore:the texts have")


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
