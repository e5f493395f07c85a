"""Which weights a vLLM server has loaded, and which of its settings shape the cache."""

import json
from pathlib import Path
from typing import Any

from .._serving.identity import config_facts, describe
from .._serving.settings import Settings
from .._weights import local_folder
from . import _internals

# These load the model's own files. Others take weights from elsewhere, or make them up.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_SHAPING = {
    "model_config": (
        *("dtype", "quantization", "quantization_config", "disable_sliding_window"),
        "model_class_overrides",
    ),
    "cache_config": (
        *("kv_cache_dtype_skip_layers", "sliding_window_cache_dtype", "mamba_cache_dtype"),
        "mamba_ssm_cache_dtype",
    ),
    "attention_config": ("indexer_kv_dtype", "use_non_causal"),
}
_SHAPING_MEDIA = ("mm_processor_kwargs", "video_pruning_rate", "video_pruning_method")


def identity(vllm_config: Any, settings: Settings) -> str:
    folder, files = _weights(vllm_config)
    return describe(settings, folder, files, lambda: _facts(vllm_config, folder))


def _facts(vllm_config: Any, folder: Path | None) -> dict[str, Any]:
    model = vllm_config.model_config
    facts = config_facts(model.hf_config.to_dict(), model.max_model_len, "max_model_len")
    for section, names in _SHAPING.items():
        facts |= {name: getattr(getattr(vllm_config, section), name, None) for name in names}
    if media := vllm_config.model_config.multimodal_config:
        facts |= {name: getattr(media, name, None) for name in _SHAPING_MEDIA}
    if folder and (quantisation := vllm_config.quant_config):
        named = (folder / name for name in quantisation.get_config_filenames())
        facts |= {file.name: json.loads(file.read_bytes()) for file in named if file.is_file()}
    return facts


def _weights(vllm_config: Any) -> tuple[Path | None, list[Path]]:
    """The model's folder, and the files in it that were loaded. Both are empty if unknown."""
    model, load = vllm_config.model_config, vllm_config.load_config
    elsewhere = model.model_weights not in ("", None, model.model)
    if load.load_format not in _FROM_FILES or elsewhere or vllm_config.weight_transfer_config:
        return None, []
    folder = local_folder(_internals.modelscope_folder(model), model.revision, load.download_dir)
    return folder, _internals.loaded_files(folder, load) if folder else []
