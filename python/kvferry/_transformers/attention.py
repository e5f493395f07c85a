"""An attention function for `transformers` that shows each layer to an observer.

It never builds an n-by-n matrix: the mask stays a function, and where the fused kernel cannot
take the layer, queries go through in blocks.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

NAME = "kvferry"
BLOCK_QUERIES = 256
# Arguments that change the scores in ways that the studies do not model.
UNSUPPORTED = ("position_bias", "alibi", "indices", "score_mod")


@dataclass(frozen=True)
class Call:
    """One layer's attention. The tensors are `[1, heads, tokens, channels]`.

    The keys end with the queries' own. Under a window, earlier ones may be missing.
    """

    module: Any
    query: Any
    key: Any
    value: Any
    mask: "Mask"
    scale: float
    soft_cap: float | None
    sinks: Any

    @property
    def layer(self) -> int:
        return int(self.module.layer_idx)


# It may answer with the mixed values, `[1, tokens, heads, channels]`, in attention's place.
Observer = Callable[[Call], Any]
# With the length of the sequence, this pass included.
_pass: contextvars.ContextVar[tuple[Observer, int]] = contextvars.ContextVar(NAME)


@dataclass(frozen=True)
class Mask:
    """Whether a query sees a key, as `transformers` describes it."""

    function: Callable[..., Any]
    _windows: dict[int, int | None] = field(default_factory=dict)

    def window(self, tokens: int, device: Any) -> int | None:
        """How many keys a query sees, if not all before it. Any other pattern is refused."""
        if tokens not in self._windows:
            zero = torch.zeros((), dtype=torch.long, device=device)
            keys = torch.arange(tokens, device=device)[None]
            queries = keys.T[[0, tokens // 3, tokens // 2, max(tokens - 2, 0), -1]]
            seen = self.function(zero, zero, queries, keys).expand(len(queries), tokens)
            window = int(seen[-1].sum())
            if not torch.equal(seen, _visible(queries, keys, window)):
                raise ValueError(
                    "only causal attention, with or without a sliding window, is supported"
                )
            self._windows[tokens] = window if window < tokens else None
        return self._windows[tokens]


def _visible(queries: Any, keys: Any, window: int) -> Any:
    return (keys <= queries) & (keys > queries - window)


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

    (observer, tokens), (new, channels) = _pass.get(), query.shape[2:]
    window = attention_mask.window(tokens, query.device)
    if not min(tokens, new + (window or tokens) - 1) <= key.shape[2] <= tokens:
        kind = type(module).__name__
        raise ValueError(f"{kind} attends with keys of its own, which is not supported")
    scale = scaling or channels**-0.5
    call = Call(module, query, key, value, attention_mask, scale, softcap, s_aux)
    if (mixed := observer(call)) is not None:
        return mixed, None
    # With values of another size the fused kernels can fall back to a whole matrix.
    is_plain = window is None and softcap is None and s_aux is None and value.shape == key.shape
    mixed = _fused(call) if is_plain else _in_blocks(call, window or tokens)
    return mixed.flatten(0, 1)[None].transpose(1, 2).contiguous(), None


def _by_kv_head(call: Call) -> tuple[Any, Any, Any]:
    """`[KV heads, query heads of each or 1, tokens, channels]`, so that no key is copied."""
    query = call.query[0].unflatten(0, (call.key.shape[1], -1))
    return query, call.key[0, :, None], call.value[0, :, None]


def _fused(call: Call) -> Any:
    query, key, value = _by_kv_head(call)
    key, value = (it.expand(-1, query.shape[1], -1, -1) for it in (key, value))
    mask = causal_lower_right(query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, mask, scale=call.scale)


def _in_blocks(call: Call, window: int) -> Any:
    """In f32: real scores reach the thousands, where 16 bits cannot tell keys apart."""
    query, key, value = _by_kv_head(call)
    places, blocks = torch.arange(key.shape[2], device=query.device), []
    first = key.shape[2] - query.shape[2]
    for start in range(first, len(places), BLOCK_QUERIES):
        own = slice(start, start + BLOCK_QUERIES)
        seen = slice(max(0, start - window + 1), own.stop)
        block = query[:, :, start - first : own.stop - first].float() * call.scale
        scores = torch.einsum("hgqc,hkc->hgqk", block, key[:, 0, seen].float())
        if call.soft_cap is not None:
            scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
        scores.masked_fill_(~_visible(places[own, None], places[None, seen], window), -torch.inf)
        weights = scores.softmax(-1)
        if call.sinks is not None:
            sinks = call.sinks.float().view(len(key), -1, 1, 1)
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
        blocks.append(torch.einsum("hgqk,hkc->hgqc", weights, value[:, 0, seen].float()))
    return torch.cat(blocks, 2).to(value.dtype)


@contextlib.contextmanager
def observed(model: Any, observer: Observer, tokens: int) -> Iterator[None]:
    """Routes attention through the observer for a pass that brings the sequence to `tokens`."""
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
    token = _pass.set((observer, tokens))
    try:
        model.eval()
        for config in configs.values():
            config._attn_implementation_internal = NAME
        # A module that was compiled in place would trace the observer.
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            yield
    finally:
        _pass.reset(token)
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
