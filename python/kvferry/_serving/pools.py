"""The memory that a framework's cache tensors lie in."""

from typing import Any


def place_in_pools(tensor: Any, pools: list[Any]) -> tuple[int, int]:
    """The pool that a view lies in, and its offset there. A new storage is added to `pools`."""
    import torch

    storage = tensor.untyped_storage()
    starts = [pool.data_ptr() for pool in pools]
    if storage.data_ptr() not in starts:
        pools.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
        starts.append(storage.data_ptr())
    return starts.index(storage.data_ptr()), tensor.data_ptr() - storage.data_ptr()


def content_suffix(tensor: Any) -> str | None:
    """How a region's content ends for these numbers. `None` unless lossy codecs can act on them."""
    suffixes = {"torch.bfloat16": "", "torch.float16": "_f16", "torch.float32": "_f32"}
    return suffixes.get(str(tensor.dtype))
