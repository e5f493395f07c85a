"""All that the connector takes from vLLM beyond its connector interface, and what differs between
the versions."""

import array
import hashlib
import re
from types import FrameType
from typing import Any

import torch

from .._serving.blocks import Group
from .._serving.streams import Member

TESTED_VERSIONS = ("0.33.", "0.35.")
# By the name of a group's spec in 0.33, and of its manager since.
_APPEND_ONLY = ("FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager")
# A sample's number, the API's prefix, the router's id, and for completions the prompt's number.
_ID = re.compile(r"(?:(\d{1,9})_)?(?:cmpl-(.*)-(\d{1,9})|(?:chatcmpl-)?(.*))", re.DOTALL)
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")


def settings_being_looked_up(caller: FrameType) -> dict[str, Any]:
    """The settings, if the caller is vLLM's factory."""
    config = caller.f_locals.get("kv_transfer_config")
    return dict(getattr(config, "kv_connector_extra_config", None) or {})


def place_in_family(request_id: str) -> tuple[str, Member, bool]:
    """The id of a request's HTTP request, its place in that, and whether it is one of samples."""
    parts = _ID.fullmatch(_RANDOM_SUFFIX.sub("", request_id))
    assert parts
    sample, completion, prompt, other = parts.groups()
    return completion or other or "", Member(int(sample or 0), int(prompt or 0)), sample is not None


def prompt_digest(request: Any, tokens: int) -> str:
    """Covers all that vLLM's own block hashes do."""
    digest = hashlib.sha256(array.array("q", request.prompt_token_ids[:tokens]))
    digest.update((request.lora_request.lora_name if request.lora_request else "").encode())
    media = [(it.identifier, it.mm_position.offset) for it in request.mm_features]
    if media or request.cache_salt:
        digest.update(ascii((media, request.cache_salt)).encode())
    if request.prompt_embeds is not None:
        embeddings = request.prompt_embeds[:tokens].contiguous()
        digest.update(embeddings.view(torch.uint8).numpy())
    return digest.hexdigest()[:32]


def reads_no_cache(request: Any) -> bool:
    """As for prompt logprobs, which need the whole prompt to be computed."""
    name = "skip_reading_external_kv"
    return bool(getattr(request, name if hasattr(request, name) else "skip_reading_prefix_cache"))


def shorten_prompt(request: Any, count: int, vllm_config: Any, kv_cache_config: Any) -> None:
    del request.prompt_token_ids[-count:]
    del request._all_token_ids[-count:]
    request.num_prompt_tokens -= count
    request.max_tokens = 1
    if hasattr(request, "truncate_block_hashes"):
        lookahead = vllm_config.num_hash_lookahead_tokens
        request.truncate_block_hashes(kv_cache_config.hash_block_size, lookahead)


def block_table(scheduler_output: Any, request_id: str) -> Any:
    return scheduler_output.kv_connector_block_state.get_block_ids(request_id)


def cpu_has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


def cpu_packing(cache: Any, head_size: int) -> str:
    """The name of the order in which the CPU back end keeps a page's values."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    return str(_get_attn_isa(cache.dtype, cache.shape[2], head_size))


def specs_of(group: Any) -> dict[str, Any]:
    """By layer. A pipeline stage has only its own."""
    if hasattr(group, "manager_config"):
        return dict(group.kv_cache_specs)
    own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}


def describe(group: Any) -> Group:
    if hasattr(group, "manager_config"):
        kind, block_size = group.manager_config.manager_cls.__name__, group.block_size
        limits = group.manager_config.params
    else:
        common = group.kv_cache_spec
        limits = next(iter(getattr(common, "kv_cache_specs", {}).values()), common)
        kind, block_size = type(limits).__name__, common.block_size
    if kind.startswith("CircularBuffer"):
        raise ValueError("kvferry cannot move this model's ring caches, so answers would be wrong")
    append_only = kind in _APPEND_ONLY
    window = None if append_only else getattr(limits, "sliding_window", None)
    return Group(
        block_size,
        append_only,
        window and window + getattr(limits, "extra_retained_tokens", 0),
        getattr(limits, "num_speculative_blocks", None),
        None if append_only else getattr(limits, "attention_chunk_size", None),
    )
