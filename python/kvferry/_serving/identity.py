"""What makes two servers compute the same cache: their weights, and the settings that shape it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._native import fingerprint
from .._weights import checkpoint_files
from .settings import Settings

# Any other field of a model's config is taken to shape the cache.
_NO_BEARING = {
    *("transformers_version", "auto_map", "name_or_path", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "return_dict"),
    *("initializer_range", "output_attentions", "output_hidden_states", "attention_dropout"),
}
# The kinds of RoPE whose angles do not depend on `max_position_embeddings`.
_ROPE_OF_ANY_LENGTH = {"default", "linear", "llama3", "mrope"}
_LONGEST_VALUE = 80


def describe(
    settings: Settings, folder: Path | None, files: list[Path], facts: Callable[[], dict[str, Any]]
) -> str:
    """One fact to a line, so that a refusal can name those that differ.

    `files` are the weights that were loaded, if they are known. It also refuses a profile or a
    codebook that was made for others.
    """
    if not (files or settings.model_id):
        raise ValueError(
            "kvferry cannot tell which weights this server has, since they do not come from local "
            "files alone or can change; set model_id to one name on all servers that have the same"
        )
    # Where a folder has the weights in two forms, a server may not load the one that was calibrated.
    settings.check_weights((folder and checkpoint_files(folder)) or files)
    if settings.model_id:
        return f"model_id={settings.model_id}"
    named = _flattened("", {"weights": fingerprint(files)} | facts())
    return "\n".join(sorted(f"{name}={_brief(it)}" for name, it in named))


def config_facts(config: dict[str, Any], longest_context: int, flag: str) -> dict[str, Any]:
    """`flag` is the framework's name for the longest context."""
    facts = dict(_flattened("", config))
    ropes = {it for name, it in facts.items() if "rope" in name and name.endswith("type")}
    ignored = _NO_BEARING | ({"max_position_embeddings"} if ropes <= _ROPE_OF_ANY_LENGTH else set())
    if "longrope" in ropes:
        trained = [it for name, it in facts.items() if "original_max_position" in name]
        facts[f"{flag} is beyond the trained length"] = [longest_context > it for it in trained]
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
