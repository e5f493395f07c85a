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
LARGEST_RESIDUAL = 2000
LARGEST_COEFFICIENT = 4096
WAVES, WINDOW, COMPARED, FULL_GAIN = 16, 1024, 256, 15
MAPS = ("analysis", "prediction", "synthesis")

Heads = tuple[int, int]
# A pool, its dtype, each token's offset, and the strides of heads and of channels, in bytes.
Cells = tuple[int, str, bytearray, int, int]
# A layer, its heads, the first token, each token's step, and the cells of the keys and the values.
Block = tuple[int, Heads, int, bytearray, Sequence[Cells]]
# The rows that travel exactly: each its place among all groups' tokens, and its channels.
Exact = list[tuple[int, list[float]]]
# The symbols `[groups, tokens, width]` and the references `[groups, tokens]`, each in 16 bits.
Coded = tuple[bytearray, bytearray]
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
        self, state: State | None, block: Block, out: Coded, _: Exact
    ) -> tuple[State, Exact]:
        """Fills `out`, whose arrays are empty."""
        torch = self._torch
        with self._working():
            steps = self._upload(block[3], torch.float32)[:, None]
            keys, values = (cells[at].float() for cells, at in self._views(block))
            units = self._layers[block[0]].units
            plain = self._join(self._turn(block, keys, -1) / units[0], values / units[1])
            own = self._apply("analysis", block, plain)
            guess = self._guess(state, block, own)
            residuals = own - guess
            small = residuals.abs() < LARGEST_RESIDUAL * self._facts["step"]
            fits = (small & (own.abs() < self._limit)).all(-1, keepdim=True) & (steps > 0)
            written = steps.isfinite()
            residuals = torch.where(written & fits, residuals, 0)
            references, symbols = self._choose_references(residuals), torch.empty_like(own)
            known = self._correct(guess, self._rebuild(references, steps, symbols, residuals))
            for array, numbers in zip(out, (symbols, references), strict=True):
                array.extend(bytes(2 * numbers.numel()))
                torch.frombuffer(array, dtype=torch.int16).copy_(numbers.view(-1).short())
            rows = (written & ~fits).view(-1).nonzero().view(-1)
            exact = self._join(keys, values).flatten(0, 1)[rows].tolist() if len(rows) else []
            return self._after(state, block, known), list(zip(rows.tolist(), exact, strict=True))

    def _reconstruct(
        self, state: State | None, block: Block, coded: Coded, exact: Exact
    ) -> tuple[State, None]:
        torch, dim = self._torch, self._facts["head_dim"]
        with self._working():
            steps = self._upload(block[3], torch.float32)[:, None]
            width = 2 * self._facts["group_heads"] * dim
            symbols = self._upload(coded[0], torch.int16).view(-1, len(steps), width).float()
            references = self._upload(coded[1], torch.int16).view(-1, len(steps)).long()
            residuals = self._rebuild(references, steps, symbols, None)
            known = self._correct(self._guess(state, block, symbols), residuals)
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

    def _choose_references(self, residuals: Any) -> Any:
        torch, chosen = self._torch, []
        for rows in residuals[..., :COMPARED].split(WINDOW, 1):
            signs, waves = rows.sign(), torch.arange(rows.shape[1], device=self._device) % WAVES
            places = (signs @ signs.mT).masked_fill_(waves >= waves[:, None], -torch.inf).argmax(-1)
            nearest = rows.take_along_dim(places[..., None], 1)
            factors = ((rows * nearest).sum(-1) / nearest.square().sum(-1)).nan_to_num(0)
            gains = (factors.clamp(0, 1) * FULL_GAIN).round().long()
            chosen.append(torch.where((gains > 0) & (waves > 0), gains * WINDOW + places, 0))
        return torch.cat(chosen, 1)

    def _rebuild(self, references: Any, steps: Any, symbols: Any, residuals: Any | None) -> Any:
        """The residuals that the receiver has. Given the true ones, it fills `symbols` first."""
        tokens = self._torch.arange(len(steps), device=self._device)
        targets = (tokens // WINDOW * WINDOW + references % WINDOW)[..., None]
        factors = (references // WINDOW).float()[..., None] / FULL_GAIN
        rebuilt, steps = self._torch.zeros_like(symbols), steps.nan_to_num(posinf=0)
        for wave in (slice(first, None, WAVES) for first in range(WAVES)):
            expected = factors[:, wave] * rebuilt.take_along_dim(targets[:, wave], 1)
            if residuals is not None:
                size = ((residuals[:, wave] - expected) * steps[wave].reciprocal()).nan_to_num(0)
                symbols[:, wave] = (size - size.sign() * (ROUND_UP_FROM - 0.5)).round()
            rebuilt[:, wave] = expected + symbols[:, wave] * steps[wave]
        return rebuilt

    def _correct(self, guess: Any, residuals: Any) -> Any:
        return guess.add_(residuals).clamp_(-self._limit, self._limit)

    def _after(self, state: State | None, block: Block, known: Any) -> State:
        """A new state, so that a call which fails has changed nothing."""
        layer = self._layers[block[0]]
        kept = {key: it for key, it in (state or {}).items() if key != (layer.after, block[1])}
        return kept | ({(block[0], block[1]): known} if layer.has_successor else {})
