"""vLLM's cache groups, which 0.33 and 0.35 describe differently."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """Layers that share a request's list of blocks."""

    specs: dict[str, Any]
    block_size: int
    # For recurrent state: the scratch blocks for speculation that follow the live one.
    scratch_blocks: int | None


def transfer_groups(kv_cache_config: Any) -> dict[int, Group]:
    """The groups that must move, by their index."""
    groups = kv_cache_config.kv_cache_groups
    return {index: _read(groups[index]) for index in kv_cache_config.transfer_group_ids}


def _read(group: Any) -> Group:
    if hasattr(group, "manager_config"):
        specs, block_size, limits = (
            group.kv_cache_specs,
            group.block_size,
            group.manager_config.params,
        )
    else:
        common = group.kv_cache_spec
        own = getattr(common, "kv_cache_specs", {})
        specs = {name: own.get(name, common) for name in group.layer_names}
        block_size, limits = common.block_size, next(iter(own.values()), common)
    is_state = hasattr(limits, "num_speculative_blocks")
    return Group(specs, block_size, limits.num_speculative_blocks if is_state else None)
