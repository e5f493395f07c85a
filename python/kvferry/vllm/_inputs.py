"""What decides a request's cache: its tokens, its adapter and its media, or placeholders for those."""

import array
from typing import Any

import torch

from .._serving.adapters import Adapter, Adapters
from .._serving.tickets import Inputs, digest

_MEDIA_TOKENS = [
    f"{it}_token_{end}" for it in ("image", "video", "audio") for end in ("id", "index")
]


def inputs_of(request: Any, adapter: str, tokens: int) -> Inputs:
    """Covers all that vLLM's own block hashes do."""
    prompt = [ascii((request.cache_salt, tokens)).encode()]
    prompt += [array.array("q", (request.prompt_token_ids or [])[:tokens]).tobytes()]
    if request.prompt_embeds is not None:
        prompt += [request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy()]
    return Inputs(digest(*prompt), adapter, media_digest(request))


def media_digest(request: Any) -> str:
    media = [(it.identifier, it.mm_position.offset) for it in request.mm_features]
    return digest(ascii(media).encode()) if media else ""


def adapter_digest(adapters: Adapters, lora: Any) -> str:
    if not lora:
        return ""
    form = getattr(lora, "is_3d_lora_weight", False)
    adapter = Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path, form)
    return adapters.digest(adapter, reloaded=lora.load_inplace)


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
