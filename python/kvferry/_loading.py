"""Loads the model that a command names into `transformers`."""

import importlib.util
import shlex
import sys
from typing import Any


def _require(packages: list[str]) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        wanted = [name + ">=5" if name == "transformers" else name for name in missing]
        line = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
        raise ValueError(f"this Python lacks {', '.join(missing)}; run:\n  {line}")


def load(name: str, cuda: bool, dtype: str, nf4: bool, chunk: int) -> Any:
    """Returns its runner. Code that comes with a model is never run."""
    needed = ["numpy", "torch", "transformers"]
    _require(needed + ["accelerate"] * (cuda or nf4) + ["bitsandbytes"] * nf4)
    import torch
    import transformers

    from ._transformers import Runner

    if cuda and not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} finds no GPU; use --device cpu")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
    if cuda:
        options["device_map"] = "auto" if torch.cuda.device_count() > 1 else "cuda"
    if getattr(config, "quantization_config", None) is not None:
        _require(["accelerate"])
        options.setdefault("device_map", "cpu")
    elif nf4:
        options.setdefault("device_map", "cpu")
        stored = config.dtype or config.get_text_config().dtype or "bfloat16"
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=stored if dtype == "auto" else dtype,
        )
    kind = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.sub_configs:
        kind = transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    # `transformers` would fill them with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}; fetch it again"
        )
    return Runner(model, chunk=chunk)
