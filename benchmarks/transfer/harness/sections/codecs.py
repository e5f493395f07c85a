"""The codecs on a slow link, and what `kvferry plan` predicts for them."""

import json
import os
import tempfile
from pathlib import Path

from .. import kvferry
from ..links import far_host
from ..processes import output_of
from ..report import Targets, print_speeds, print_table
from ..workload import Plan

CODECS = ("raw", "lossless", "fp8", "int8", "int4")
TOKENS = 1024
# The default shape of `kvferry bench`.
CONFIG = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


def codecs(plan: Plan, targets: Targets) -> None:
    """each codec on links of 2 and 5 Gbit/s, against `plan`; and with no link at all"""
    requests = Plan([TOKENS], min(plan.repeat, 3), []).requests()

    def run(*flags: object) -> dict[str, kvferry.Result]:
        flags = (*kvferry.TCP, *flags)
        return {it: kvferry.bench("fragmented", requests, *flags, "--codec", it) for it in CODECS}

    with far_host() as host, host.listening() as port:
        for gigabits in 2, 5:
            results = run("--connect", f"{host.cable(gigabits).far}:{port}")
            rows = []
            for (codec, result), predicted in zip(results.items(), _predict(gigabits), strict=True):
                seconds, what = result.median(TOKENS), f"{codec} at {gigabits} Gbit/s"
                gain = results["raw"].median(TOKENS) / seconds
                if gigabits == 2 and codec != "raw":
                    share = 100 * gain / result.ratio
                    targets.at_least(f"{what}, its gain over its ratio", share, 90, "%")
                error = 100 * abs(predicted / seconds - 1)
                targets.at_most(f"{what}, the error of `plan`", error, 15, "%")
                times = [f"{it * 1e3:.0f}" for it in (seconds, predicted)]
                rows.append([codec, f"{result.ratio:.2f}x", f"{gain:.2f}x", *times])
            header = ["", "Smaller", "Faster", "Measured, ms", "Predicted, ms"]
            print_table(f"Codecs at {gigabits} Gbit/s, {TOKENS:,} tokens", header, rows)
    title = "Codecs on loopback, where both sides share the CPUs"
    print_speeds(title, [TOKENS], {name: [times] for name, times in run().items()})


def _predict(gigabits: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(CONFIG))
        cores = max(1, min(4, len(os.sched_getaffinity(0)) // 2))
        flags = ["--model", config, "--tokens", TOKENS, "--link", gigabits, "--cores", cores]
        printed = output_of([os.environ["KVFERRY"], "plan", *flags, "--json"])
    return [codec["transfer_s"] for codec in json.loads(printed)["codecs"]]
