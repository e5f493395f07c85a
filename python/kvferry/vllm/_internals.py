"""All that the connector takes from vLLM beyond its connector interface, and what differs between
the versions."""

import re
import secrets
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import vllm
from packaging.version import Version
from vllm.v1.engine import EngineCoreEventType
from vllm.v1.request import RequestStatus

from .._serving.tickets import SequenceIndex
from . import _specs

TESTED_VERSIONS = ("0.33.", "0.36.")
# A sample's number, the API's prefix, the router's id, and for completions the prompt's number.
_ID = re.compile(r"(?:(\d{1,9})_)?(?:cmpl-(.*)-(\d{1,9})|(?:chatcmpl-)?(.*))", re.DOTALL)
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")


def settings_being_looked_up(caller: FrameType) -> dict[str, Any]:
    """The settings, if the caller is vLLM's factory."""
    config = caller.f_locals.get("kv_transfer_config")
    return dict(getattr(config, "kv_connector_extra_config", None) or {})


def place_in_http_request(request_id: str) -> tuple[str, SequenceIndex, bool]:
    """The id of a request's HTTP request, its place in that, and whether it is one of samples."""
    parts = _ID.fullmatch(_RANDOM_SUFFIX.sub("", request_id))
    assert parts
    sample, completion, prompt, other = parts.groups()
    index = SequenceIndex(int(sample or 0), int(prompt or 0))
    return completion or other or "", index, sample is not None


def has_id_of_its_own(http_request_id: str) -> bool:
    """The Responses API ignores the router's id, and makes one up on each server."""
    return re.fullmatch(r"resp_[0-9a-f]+(_\d+)?", http_request_id) is not None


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


def modelscope_folder(model: Any) -> str:
    """The model's name, unless ModelScope stands in for the hub."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    return str(maybe_download_from_modelscope(model.model, model.revision) or model.model)


def loaded_files(folder: Path, load_config: Any) -> list[Path]:
    """The files that vLLM's loader picks in a local folder."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    try:
        found = DefaultModelLoader(load_config)._prepare_weights(
            str(folder), None, None, True, None
        )
    except RuntimeError:
        return []
    return sorted(map(Path, found[1]))


def clears_pages_before_telling_of_preemption(kv_cache_config: Any) -> bool:
    older = Version(vllm.__version__).release < (0, 36)
    return older and bool(kv_cache_config.needs_kv_cache_zeroing)


def hands_out_only_idle_blocks(vllm_config: Any, kv_cache_config: Any) -> bool:
    """Whether no work on the GPU can still write the blocks that a load is given.

    A consumer's scheduler frees a request's blocks only when its steps have ended. That covers
    neither zeroing, nor a drafter, nor the blocks that a running request gives up.
    """
    groups = kv_cache_config.kv_cache_groups
    return bool(
        vllm_config.kv_transfer_config.is_kv_consumer
        and not kv_cache_config.needs_kv_cache_zeroing
        and not vllm_config.speculative_config
        and len(kv_cache_config.transfer_group_ids) == len(groups)
        and all(_specs.describe(group).append_only for group in groups)
    )


def calling_scheduler() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame:
        found = frame.f_locals.get("self")
        if isinstance(getattr(found, "encoder_cache_mismatch_reqs", None), set):
            return found
        frame = frame.f_back
    raise ValueError(
        f"kvferry cannot end a request on vLLM {vllm.__version__}; use a tested version"
    )


def fail_after_next_step(scheduler: Any, request_id: str) -> None:
    scheduler.encoder_cache_mismatch_reqs.add(request_id)


def turn_failure_into_success(request: Any) -> None:
    """For a request that `fail_after_next_step` is ending. Its answer then has no token."""
    request.status = RequestStatus.FINISHED_LENGTH_CAPPED
    if not request.num_computed_tokens:
        # vLLM's metrics count its time from this event.
        request.record_event(EngineCoreEventType.SCHEDULED)


def compute_instead_of_load(scheduler: Any, request: Any) -> None:
    """As after a failed load under the policy `recompute`, whatever the policy is."""
    if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
        request.num_computed_tokens = 0
        scheduler.failed_recving_kv_req_ids.add(request.request_id)


def cached_prefix(manager: Any, request: Any) -> tuple[Any, int]:
    """Its blocks and its tokens."""
    blocks, tokens, *_ = manager.get_computed_blocks(request)
    return blocks, tokens


def pin(manager: Any, blocks: Any) -> None:
    for group in blocks.blocks:
        manager.block_pool.touch(group)


def unpin(manager: Any, blocks: Any) -> None:
    for group in blocks.blocks:
        manager.block_pool.free_blocks(reversed(group))


def free_and_all_blocks(manager: Any) -> tuple[int, int]:
    return manager.block_pool.get_num_free_blocks(), manager.block_pool.num_gpu_blocks


def let_connector_hold_back(request: Any) -> None:
    """vLLM overrules the connector on a request whose load has failed, or that reads no cache."""
    request.has_failed_kv_load = request.skip_reading_prefix_cache = False
    request.prefix_cache_hit_limit = None


def keep_from_prefix_cache(manager: Any, request_id: str, group: int, blocks: int) -> None:
    """Counts a request's first blocks as cached already, so that they never get a hash."""
    counts = manager.coordinator.single_type_managers[group].num_cached_block
    counts[request_id] = max(counts.get(request_id, 0), blocks)


def share_no_prefix(request: Any) -> None:
    request.cache_salt = secrets.token_hex(16)
    request.block_hashes.clear()
    request.update_block_hashes()


def can_place_tokens_after_media(request: Any, vllm_config: Any) -> bool:
    """Under M-RoPE, positions follow from the media's shapes, or from a shift that prefill names."""
    if request.mm_features or not vllm_config.model_config.uses_mrope:
        return True
    applies = (
        hasattr(request, "mrope_position_delta") and vllm_config.kv_transfer_config.is_kv_consumer
    )
    return applies and type(request.kv_transfer_params.get("mrope_position_delta")) in (int, float)
