"""The model, the slowed link and the form of a figure, for the benchmarks of both frameworks."""

import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_folder(download: bool = True) -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files, local_files_only=not download))


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the least and the most."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def own_network() -> None:
    """Makes sure that the loopback device, which is going to be slowed, is nobody else's."""
    if "UP" in subprocess.check_output(["ip", "link"], text=True):
        raise SystemExit("error: this network is in use; run it under `unshare -rn`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def limit_link(bytes_per_s: float) -> None:
    """0 lifts the limit."""
    burst = min(max(128 << 10, bytes_per_s / 2000), 4 << 20)
    kind = (
        f"tbf rate {8 * bytes_per_s:.0f}bit burst {burst:.0f} limit 16mb"
        if bytes_per_s
        else "noqueue"
    )
    subprocess.run(["tc", *f"qdisc replace dev lo root {kind}".split()], check=True)
