"""The calibrated codec's transforms in torch, on the device that holds the cache.

`docs/formats/codebook.md` has the arithmetic. The engine's threads call these methods.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUND_UP_FROM = 0.58
LARGEST_SYMBOL = 30_000
LARGEST_COEFFICIENT = 4096
MAPS = ("analysis", "prediction", "synthesis")

Heads = tuple[int, int]
# A pool, its dtype, each token's offset, and the strides of heads and of channels, in bytes.
Cells = tuple[int, str, bytearray, int, int]
# A layer, its heads, the first token, each token's step, and the cells of the keys and the values.
Block = tuple[int, Heads, int, bytearray, Sequence[Cells]]
# The rows that travel exactly: each its place among all groups' tokens, and its channels.
Exact = list[tuple[int, list[float]]]
# The coefficients that the receiver has, by layer and heads, until the next layer uses them.
State = dict[tuple[int, Heads], Any]


@dataclass(frozen=True)
class _Layer:
    first_group: int
    after: int | None
    has_successor: bool
    frequencies: Any
    # The first channel of each pair that RoPE turns, and the second.
    pairs: tuple[slice, slice]
    units: Sequence[float]
    # By name: the weights `[groups, outputs, inputs]` and the biases `[groups, 1, outputs]`.
    maps: dict[str, tuple[Any, Any]]


class TorchTransforms:
    """`Engine(..., transforms=TorchTransforms)` keeps all but the entropy coder on the pools' device.

    The pools must be contiguous torch tensors.
    """

    def __init__(self, codebook: Path, codebook_id: str, pools: Sequence[Any]) -> None:
        import safetensors
        import torch

        if not all(isinstance(pool, torch.Tensor) and pool.is_contiguous() for pool in pools):
            raise ValueError("TorchTransforms needs pools that are contiguous torch tensors")
        self._torch, self._device = torch, pools[0].device
        self._pools = [pool.view(-1).view(torch.uint8) for pool in pools]
        open_file: Any = safetensors.safe_open
        self._file = open_file(codebook, "pt")
        if self._file.metadata()["id"] != codebook_id:
            raise ValueError(f"{codebook} has changed since it was opened")
        self._facts = json.loads(self._file.metadata()["facts"])
        self._limit = LARGEST_COEFFICIENT * self._facts["step"]
        self._layers: dict[int, _Layer] = {}
        self._stream = torch.cuda.Stream(self._device, priority=-1) if pools[0].is_cuda else None

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Nothing is under way afterwards, even after an error, so the pages may be released."""
        on_stream = self._torch.cuda.stream(self._stream) if self._stream else None
        try:
            with self._torch.inference_mode(), on_stream or contextlib.nullcontext():
                yield
        finally:
            if self._stream:
                self._stream.synchronize()

    def _prepare(self, index: int, heads: Heads) -> None:
        layers = self._facts["layers"]
        facts = next(layer for layer in layers if layer["index"] == index)
        groups = range(*(head // self._facts["group_heads"] for head in heads))

        def load(name: str) -> Any:
            parts = [self._file.get_tensor(f"layers.{index}.{group}.{name}") for group in groups]
            return self._torch.stack(parts).to(self._device)

        start, count = facts.get("rotary_start", 0), len(facts["frequencies"])
        stride, gap = (2, 1) if facts.get("interleaved") else (1, count)
        low, high = (slice(at, at + stride * count, stride) for at in (start, start + gap))
        with self._working():
            self._layers[index] = _Layer(
                groups.start,
                facts["after"],
                any(layer["after"] == index for layer in layers),
                self._tensor(facts["frequencies"], self._torch.float32),
                (low, high),
                facts.get("units", (1, 1)),
                {name: (load(f"{name}.weight"), load(f"{name}.bias")[:, None]) for name in MAPS},
            )

    def _quantise(
        self, state: State | None, block: Block, out: bytearray, _: Exact
    ) -> tuple[State, Exact]:
        """Leaves the symbols in `out`."""
        torch = self._torch
        with self._working():
            steps = self._upload(block[3], torch.float32)[:, None]
            keys, values = (cells[at].float() for cells, at in self._views(block))
            units = self._layers[block[0]].units
            plain = self._join(self._turn(block, keys, -1) / units[0], values / units[1])
            own = self._apply("analysis", block, plain)
            guess = self._guess(state, block, own)
            size = (own - guess) * steps.reciprocal()
            small = (size.abs() < LARGEST_SYMBOL) & (own.abs() < self._limit)
            written, fits = steps.isfinite(), small.all(-1, keepdim=True)
            size -= size.sign() * (ROUND_UP_FROM - 0.5)
            symbols = torch.where(written & fits, size.round(), 0)
            out.extend(bytes(2 * symbols.numel()))
            torch.frombuffer(out, dtype=torch.int16).copy_(symbols.view(-1).short())
            rows = (written & ~fits).view(-1).nonzero().view(-1)
            exact = self._join(keys, values).flatten(0, 1)[rows].tolist() if len(rows) else []
            known = self._correct(guess, symbols, steps)
            return self._after(state, block, known), list(zip(rows.tolist(), exact, strict=True))

    def _reconstruct(
        self, state: State | None, block: Block, coded: bytearray, exact: Exact
    ) -> tuple[State, None]:
        torch, dim = self._torch, self._facts["head_dim"]
        with self._working():
            steps = self._upload(block[3], torch.float32)[:, None]
            width = 2 * self._facts["group_heads"] * dim
            symbols = self._upload(coded, torch.int16).view(-1, len(steps), width).float()
            known = self._correct(self._guess(state, block, symbols), symbols, steps)
            joined = self._apply("synthesis", block, known).unflatten(2, (2, -1, dim))
            # Each is `[tokens, groups, heads in a group, channels]`.
            keys, values = joined.permute(2, 1, 0, 3, 4)
            units = self._layers[block[0]].units
            keys, values = self._turn(block, keys * units[0], 1), values * units[1]
            if exact:
                places = self._tensor([place for place, _ in exact], torch.int64)
                rows = self._tensor([row for _, row in exact], torch.float32)
                at = places % len(steps), places // len(steps)
                keys[at], values[at] = rows.view(len(exact), 2, -1, dim).unbind(1)
            for (cells, at), half in zip(self._views(block), (keys, values), strict=True):
                cells[at] = half.flatten(1, 2).to(cells.dtype)
            return self._after(state, block, known), None

    def _tensor(self, numbers: Any, dtype: Any) -> Any:
        return self._torch.tensor(numbers, dtype=dtype, device=self._device)

    def _upload(self, data: bytearray, dtype: Any) -> Any:
        return self._torch.frombuffer(data, dtype=dtype).to(self._device)

    def _views(self, block: Block) -> Iterator[tuple[Any, Any]]:
        """For the keys and the values: a view, and the index that picks `[tokens, heads, channels]`."""
        heads, dim = len(range(*block[1])), self._facts["head_dim"]
        for pool, name, offsets, *strides in block[4]:
            dtype = getattr(self._torch, name)
            size, memory = dtype.itemsize, self._pools[pool]
            numbers = memory[: len(memory) // size * size].view(dtype)
            by_head, by_channel = (stride // size for stride in strides)
            starts = len(numbers) - (heads - 1) * by_head - (dim - 1) * by_channel
            view = numbers.as_strided((starts, heads, dim), (1, by_head, by_channel))
            yield view, self._upload(offsets, self._torch.int64) // size

    def _join(self, keys: Any, values: Any) -> Any:
        """From `[tokens, heads, channels]` to `[groups, tokens, width]`."""
        half = self._facts["group_heads"] * self._facts["head_dim"]
        halves = [it.reshape(len(it), -1, half).transpose(0, 1) for it in (keys, values)]
        return self._torch.cat(halves, -1)

    def _turn(self, block: Block, keys: Any, direction: int) -> Any:
        """Puts RoPE on keys, whose first axis is the tokens, or with -1 takes it off."""
        layer, first = self._layers[block[0]], block[2]
        positions = self._torch.arange(first, first + len(keys), device=self._device)
        angles = positions.float().view(-1, *[1] * (keys.dim() - 1)) * layer.frequencies
        cos, sin = angles.cos(), angles.sin() * direction
        (low, high), turned = layer.pairs, keys.clone()
        turned[..., low] = keys[..., low] * cos - keys[..., high] * sin
        turned[..., high] = keys[..., high] * cos + keys[..., low] * sin
        return turned

    def _apply(self, name: str, block: Block, rows: Any) -> Any:
        layer = self._layers[block[0]]
        first = block[1][0] // self._facts["group_heads"] - layer.first_group
        weight, bias = (it[first : first + len(rows)] for it in layer.maps[name])
        # Both sides must predict alike. If the program lets torch make float32 products in TF32 or
        # bf16, only those in float64 still do.
        backend: Any = self._torch.backends.cuda if self._stream else self._torch.backends.mkldnn
        is_exact = backend.matmul.fp32_precision in ("none", "ieee")
        dtype = self._torch.float32 if is_exact else self._torch.float64
        return self._torch.baddbmm(bias.to(dtype), rows.to(dtype), weight.to(dtype).mT).float()

    def _guess(self, state: State | None, block: Block, like: Any) -> Any:
        after = self._layers[block[0]].after
        before = state.get((after, block[1])) if state and after is not None else None
        if before is None:
            return self._torch.zeros_like(like)
        return self._apply("prediction", block, before)

    def _correct(self, guess: Any, symbols: Any, steps: Any) -> Any:
        return guess.addcmul_(symbols, steps.nan_to_num(posinf=0)).clamp_(-self._limit, self._limit)

    def _after(self, state: State | None, block: Block, known: Any) -> State:
        """A new state, so that a call which fails has changed nothing."""
        layer = self._layers[block[0]]
        kept = {key: it for key, it in (state or {}).items() if key != (layer.after, block[1])}
        return kept | ({(block[0], block[1]): known} if layer.has_successor else {})
