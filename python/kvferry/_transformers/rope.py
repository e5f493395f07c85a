"""Learns from a layer's keys how it rotates them.

Attention depends only on distances. So when a text is moved along, every layer's keys stay as they
were but for their rotation, and the candidate that explains this best is the layer's.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

# Positions that the text is moved by.
SHIFT = 97
# Of the keys' variance.
MOST_UNEXPLAINED = 0.1


def _candidates(model: Any, channels: int) -> Iterator[dict[str, Any]]:
    yield {"frequencies": []}
    tables = (it for name, it in model.named_buffers() if name.endswith("inv_freq"))
    for table in dict.fromkeys(tuple(it.float().flatten().tolist()) for it in tables):
        spare = channels - 2 * len(table)
        starts = sorted({0, spare}) if spare >= 0 else []
        for start, interleaved, sign in itertools.product(starts, (False, True), (1, -1)):
            rates = [sign * it for it in table]
            yield {"frequencies": rates, "interleaved": interleaved, "rotary_start": start}


def _moved(keys: Any, rope: dict[str, Any]) -> Any:
    angles = SHIFT * torch.tensor(rope["frequencies"], dtype=keys.dtype)
    stride, gap = (2, 1) if rope.get("interleaved") else (1, len(angles))
    low = rope.get("rotary_start", 0) + stride * torch.arange(len(angles))
    pairs = torch.complex(keys[..., low], keys[..., low + gap]) * torch.exp(1j * angles)
    moved = keys.clone()
    moved[..., low], moved[..., low + gap] = pairs.real, pairs.imag
    return moved


def learn(model: Any, keys: Any, shifted: Any) -> dict[str, Any] | None:
    """From the keys of a text, and of the same `SHIFT` later. `None` for an unknown rotation."""
    keys, shifted = keys.cpu().double(), shifted.cpu().double()

    def error(rope: dict[str, Any]) -> float:
        return float((_moved(keys, rope) - shifted).square().mean())

    best = min(_candidates(model, keys.shape[3]), key=error)
    if error(best) <= MOST_UNEXPLAINED * float(keys.var(2).mean()):
        return best
    # Learned positions change the keys too, and unlike a rotation also their lengths.
    if torch.allclose(keys.norm(dim=3), shifted.norm(dim=3), rtol=0.02):
        return best if error(best) <= MOST_UNEXPLAINED * error({"frequencies": []}) else None
    return best
