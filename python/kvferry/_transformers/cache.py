"""Takes a `transformers` cache apart into what a server would send, and puts it together again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .tensors import from_bytes, to_bytes, to_rows


@contextlib.contextmanager
def watched(cache: Any, written: Callable[[int, Any, Any], None]) -> Iterator[None]:
    """Shows each layer's new keys and values, of which a windowed layer keeps only the last."""
    update = cache.update

    def watch(keys: Any, values: Any, layer_idx: int, *args: Any, **more: Any) -> Any:
        written(layer_idx, keys, values)
        return update(keys, values, layer_idx, *args, **more)

    cache.update = watch
    try:
        yield
    finally:
        del cache.update


@dataclass(frozen=True)
class KvPart:
    """A layer's keys and values. MLA's two vectors travel as one, as servers keep them."""

    layer: int
    heads: int
    widths: tuple[int, int]
    is_latent: bool
    dtype: Any

    def shape(self) -> dict[str, Any]:
        if self.is_latent:
            return {"latent": {"width": sum(self.widths)}}
        return {"kv": {"heads": self.heads, "widths": self.widths}}

    def pack(self, keys: Any, values: Any) -> tuple[bytes, bytes]:
        if self.is_latent:
            return to_rows(torch.cat([keys, values], -1), torch.bfloat16), b""
        return to_rows(keys, torch.bfloat16), to_rows(values, torch.bfloat16)

    def restore(self, cache: Any, halves: tuple[bytes, bytes]) -> None:
        numbers, own = [from_bytes(it, torch.bfloat16) for it in halves], cache.layers[self.layer]
        if self.is_latent:
            numbers = list(numbers[0].view(-1, sum(self.widths)).split(self.widths, -1))
        own.keys, own.values = (
            it.reshape(1, -1, self.heads, width).transpose(1, 2).to(own.keys.device, self.dtype)
            for it, width in zip(numbers, self.widths, strict=True)
        )


@dataclass(frozen=True)
class StatePart:
    """A layer's recurrent state and the inputs of its convolution."""

    layer: int
    lengths: tuple[int, ...]
    # Of the model's convolutions. One of width n needs only the last n - 1 inputs.
    kernels: frozenset[int]

    def shape(self) -> dict[str, Any]:
        return {"state": {"lengths": self.lengths}}

    def tensors(self, cache: Any) -> tuple[list[Any], list[Any]]:
        def held(name: str) -> list[Any]:
            states = getattr(cache.layers[self.layer], name, None)
            each = states.values() if isinstance(states, dict) else [states]
            return [it for it in each if it is not None]

        inputs = [it[..., 1:] if it.shape[-1] in self.kernels else it for it in held("conv_states")]
        return held("recurrent_states"), inputs

    def pack(self, cache: Any) -> list[bytes]:
        return [b"".join(map(to_bytes, half)) for half in self.tensors(cache)]

    def restore(self, cache: Any, halves: tuple[bytes, bytes]) -> None:
        for tensors, data in zip(self.tensors(cache), halves, strict=True):
            pieces = from_bytes(data).split([it.numel() for it in tensors]) if tensors else ()
            for tensor, piece in zip(tensors, pieces, strict=True):
                tensor.copy_(piece.view(tensor.shape))


def parts_of(model: Any, cache: Any, written: dict[int, Any]) -> list[KvPart | StatePart]:
    """From a cache that has seen a prompt, and the keys and values that its layers wrote."""
    rank = getattr(model.config.get_text_config(), "kv_lora_rank", None)
    convolutions = (it for it in model.modules() if isinstance(it, torch.nn.Conv1d))
    kernels = frozenset(it.kernel_size[0] for it in convolutions)
    parts: list[KvPart | StatePart] = []
    for layer, own in enumerate(cache.layers):
        if getattr(own, "compressed_states", None):
            raise ValueError(f"layer {layer} keeps a compressed cache, which is not supported")
        if layer in written:
            keys, values = written[layer]
            heads, widths = keys.shape[1], (keys.shape[3], values.shape[3])
            parts.append(KvPart(layer, heads, widths, (heads, widths[0]) == (1, rank), keys.dtype))
        halves = StatePart(layer, (), kernels).tensors(cache)
        if any(lengths := tuple(sum(it.numel() for it in half) for half in halves)):
            parts.append(StatePart(layer, lengths, kernels))
    if not written:
        raise ValueError(f"{type(model).__name__} writes no keys to a cache of transformers")
    return parts
