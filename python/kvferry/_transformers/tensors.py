"""Tensors as the native half takes them: bytes, with a row for each token."""

from typing import Any

import torch


def to_bytes(tensor: Any, dtype: Any = torch.float32) -> bytes:
    data: bytes = tensor.cpu().to(dtype).contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return data


def to_rows(heads_first: Any, dtype: Any = torch.float32) -> bytes:
    """From `[1, heads, tokens, channels]`."""
    return to_bytes(heads_first[0].transpose(0, 1), dtype)


def from_bytes(data: bytes, dtype: Any = torch.float32) -> Any:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
