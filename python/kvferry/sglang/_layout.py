"""Describes SGLang's cache tensors to the engine, and turns its page lists into the engine's."""

from collections.abc import Sequence
from typing import Any

from .. import Layout, Pages, Region
from .._serving.blocks import Blocks
from .._serving.pools import content_suffix, place_in_pools
from .._serving.workers import Place
from ._buffers import Attention, Group, State

_CONTENTS = {"k": "keys", "v": "values", "latent": "keys"}


class CacheMap:
    """Group 0 is the cache that grows with the prompt. The others are SGLang's states, in order."""

    def __init__(self, groups: Sequence[Group], page_tokens: int, place: Place) -> None:
        self._groups, self._page_tokens, self._place = groups, page_tokens, place
        self.device = next(it.tensor.device for group in groups for it in group.buffers)
        self.pools: list[Any] = []
        self._regions: list[Region] = []
        self._formats: set[str] = set()
        for index, group in enumerate(groups):
            for buffer in group.buffers:
                if isinstance(buffer, Attention):
                    self._add_attention(index, buffer)
                else:
                    self._add_state(index, buffer)

    def layout(self, model: str) -> Layout:
        facts = [model, *sorted(self._formats)]
        # Each side cuts a window or an index at its own pages.
        if any(group.paged for group in self._groups[1:]):
            facts.append(f"page_size={self._page_tokens}")
        return Layout("\n".join(facts), "as SGLang stores it", self._regions)

    def blocks(self, start: int, end: int, ids: list[int], states: Sequence[list[int]]) -> Blocks:
        """`ids` hold the tokens from `start` to `end`, and each list of `states` ends there too."""
        size = self._page_tokens
        blocks = Blocks(end, {0: (start // size, ids)}, {0: start})
        for index, rows in enumerate(states, 1):
            first = -(-end // size) - len(rows) if self._groups[index].paged else 0
            blocks.groups[index] = first, rows
        return blocks

    def pages(self, blocks: Blocks) -> list[Pages]:
        lists = []
        for index, (first, ids) in blocks.groups.items():
            # A group's layers may all be on other pipeline stages.
            if ids and (buffers := self._groups[index].buffers):
                tokens = range(first, first + len(ids))
                if isinstance(buffers[0], Attention):
                    tokens = range(
                        blocks.starts.get(index, first * self._page_tokens), blocks.tokens
                    )
                lists.append(Pages(ids, group=index, tokens=tokens, written=blocks.tokens))
        return lists

    def _add_attention(self, group: int, buffer: Attention) -> None:
        tensor, rank, degree = buffer.tensor, self._place.rank, self._place.degree
        slots, heads, channels = tensor.shape
        slot_stride, head_stride, _ = (it * tensor.element_size() for it in tensor.stride())
        # Past the number of KV heads, ranks hold copies.
        shards = degree if heads > 1 else min(degree, buffer.total_heads)
        first = rank * shards // degree * heads
        content: Any = (
            "exact" if buffer.packed else "fp8" if "float8" in buffer.dtype else "unknown"
        )
        if (suffix := content_suffix(tensor)) is not None:
            content = _CONTENTS[buffer.name] + suffix
        self._formats.add(f"kv_cache_dtype={buffer.dtype}")
        pool, offset = place_in_pools(tensor, self.pools)
        self._regions.append(
            Region(
                buffer.layer,
                buffer.name,
                channels * tensor.element_size(),
                pool=pool,
                offset=offset,
                pages=slots // self._page_tokens,
                page_stride=slot_stride * self._page_tokens,
                page_tokens=self._page_tokens,
                token_stride=slot_stride,
                heads=range(first, first + heads),
                total_heads=shards * heads,
                head_stride=head_stride,
                group=group,
                content=content,
            )
        )

    def _add_state(self, group: int, buffer: State) -> None:
        """Each channel counts as a head, which makes a cell the same at every degree."""
        tensor, parts = buffer.tensor, buffer.parts or (1,)
        shards = 1 if buffer.replicated else self._place.degree
        cell = tensor[0].nbytes // (buffer.repeats * sum(parts))
        self._formats.add(f"{buffer.name} in {tensor.dtype}")
        pool, offset = place_in_pools(tensor, self.pools)
        for index, channels in enumerate(parts * buffer.repeats):
            first = self._place.rank % shards * channels
            self._regions.append(
                Region(
                    buffer.layer,
                    f"{buffer.name} {index}",
                    cell,
                    pool=pool,
                    offset=offset,
                    pages=len(tensor),
                    page_stride=tensor.stride(0) * tensor.element_size(),
                    heads=range(first, first + channels),
                    total_heads=shards * channels,
                    head_stride=cell,
                    group=group,
                    content="exact",
                )
            )
            offset += channels * cell
