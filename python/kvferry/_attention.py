"""An attention function for `transformers` that shows each layer to an observer.

It never builds an n-by-n matrix: the mask stays a function, and where the fused kernel cannot
take the whole prompt, queries go through in blocks.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

NAME = "kvferry"
BLOCK_QUERIES = 256
# Arguments that change the scores in ways that the profile does not model.
UNSUPPORTED = ("position_bias", "alibi", "indices", "score_mod")


@dataclass(frozen=True)
class Call:
    """One layer's attention. The tensors are `[1, heads, tokens, channels]`."""

    module: Any
    query: Any
    key: Any
    value: Any
    mask: "Mask"
    scale: float
    soft_cap: float | None


# Returns the keys and values to attend to, which end with the queries' own, and the window.
Observer = Callable[[Call], tuple[Any, Any, int | None]]
_observer: contextvars.ContextVar[Observer] = contextvars.ContextVar(NAME)


@dataclass(frozen=True)
class Mask:
    """Whether a query sees a key, as `transformers` describes it."""

    function: Callable[..., Any]

    def window(self, positions: list[int], tokens: int, device: Any) -> int | None:
        """How many keys a query sees, if not all before it. Any other pattern is refused."""
        zero = torch.zeros((), dtype=torch.long, device=device)
        queries = torch.tensor(positions, device=device)[:, None]
        keys = torch.arange(tokens, device=device)[None]
        seen = self.function(zero, zero, queries, keys).expand(len(positions), tokens)
        window = int(seen[-1].sum())
        if not torch.equal(seen, _visible(queries, keys, window)):
            raise ValueError(
                "only causal attention, with or without a sliding window, is supported"
            )
        return window if window < tokens else None


def _visible(queries: Any, keys: Any, window: int) -> Any:
    return (keys <= queries) & (keys > queries - window)


def as_bytes(heads_first: Any) -> bytes:
    """In `f32`, with a row for each token."""
    data: bytes = heads_first[0].transpose(0, 1).cpu().float().numpy().tobytes()
    return data


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    **more: Any,
) -> tuple[Any, None]:
    odd = [name for name in UNSUPPORTED if more.get(name) is not None]
    if odd or not isinstance(attention_mask, Mask):
        what = odd[0] if odd else "a mask of its own"
        raise ValueError(f"{type(module).__name__} attends with {what}, which is not supported")

    scale = scaling or query.shape[3] ** -0.5
    call = Call(module, query, key, value, attention_mask, scale, softcap)
    key, value, window = _observer.get()(call)
    key, value = (it.repeat_interleave(query.shape[1] // it.shape[1], 1) for it in (key, value))
    # With values of another size the fused kernels can fall back to a whole matrix.
    if window is None and softcap is None and s_aux is None and value.shape == query.shape:
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    else:
        mixed = _in_blocks(query, key, value, scale, window or key.shape[2], softcap, s_aux)
    return mixed.transpose(1, 2).contiguous(), None


def _in_blocks(
    query: Any, key: Any, value: Any, scale: float, window: int, cap: float | None, sinks: Any
) -> Any:
    places, blocks = torch.arange(key.shape[2], device=query.device), []
    first = key.shape[2] - query.shape[2]
    for start in range(first, len(places), BLOCK_QUERIES):
        own = slice(start, start + BLOCK_QUERIES)
        seen = slice(max(0, start - window + 1), own.stop)
        scores = (
            query[:, :, start - first : own.stop - first] @ key[:, :, seen].mT
        ).float() * scale
        if cap is not None:
            scores = cap * torch.tanh(scores / cap)
        scores.masked_fill_(~_visible(places[own, None], places[None, seen], window), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float().view(1, -1, 1, 1))
        blocks.append((scores - total).exp().to(value.dtype) @ value[:, :, seen])
    return torch.cat(blocks, 2)


@contextlib.contextmanager
def observed(model: Any, observer: Observer) -> Iterator[None]:
    """Routes the model's attention through the observer, and then puts everything back."""
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"{type(model).__name__} does not use the AttentionInterface of transformers, "
            "so its attention cannot be observed"
        )
    if model.config.is_encoder_decoder:
        raise ValueError("only decoder-only models are supported")
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, lambda mask_function, **_: Mask(mask_function))

    modules = list(model.modules())
    configs = {id(it.config): it.config for it in modules if isinstance(it, PreTrainedModel)}
    were = [(config, config._attn_implementation_internal) for config in configs.values()]
    training = [module for module in modules if module.training]
    token = _observer.set(observer)
    try:
        model.eval()
        for config in configs.values():
            config._attn_implementation_internal = NAME
        # A module that was compiled in place would trace the observer.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _observer.reset(token)
        for config, implementation in were:
            config._attn_implementation_internal = implementation
        for module in training:
            module.training = True


def unwrapped(model: Any) -> Any:
    """The `transformers` model inside wrappers such as torch.compile's, peft's or DDP's.

    LoRA layers lie within it, and so stay in effect.
    """
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
        if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "this adapter adds virtual tokens, which cannot be observed; "
                "pass its get_base_model() to measure the model without them"
            )
    raise ValueError(
        f"{type(model).__name__} holds no model of transformers, so it has no AttentionInterface "
        "through which to observe its attention"
    )
