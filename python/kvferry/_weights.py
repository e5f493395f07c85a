"""Tells one model's weights from another's, wherever they are stored."""

import json
from pathlib import Path

from . import _native


def fingerprint(model: str, revision: str | None = None) -> str | None:
    """For a folder, or a name in the hub's cache. `None` unless it has safetensors files."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model)
        if not model or not (folder.is_dir() or folder.is_absolute()):
            config = try_to_load_from_cache(model, "config.json", revision=revision)
            if not isinstance(config, str):
                return None
            folder = Path(config).parent
        index = folder / "model.safetensors.index.json"
        listed = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else None
        return _native.fingerprint([folder / name for name in set(listed or ["model.safetensors"])])
    except (OSError, ValueError, KeyError):
        return None
