"""What is known of each kind of cache in vLLM. A kind that is not listed here is refused."""

from typing import Any

from .._serving.blocks import Group

# A page of these can hold one row for each token and head. Their fields say whether it does.
ROWS = {
    *("AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec"),
    *("SlidingWindowMLASpec", "ChunkedLocalAttentionSpec", "RSWASpec", "SinkFullAttentionSpec"),
}
# Any other field may describe another order, so a page whose spec has one moves whole.
KNOWN_FIELDS = {
    *("block_size", "dcp_sharded", "block_stride_alignment", "tokens_per_state", "is_draft"),
    *("page_size_padded", "max_tp_shards", "num_kv_heads", "head_size", "dtype", "head_size_v"),
    *("kv_quant_mode", "num_head_slots", "state_content_bytes", "kv_head_major_slots"),
    *("cache_role", "topk_buffer_width", "is_index_group_leader", "cache_dtype_str", "alignment"),
    *("model_version", "sliding_window", "attention_chunk_size", "non_causal", "rswa_window"),
    *("non_causal_multi_token_decode", "extra_retained_tokens", "bounded_replay", "sink_len"),
}
# These order a page in ways of their own.
OPAQUE = {
    *("NVFP4AttentionSpec", "SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"),
    "HiddenStateCacheSpec",
}
STATE = "MambaSpec"
# One block for each request, which is rewritten in place. Up to 0.33 a spec says so, and then a manager.
RINGS = {"CircularBufferSpec", "CircularBufferManager"}
NULL_BLOCK = 0
# How blocks are kept, by the name of a group's spec in 0.33 and of its manager since.
_APPEND_ONLY = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
MANAGERS = {
    *("FullAttentionManager", "RSWAManager", "SinkFullAttentionManager", "MambaManager"),
    *("SlidingWindowManager", "DFlashSlidingWindowManager", "ChunkedLocalAttentionManager"),
}
_PLAIN_DTYPES = (None, "auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def specs_of(group: Any) -> dict[str, Any]:
    """By layer. A pipeline stage has only its own."""
    if hasattr(group, "manager_config"):
        specs = dict(group.kv_cache_specs)
    else:
        own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        specs = {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}
    for spec in specs.values():
        _refuse_unless_known(type(spec).__name__)
    return specs


def _refuse_unless_known(kind: str) -> None:
    if kind not in {*ROWS, *OPAQUE, STATE, *RINGS, *MANAGERS}:
        raise ValueError(
            f"kvferry cannot move this model's {kind}; serve it with another connector"
        )


def has_a_row_for_each_token(name: str, spec: Any) -> bool:
    """A sparse indexer's spec looks plain, but its page holds all keys and then all scales."""
    quantisation = spec.kv_quant_mode.name
    return (
        type(spec).__name__ in ROWS
        and spec.__dataclass_fields__.keys() <= KNOWN_FIELDS
        and spec.tokens_per_state == 1
        and spec.state_content_bytes is None
        and spec.num_head_slots is None
        and (
            quantisation == "FP8_PER_TENSOR" or (quantisation == "NONE" and spec.dtype.itemsize > 1)
        )
        and getattr(spec, "cache_dtype_str", None) in _PLAIN_DTYPES
        and getattr(spec, "model_version", None) is None
        and getattr(spec, "cache_role", None) != "indexer"
        and "indexer" not in name
    )


def splits_by_head(spec: Any) -> bool:
    """Otherwise its axis of heads holds, say, all keys and then all values."""
    by_head = spec.num_head_slots is None or getattr(spec, "kv_head_major_slots", False)
    return bool(by_head and not spec.kv_quant_mode.is_nvfp4)


def _policy(group: Any) -> tuple[str, int, Any]:
    """The name of how a group's blocks are kept, their tokens, and what has its limits."""
    if hasattr(group, "manager_config"):
        config = group.manager_config
        return config.manager_cls.__name__, group.block_size, config.params
    common = group.kv_cache_spec
    limits = next(iter(getattr(common, "kv_cache_specs", {}).values()), common)
    return type(limits).__name__, common.block_size, limits


def is_ring(group: Any) -> bool:
    return _policy(group)[0] in RINGS


def describe(group: Any) -> Group:
    kind, block_size, limits = _policy(group)
    _refuse_unless_known(kind)
    if kind in RINGS:
        return Group(block_size, scratch_blocks=0)
    append_only = kind in _APPEND_ONLY
    window = None if append_only else getattr(limits, "sliding_window", None)
    return Group(
        block_size,
        append_only,
        window and window + getattr(limits, "extra_retained_tokens", 0),
        getattr(limits, "num_speculative_blocks", None),
        None if append_only else getattr(limits, "attention_chunk_size", None),
        NULL_BLOCK,
    )
