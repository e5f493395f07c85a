"""What the native half is told of a model before any study."""

from typing import Any

import torch
import transformers

from .attention import Call

PREFILL_TOKENS = 2048
# For a model that names no limit. No longer window is looked for.
MOST_POSITIONS = 1 << 21
PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def describe(model: Any, calls: list[Call], chunk: int) -> dict[str, Any]:
    """`calls` are those of one pass."""
    config, name = model.config.get_text_config(), type(model).__name__
    indices = [getattr(call.module, "layer_idx", None) for call in calls]
    if not calls:
        raise ValueError(f"{name} ran no attention layer that can be observed")
    if None in indices or len(set(indices)) < len(calls) or any(len(it.query) > 1 for it in calls):
        raise ValueError(f"{name} does not run one self-attention in each layer")
    positions, device = _positions(config), calls[0].query.device
    gpu = f" on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    scores = sum(2 * PREFILL_TOKENS * it.query.shape[1] * it.query.shape[3] for it in calls)
    return {
        "name": model.name_or_path or name,
        "runner": "transformers",
        "attention": [_attention(call, positions) for call in calls],
        "vocab_size": getattr(model.get_output_embeddings(), "out_features", config.vocab_size),
        "max_positions": positions,
        "flops": 2 * _active_weights(model, config) + scores,
        "chunk": chunk,
        "precision": PRECISIONS.get(model.dtype, str(model.dtype)),
        "weights": _quantisation(model.config),
        "backend": f"transformers {transformers.__version__}{gpu}",
        "q_is": "as the attention function gets it, pre-scale",
    }


def _attention(call: Call, positions: int) -> dict[str, Any]:
    try:
        window = call.mask.window(min(positions, MOST_POSITIONS), call.query.device)
    except ValueError:
        # Chunked attention is plain within its first chunk. A longer pass is refused.
        window = None
    return {
        "index": call.layer,
        "heads": call.query.shape[1],
        "kv_heads": call.key.shape[1],
        "head_dim": call.key.shape[3],
        "value_dim": call.value.shape[3],
        "scale": call.scale,
        "window": window,
        "soft_cap": call.soft_cap,
        "sinks": [] if call.sinks is None else call.sinks.float().flatten().tolist(),
    }


def _positions(config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None) or MOST_POSITIONS
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(unscaled * (rope.get("factor") or 1)))


def _active_weights(model: Any, config: Any) -> float:
    names = "num_experts", "num_local_experts", "n_routed_experts"
    experts = next(filter(None, (getattr(config, name, None) for name in names)), 1)
    idle = max(0, 1 - (getattr(config, "num_experts_per_tok", None) or 1) / experts)
    routed = sum(it.numel() for name, it in model.named_parameters() if ".experts." in name)
    return float(model.base_model.num_parameters(exclude_embeddings=True) - idle * routed)


def _quantisation(config: Any) -> str:
    scheme = getattr(config, "quantization_config", None) or {"quant_method": "native"}
    scheme = scheme if isinstance(scheme, dict) else scheme.to_dict()
    method = scheme["bnb_4bit_quant_type" if scheme.get("load_in_4bit") else "quant_method"]
    return str(getattr(method, "value", method))
