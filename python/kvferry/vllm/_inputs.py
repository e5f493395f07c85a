"""What decides a request's cache: its tokens, its adapter and its media, or placeholders for those."""

import array
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger

from .._native import fingerprint
from .._serving.tickets import Inputs
from .._weights import local_folder

logger = init_logger("vllm.kvferry")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# Where an adapter came from does not change what it computes.
_ADAPTER_ORIGIN = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping")
_MEDIA_TOKENS = [
    f"{it}_token_{end}" for it in ("image", "video", "audio") for end in ("id", "index")
]


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def inputs_of(request: Any, adapter: str, tokens: int) -> Inputs:
    """Covers all that vLLM's own block hashes do."""
    prompt = [ascii((request.cache_salt, tokens)).encode()]
    prompt += [array.array("q", (request.prompt_token_ids or [])[:tokens]).tobytes()]
    if request.prompt_embeds is not None:
        prompt += [request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy()]
    return Inputs(_digest(*prompt), adapter, media_digest(request))


def media_digest(request: Any) -> str:
    media = [(it.identifier, it.mm_position.offset) for it in request.mm_features]
    return _digest(ascii(media).encode()) if media else ""


class Adapters:
    """Knows LoRA adapters by their content. Each is read when its first request arrives."""

    def __init__(self, names_suffice: bool) -> None:
        self._names_suffice = names_suffice
        self._known: dict[tuple[int, str], tuple[list[Path], list[Any], str]] = {}

    def digest(self, lora: Any) -> str:
        if not lora:
            return ""
        key = lora.lora_int_id, lora.lora_path
        if lora.load_inplace or key not in self._known:
            self._known[key] = self._read(lora)
        files, stamps, _ = self._known[key]
        if not set(_stamps(files)) <= set(stamps):
            # Workers have the old weights until they evict them, and the new ones after that.
            self._known[key] = [], [], _unmatched(lora, "its files have changed; load it again")
        return self._known[key][2]

    def _read(self, lora: Any) -> tuple[list[Path], list[Any], str]:
        folder = local_folder(os.path.expanduser(lora.lora_path))
        found = [folder / it for it in _ADAPTER_WEIGHTS if folder and (folder / it).is_file()]
        try:
            files = [found[0], found[0].with_name("adapter_config.json")]
            stamps, config = _stamps(files), json.loads(files[1].read_bytes())
            # PEFT writes its sets of modules in any order.
            shaping = {
                name: sorted(it, key=str) if isinstance(it, list) else it
                for name, it in config.items()
                if name not in _ADAPTER_ORIGIN and it is not None
            }
            facts = fingerprint(files[:1]), shaping, getattr(lora, "is_3d_lora_weight", False)
        except (IndexError, OSError, ValueError):
            if self._names_suffice:
                return [], [], _digest(ascii(lora.lora_name).encode())
            return [], [], _unmatched(lora, "its files cannot be read, and model_id is not set")
        return files, stamps, _digest(json.dumps(facts, sort_keys=True).encode())


def _stamps(files: list[Path]) -> list[Any]:
    """A file that has been deleted cannot be loaded again, so it counts as unchanged."""
    return [(it.stat().st_ino, it.stat().st_ctime_ns) for it in files if it.exists()]


def _unmatched(lora: Any, why: str) -> str:
    logger.warning("No cache is handed over for the adapter %r: %s", lora.lora_name, why)
    return secrets.token_hex(16)


class Placeholders:
    """Finds the requests that lack the media that their tokens stand for.

    Some routers send those to prefill alone. Decode gets only their tokens, or made-up embeddings.
    """

    def __init__(self, model: Any) -> None:
        ids = (getattr(model.hf_config, name, None) for name in _MEDIA_TOKENS)
        self._tokens = {it for it in ids if isinstance(it, int)}

    def lacks_media(self, request: Any, offered_media: str) -> bool:
        if request.mm_features:
            return any(it.min() == it.max() for it in _embeddings(request))
        return bool(offered_media) or bool(self.end(request))

    def may_be_made_up(self, request: Any, offered_media: str) -> bool:
        """Embeddings that are not those of prefill could be placeholders of any form."""
        return (
            bool(offered_media and _embeddings(request)) and media_digest(request) != offered_media
        )

    def end(self, request: Any) -> int:
        """Where the last medium ends, or 0 if nothing shows one."""
        if places := [it.mm_position for it in request.mm_features]:
            return int(max(place.offset + place.length for place in places))
        tokens = request.prompt_token_ids or []
        if not self._tokens or self._tokens.isdisjoint(tokens):
            return 0
        return next(at for at in range(len(tokens), 0, -1) if tokens[at - 1] in self._tokens)


def _embeddings(request: Any) -> list[Any]:
    fields = (field for it in request.mm_features if it.data for field in it.data.items())
    given = (field.data for name, field in fields if name.endswith("_embeds"))
    return [it for it in given if isinstance(it, torch.Tensor) and it.numel()]
