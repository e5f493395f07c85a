"""Finds the files of a model's weights."""

import json
from pathlib import Path


def local_folder(name: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """A folder as it is, or the snapshot of a name in the hub's cache. It downloads nothing."""
    from huggingface_hub import snapshot_download

    if name and Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
            )
        )
    except (OSError, ValueError):
        return None


def checkpoint_files(folder: Path) -> list[Path]:
    """Those that `transformers` and kvferry's own commands read. It may be empty."""
    for name in "model.safetensors", "pytorch_model.bin":
        if (index := folder / f"{name}.index.json").exists():
            listed = json.loads(index.read_bytes())["weight_map"].values()
            files = [folder / it for it in sorted(set(listed))]
        else:
            files = [folder / name]
        if all(file.exists() for file in files):
            return files
    return []
