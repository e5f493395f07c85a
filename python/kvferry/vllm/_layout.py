"""Describes vLLM's cache tensors to the engine, and turns its blocks into pages."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from .. import Layout, Pages, Region
from .._serving.blocks import Blocks
from .._serving.pools import content_suffix, place_in_pools
from .._serving.workers import Place
from . import _internals, _specs


@dataclass(frozen=True)
class _Paging:
    """How a group's blocks are cut into the pages that its kernel sees."""

    pages_per_block: int
    page_tokens: int
    # Whether a page can be cut between its tokens. If not, it moves whole.
    by_token: bool


class CacheMap:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, caches: dict[str, Any], place: Place
    ) -> None:
        self._model, self._rank, self._degree = vllm_config.model_config, place.rank, place.degree
        self._cache_dtype, self._stages = vllm_config.cache_config.cache_dtype, place.stages
        self._blocks = kv_cache_config.num_blocks
        self._needs_zeros = kv_cache_config.needs_kv_cache_zeroing
        self.device = next(iter(caches.values())).device
        self.pools: list[Any] = []
        self._regions: list[Region] = []
        self._formats: set[str] = set()
        self._paging: dict[int, _Paging] = {}
        self._cut_by_token: list[tuple[int, Any]] = []
        self._attention_layers: dict[str, int] = {}
        for group in kv_cache_config.transfer_group_ids:
            described = kv_cache_config.kv_cache_groups[group]
            for name, spec in _specs.specs_of(described).items():
                if isinstance(spec, MambaSpec):
                    self._add_state(group, name, spec, caches[name])
                elif _specs.is_ring(described):
                    self._add_ring(group, name, spec, caches[name])
                else:
                    self._add_attention(group, name, spec, caches[name])
        self._caches_in_layer = Counter(self._attention_layers.values())

    def layout(self, model: str) -> Layout:
        return Layout(model, "; ".join(sorted(self._formats)), self._regions)

    def final_layer_after(self, name: str) -> int | None:
        """The last layer that is wholly written once this cache is."""
        if (layer := self._attention_layers.get(name)) is None:
            return None
        layer -= self._caches_in_layer[layer] > 1
        return layer if layer >= 0 else None

    def pages(self, blocks: Blocks) -> list[Pages]:
        lists = []
        for group, (first, ids) in blocks.groups.items():
            if not (paging := self._paging.get(group)):
                continue  # Its layers are on other pipeline stages.
            split, size = paging.pages_per_block, paging.page_tokens
            pages = [block * split + part for block in ids for part in range(split)]
            origin = first * split * size
            start, end = origin, origin + len(pages) * size
            if paging.by_token:
                start, end = max(origin, blocks.starts.get(group, 0)), blocks.tokens
            used = pages[(start - origin) // size : -(-(end - origin) // size)]
            lists.append(Pages(used, group=group, tokens=range(start, end), written=blocks.tokens))
        return lists

    def clear_unfilled(self, blocks: Blocks) -> None:
        """vLLM does not zero blocks that will be loaded, and their tails may hold stale state."""
        lasts = {group: ids[-1] for group, (_, ids) in blocks.groups.items()}
        for group, cache in self._cut_by_token if self._needs_zeros else ():
            if group in lasts and self._paging[group].by_token:
                split = self._paging[group].pages_per_block
                cache[lasts[group] * split : (lasts[group] + 1) * split].zero_()

    def _layer_of(self, name: str) -> int:
        try:
            layer = int(extract_layer_index(name))
        except AssertionError:
            raise ValueError(f"kvferry cannot tell the layer of {name!r}") from None
        # A drafter counts from 0 again, and would seem to share that layer with the first stage.
        drafts = self._stages > 1 and "mtp" in name.split(".")
        return layer + (self._model.get_total_num_hidden_layers() if drafts else 0)

    def _add_attention(self, group: int, name: str, spec: Any, cache: Any) -> None:
        pages, heads, tokens, width = cache.shape
        page_stride, head_stride, token_stride, step = (
            stride * cache.element_size() for stride in cache.stride()
        )
        if step != cache.element_size():
            raise ValueError(f"kvferry cannot move {name}: a token's values are not adjacent")
        latent = isinstance(spec, MLAAttentionSpec) or "MLA" in type(spec).__name__
        plain = _specs.has_a_row_for_each_token(name, spec)
        # Other back ends report this same shape, but order a page's values in ways of their own.
        by_token = plain and self._holds_tokens_in_order()
        dtype = str(cache.dtype).removeprefix("torch.")
        order = "heads" if head_stride >= token_stride else "tokens"
        packing = f" packed by {self._packer()}, {order} first, {tokens} tokens a page"
        self._formats.add(dtype if by_token else dtype + packing)
        if cache.element_size() == 1:
            # Every 8-bit format is stored as bytes.
            self._formats.add("fp8_e4m3" if self._cache_dtype == "fp8" else self._cache_dtype)
        if not (latent or _specs.splits_by_head(spec)):
            self._formats.add(f"{spec.kv_quant_mode.name} at tensor-parallel degree {self._degree}")
        self._attention_layers[name] = self._layer_of(name)
        # A group's layers share one list of pages, so one that must move whole decides for all.
        others = self._paging[group].by_token if group in self._paging else True
        self._paging[group] = _Paging(pages // self._blocks, tokens, by_token and others)
        if by_token:
            self._cut_by_token.append((group, cache))

        content: Any = ("fp8" if plain else "exact") if cache.element_size() == 1 else "unknown"
        if (suffix := content_suffix(cache)) is not None:
            halves = not latent and width == 2 * spec.head_size
            if by_token and (latent or halves):
                content = ("keys" if latent else "keys_and_values") + suffix
            elif plain and halves and order == "heads" and self._holds_key_columns(cache, spec):
                content = "key_columns" + suffix
            elif not suffix:
                content = "packed"
        # Past the number of KV heads, ranks hold copies.
        shards = 1 if latent else self._degree
        if heads == 1 and not latent:
            shards = min(shards, spec.max_tp_shards or self._model.get_total_num_kv_heads())
        first = self._rank * shards // self._degree * heads
        pool, offset = place_in_pools(cache, self.pools)
        self._regions.append(
            Region(
                self._layer_of(name),
                name,
                width * cache.element_size(),
                pool=pool,
                offset=offset,
                pages=pages,
                page_stride=page_stride,
                page_tokens=tokens,
                token_stride=token_stride,
                heads=range(first, first + heads),
                total_heads=shards * heads,
                head_stride=head_stride,
                group=group,
                content=content,
            )
        )

    def _holds_tokens_in_order(self) -> bool:
        return self.device.type == "cuda" and not torch.version.hip

    def _holds_key_columns(self, cache: Any, spec: Any) -> bool:
        on_cpu = self.device.type == "cpu"
        return on_cpu and _internals.cpu_packing(cache, spec.head_size) in ("vec", "vec16")

    def _packer(self) -> str:
        amx = self.device.type == "cpu" and _internals.cpu_has_amx()
        return f"{self.device.type}{' with AMX' if amx else ''}"

    def _add_ring(self, group: int, name: str, spec: Any, cache: Any) -> None:
        """Its axes mean something else in each model, so a page moves as one run of bytes."""
        page = cache[0]
        if (
            sum((size - 1) * step for size, step in zip(page.shape, page.stride(), strict=True))
            >= page.numel()
        ):
            raise ValueError(f"kvferry cannot move {name}: a page's values are not adjacent")
        self._paging[group] = _Paging(cache.shape[0] // self._blocks, 1, by_token=False)
        axes = sorted(range(page.dim()), key=page.stride, reverse=True)
        order = [(axis, page.shape[axis]) for axis in axes if page.shape[axis] > 1]
        self._formats.add(f"a ring of {cache.dtype} with the axes and sizes {order}")
        # Unless its spec says that ranks hold copies, it is refused between differing degrees.
        shards = 1 if spec.max_tp_shards == 1 else self._degree
        (pool, offset), size = (
            place_in_pools(cache, self.pools),
            page.numel() * cache.element_size(),
        )
        self._regions.append(
            Region(
                self._layer_of(name),
                name,
                size,
                pool=pool,
                offset=offset,
                pages=cache.shape[0],
                page_stride=cache.stride(0) * cache.element_size(),
                heads=range(self._rank % shards, self._rank % shards + 1),
                total_heads=shards,
                head_stride=size,
                group=group,
                content="exact",
            )
        )

    def _add_state(self, group: int, name: str, spec: Any, cache: Any) -> None:
        self._paging[group] = _Paging(1, 1, by_token=False)
        self._formats.add(f"state in {', '.join(map(str, spec.dtypes))}")
        pool, offset = place_in_pools(cache, self.pools)
        shards = 1 if spec.tp_replicated else self._degree
        for part, start, size, units in self._state_parts(spec, shards):
            first = self._rank % shards * units
            self._regions.append(
                Region(
                    self._layer_of(name),
                    f"{name} {part}",
                    size // units,
                    pool=pool,
                    offset=offset + start,
                    pages=cache.shape[0],
                    page_stride=cache.stride(0) * cache.element_size(),
                    heads=range(first, first + units),
                    total_heads=shards * units,
                    head_stride=size // units,
                    group=group,
                    content="exact",
                )
            )

    def _state_parts(self, spec: Any, shards: int) -> Iterator[tuple[str, int, int, int]]:
        """Each part's name, offset and bytes, and the units of it that this rank holds."""
        dim_first = is_conv_state_dim_first()
        key_heads = getattr(self._model.hf_text_config, "linear_num_key_heads", 0)
        if spec.mamba_type.name != "GDN_ATTN" or not key_heads or key_heads % shards:
            # As one unit for each rank, it is refused between differing degrees.
            yield "DS" if dim_first else "SD", 0, spec.state_content_size_bytes, 1
            return
        # A gated delta net's convolution is over queries, keys and values, each sharded by itself.
        (convolution, state), units = spec.shapes, key_heads // shards
        channels, history = convolution if dim_first else convolution[::-1]
        values = state[0] * state[1]
        widths = {"q": (channels - values) // 2, "k": (channels - values) // 2, "v": values}
        channel_bytes = spec.dtypes[0].itemsize * (history if dim_first else 1)
        start = 0
        for row in [""] if dim_first else range(history):
            for part, width in widths.items():
                yield f"{part}{row}", start, width * channel_bytes, units
                start += width * channel_bytes
        alignment = getattr(spec, "state_alignment", 1)
        start += -start % alignment
        yield "state", start, math.prod(state) * spec.dtypes[1].itemsize, units
