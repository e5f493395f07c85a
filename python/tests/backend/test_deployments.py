"""Other models and ways to run real servers. Each starts its own, so they run before a release."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import Process, free_port, prompt, running
from sglang_servers import (
    FLAGS,
    Server,
    assert_no_page_is_held,
    other_architectures,
    router,
    sglang,
)
from transformers import AutoModelForCausalLM

RADIX = "--disaggregation-decode-enable-radix-cache"
# Each rank needs a CPU of its own, or one that it is told to share.
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


def assert_answers_as_transformers(front, folder, tolerance=1e-3):
    model, long = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt(700, 1)
    rounds = (
        [prompt(30, 2)],
        [long, prompt(127, 3), prompt(128, 4)] * 2,
        [long[:400] + prompt(99, 5)],
    )
    for prompts in rounds:
        for tokens, answer in zip(
            prompts, ThreadPoolExecutor(8).map(front.generate, prompts), strict=True
        ):
            ours, new, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
            with torch.no_grad():
                logits = model(torch.tensor([[*tokens, *new[:-1]]])).logits[0, len(tokens) - 1 :]
            theirs = logits.log_softmax(-1)[range(len(new)), new]
            assert ours == pytest.approx(theirs.tolist(), abs=tolerance)


def check(model, logs, prefill_flags, decode_flags, settings=None, tolerance=1e-3):
    def start(role, flags):
        ranks = TWO_RANKS if "-size 2" in flags else {}
        return sglang(model, logs / role, role, f"--dtype float32 {flags}", settings, **ranks)

    with (
        running(start("prefill", prefill_flags), start("decode", decode_flags)) as (
            prefill,
            decode,
        ),
        running(router([prefill], [decode], logs / "router")) as (front,),
    ):
        assert_answers_as_transformers(front, model, tolerance)
        assert_no_page_is_held(prefill, decode)
        return [decode.metric(f"kvferry_{it}_total") for it in ("bytes", "wire_bytes")]


def test_two_tensor_parallel_ranks_to_two_data_parallel_ones(saved, tmp_path):
    check(saved("llama"), tmp_path, "--tp-size 2 --page-size 16", "--dp-size 2")


def test_two_data_parallel_ranks_to_two_tensor_parallel_ones(saved, tmp_path):
    prefill = "--dp-size 2 --load-balance-method round_robin --disable-overlap-schedule"
    check(saved("llama"), tmp_path, prefill, f"--tp-size 2 {RADIX}")


def test_two_pipeline_stages_on_each_side(saved, tmp_path):
    check(saved("llama"), tmp_path, "--pp-size 2", "--pp-size 2")


def test_a_sliding_window(saved, tmp_path):
    """In one pool: SGLang's attention for CPUs reads the wrong slots of a window's own pool."""
    kinds = ["sliding_attention", "full_attention"] * 2
    model = saved("gemma3_text", sliding_window=64, layer_types=kinds, query_pre_attn_scalar=64)
    check(model, tmp_path, *["--page-size 16 --disable-hybrid-swa-memory"] * 2)


def test_the_calibrated_codec_at_the_default_page_size(saved, tmp_path):
    model, codebook = saved("llama"), str(tmp_path / "codebook")
    flags = f"--model {model} --max-kl 0.0001 --out {codebook}".split()
    subprocess.run([sys.executable, "-m", "kvferry", "calibrate", *flags], check=True)
    settings = {"same_host": False, "codec": "calibrated", "codebook": codebook}
    held, sent = check(model, tmp_path, "", RADIX, settings, tolerance=0.1)
    assert held / sent > 3


def test_the_example_serves(saved, tmp_path):
    model, port = saved("llama"), free_port()
    names = "PREFILL_PORT", "DECODE_PORT", "BOOTSTRAP_PORT", "METRICS_PORT"
    variables = {name: str(free_port()) for name in names} | {"ROUTER_PORT": str(port)}
    variables["SGLANG_DISABLED_MODEL_ARCHS"] = other_architectures()
    flags = [
        *FLAGS,
        "--dtype",
        "float32",
        "--disaggregation-decode-retraction-backup",
        "cpu_tensor",
    ]
    script = Path(__file__).parents[3] / "examples" / "serve-sglang"
    front = Server(port, [script, model, *flags], tmp_path / "log", variables)
    front.health_path = "/readiness"
    try:
        front.wait_until_up()
        assert_answers_as_transformers(front, model)
    finally:
        Process.stop(front)  # On a SIGTERM the script ends its servers.
