"""The cached prefixes that a decode server keeps on offer while prefill decides about them."""

from collections.abc import Mapping
from typing import Any

from .._serving.blocks import Group, blocks_of
from .._serving.messages import NewBlocks, NewStream, StepMetadata
from .._serving.sender import PREFIX_SUFFIX
from .._serving.tickets import prefix_ticket
from . import _internals

# Below this share of free blocks none is kept, since running requests are about to need them.
LEAST_FREE = 0.1


class Prefixes:
    def __init__(self, manager: Any, groups: Mapping[int, Group]) -> None:
        self._manager, self._groups = manager, groups
        self._pinned: dict[str, Any] = {}
        # It may still be writing cached blocks.
        self.last_busy_step = 0

    def cached_tokens(self, request: Any) -> int:
        return _internals.cached_prefix(self._manager, request)[1]

    def offer(self, request: Any, metadata: StepMetadata, ticket: str) -> bool:
        """Only a cache that has every token in every layer returns."""
        if not all(group.append_only for group in self._groups.values()):
            return False
        blocks, tokens = _internals.cached_prefix(self._manager, request)
        _internals.pin(self._manager, blocks)
        self._pinned[request.request_id], id = blocks, request.request_id + PREFIX_SUFFIX
        offered = blocks_of(
            dict.fromkeys(self._groups, 0), tokens, blocks.get_block_ids(), self._groups
        )
        metadata.streams[id] = NewStream(prefix_ticket(ticket))
        metadata.blocks.append((id, NewBlocks(offered, self.last_busy_step, last=True)))
        return True

    def release(self, request_id: str, metadata: StepMetadata) -> None:
        if (blocks := self._pinned.pop(request_id, None)) is not None:
            _internals.unpin(self._manager, blocks)
            metadata.withdrawn.append(request_id + PREFIX_SUFFIX)

    def make_room(self, tokens: int, metadata: StepMetadata) -> None:
        """Prefill may be waiting for a request that needs the room, so none waits for prefill."""
        if not self._pinned:
            return
        free, blocks = _internals.free_and_all_blocks(self._manager)
        needed = sum(tokens // group.block_tokens + 1 for group in self._groups.values())
        if free < needed + LEAST_FREE * blocks:
            for request_id in [*self._pinned]:
                self.release(request_id, metadata)
