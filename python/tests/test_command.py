"""The wheel's command, whose jobs start a second Python process."""

import json
import subprocess
import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("kvferry")


def test_the_main_job_runs_outside_the_checkout(saved, tmp_path):
    flags = ["--model", saved("llama"), "--ctx", "256", "--out", "results"]
    subprocess.run([COMMAND, "measure", *flags], cwd=tmp_path, check=True)
    written = {path.name for path in (tmp_path / "results").iterdir()}
    assert written >= {"attention.json", "transfer.json", "report.html"}


def test_a_hybrid_models_handoff_is_bit_exact_and_its_state_passes_a_lossy_codec(saved, tmp_path):
    (tmp_path / "text").write_text("".join(f"{n * n:x} " for n in range(200)))
    results, model = {}, saved("qwen3_5_text")
    for codec in "raw", "lossless", "int4":
        flags = f"--model {model} --text text --ctx 320 --codec {codec} --out out.json"
        subprocess.run([COMMAND, "handoff", *flags.split()], cwd=tmp_path, check=True)
        results[codec] = json.loads((tmp_path / "out.json").read_text())
    assert [it["logits_identical"] for it in results.values()] == [True, True, False]
    keys_and_values, state = 320 * 2 * 2 * 64 * 2, 3 * (4 * 64 * 64 + 3 * 512) * 4
    assert results["raw"]["bytes"] == keys_and_values + state
    assert 3 < keys_and_values / (results["int4"]["bytes"] - state) < 3.3


def test_a_usage_error_exits_with_2():
    assert subprocess.run([COMMAND, "measure"], capture_output=True, check=False).returncode == 2
