"""Runs kvferry or a peer once, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    model: str
    text: Path
    ctx: int
    threads: int

    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in vars(self).items()]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    resident_mib: float
    means: dict[str, float] | None = None


def execute(command: Sequence[str | Path], **environment: str) -> tuple[str, float]:
    """Returns the command's output and its peak resident size in MiB."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        return out.read(), usage.ru_maxrss / 1024


def overall_means(profile: Path) -> dict[str, float]:
    overall = json.loads(profile.read_text())["overall"]
    return {metric: summary["mean"] for metric, summary in overall.items()}


def kvferry(binary: Path, precision: str, isa: str, work: Workload) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "attention.json")
        command = [str(binary), "profile", *work.flags(), f"--precision={precision}"]
        _, resident = execute([*command, f"--out={out}"], KVFERRY_ISA=isa)
        return Measurement(json.loads(out.read_text())["prefill_s"], resident, overall_means(out))


def transformers(dtype: str, work: Workload) -> Measurement:
    script = Path(__file__).with_name("transformers_prefill.py")
    out, resident = execute([sys.executable, script, *work.flags(), f"--dtype={dtype}"])
    return Measurement(float(out), resident)


def llama_cpp(binary: Path, gguf: Path, flash: str, work: Workload) -> Measurement:
    # Its own warm-up would run the whole prompt a second time, so a short prompt goes first.
    flags = f"-p 256,{work.ctx} -n 0 -r 1 -t {work.threads} -fa {flash} --no-warmup -o json"
    out, resident = execute([binary, "-m", gguf, *flags.split()])
    return Measurement(json.loads(out)[-1]["avg_ns"] / 1e9, resident)


def peak_gflops(kernel_rates: Path, threads: int) -> float:
    """The rate of a register-only f32 multiply-add loop."""
    out, _ = execute([kernel_rates, "f32 peak"], RAYON_NUM_THREADS=str(threads), KVFERRY_ISA="")
    return float(out.split()[-2])
