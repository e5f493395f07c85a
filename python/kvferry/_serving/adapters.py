"""Knows LoRA adapters by their content."""

import json
import os
import secrets
from dataclasses import dataclass
from logging import Logger
from pathlib import Path
from typing import Any

from .._native import fingerprint
from .._weights import local_folder
from .tickets import digest

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# Where an adapter came from does not change what it computes.
_ORIGIN = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping")


@dataclass(frozen=True)
class Adapter:
    # Another each time that the server loads it.
    id: object
    name: str
    path: str
    # Anything else that decides how its weights are applied.
    form: object = False


class Adapters:
    """Each is read when its first request arrives."""

    def __init__(self, names_suffice: bool, logger: Logger) -> None:
        self._names_suffice, self._logger = names_suffice, logger
        self._known: dict[Adapter, tuple[list[Path], list[Any], str]] = {}

    def digest(self, adapter: Adapter, reloaded: bool = False) -> str:
        if reloaded or adapter not in self._known:
            self._known[adapter] = self._read(adapter)
        files, stamps, _ = self._known[adapter]
        if not set(_stamps(files)) <= set(stamps):
            # Workers have the old weights until they evict them, and the new ones after that.
            why = "its files have changed; load it again"
            self._known[adapter] = [], [], self._unmatched(adapter, why)
        return self._known[adapter][2]

    def _read(self, adapter: Adapter) -> tuple[list[Path], list[Any], str]:
        folder = local_folder(os.path.expanduser(adapter.path))
        found = [folder / it for it in _WEIGHTS if folder and (folder / it).is_file()]
        try:
            files = [found[0], found[0].with_name("adapter_config.json")]
            stamps, config = _stamps(files), json.loads(files[1].read_bytes())
            # PEFT writes its sets of modules in any order.
            shaping = {
                name: sorted(it, key=str) if isinstance(it, list) else it
                for name, it in config.items()
                if name not in _ORIGIN and it is not None
            }
            facts = fingerprint(files[:1]), shaping, adapter.form
        except (IndexError, OSError, ValueError):
            if self._names_suffice:
                return [], [], digest(ascii(adapter.name).encode())
            why = "its files cannot be read, and model_id is not set"
            return [], [], self._unmatched(adapter, why)
        return files, stamps, digest(json.dumps(facts, sort_keys=True).encode())

    def _unmatched(self, adapter: Adapter, why: str) -> str:
        self._logger.warning("No cache is handed over for the adapter %r: %s", adapter.name, why)
        return secrets.token_hex(16)


def _stamps(files: list[Path]) -> list[Any]:
    """A file that has been deleted cannot be loaded again, so it counts as unchanged."""
    return [(it.stat().st_ino, it.stat().st_ctime_ns) for it in files if it.exists()]
