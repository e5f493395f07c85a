"""What makes two servers compute the same cache: their weights, and the settings that shape it."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._native import fingerprint
from .._serving.settings import Settings
from .._weights import checkpoint_files, local_folder
from . import _internals

# These load the model's own files. Others take weights from elsewhere, or make them up.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
# Any other field of a model's config is taken to shape the cache.
_NO_BEARING = {
    *("transformers_version", "auto_map", "name_or_path", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "return_dict"),
    *("initializer_range", "output_attentions", "output_hidden_states", "attention_dropout"),
}
# The kinds of RoPE whose angles do not depend on `max_position_embeddings`.
_ROPE_OF_ANY_LENGTH = {"default", "linear", "llama3", "mrope"}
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
_LONGEST_VALUE = 80


def identity(vllm_config: Any, settings: Settings) -> str:
    """One fact to a line, so that a refusal can name those that differ.

    It also refuses a profile or a codebook that was made for other weights.
    """
    folder, files = _weights(vllm_config)
    if not (files or settings.model_id):
        raise ValueError(
            "kvferry cannot tell which weights this server has, since they do not come from local "
            "files alone or can change; set model_id to one name on all servers that have the same"
        )
    # Where a folder has the weights in two forms, vLLM may not load the one that was calibrated.
    settings.check_weights((folder and checkpoint_files(folder)) or files)
    if settings.model_id:
        return f"model_id={settings.model_id}"
    facts = {"weights": fingerprint(files)} | _model_facts(vllm_config.model_config)
    for section, names in _SHAPING.items():
        facts |= {name: getattr(getattr(vllm_config, section), name, None) for name in names}
    if media := vllm_config.model_config.multimodal_config:
        facts |= {name: getattr(media, name, None) for name in _SHAPING_MEDIA}
    if folder and (quantisation := vllm_config.quant_config):
        named = (folder / name for name in quantisation.get_config_filenames())
        facts |= {file.name: json.loads(file.read_bytes()) for file in named if file.is_file()}
    return "\n".join(sorted(f"{name}={_brief(it)}" for name, it in _flattened("", facts)))


def _weights(vllm_config: Any) -> tuple[Path | None, list[Path]]:
    """The model's folder, and the files in it that were loaded. Both are empty if unknown."""
    model, load = vllm_config.model_config, vllm_config.load_config
    elsewhere = model.model_weights not in ("", None, model.model)
    if load.load_format not in _FROM_FILES or elsewhere or vllm_config.weight_transfer_config:
        return None, []
    folder = local_folder(_internals.modelscope_folder(model), model.revision, load.download_dir)
    return folder, _internals.loaded_files(folder, load) if folder else []


def _model_facts(model: Any) -> dict[str, Any]:
    facts = dict(_flattened("", model.hf_config.to_dict()))
    ropes = {it for name, it in facts.items() if "rope" in name and name.endswith("type")}
    ignored = _NO_BEARING | ({"max_position_embeddings"} if ropes <= _ROPE_OF_ANY_LENGTH else set())
    if "longrope" in ropes:
        trained = [it for name, it in facts.items() if "original_max_position" in name]
        facts["max_model_len is beyond the trained length"] = [
            model.max_model_len > it for it in trained
        ]
    return {
        name: value
        for name, value in facts.items()
        if not any(part in ignored or part.startswith("_") for part in name.split("."))
    }


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}" if name else str(key), inner)
    elif value is not None:
        yield name, int(value) if type(value) is float and value.is_integer() else value


def _brief(value: Any) -> str:
    def plain(it: Any) -> Any:
        return sorted(map(str, it)) if isinstance(it, set | frozenset) else str(it)

    text = json.dumps(value, default=plain, sort_keys=True).strip('"')
    short = len(text) <= _LONGEST_VALUE
    return (
        text if short else f"a value with the hash {hashlib.sha256(text.encode()).hexdigest()[:32]}"
    )
