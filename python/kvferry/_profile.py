"""`kvferry.profile`: the attention profile of a `transformers` model, wherever it is loaded."""

import json
import os
import resource
import time
from collections.abc import Sequence
from typing import Any

from . import _native
from ._weights import fingerprint

_MIB = 1 << 20
_Path = str | os.PathLike[str]


def profile(
    model: Any,
    text: str | Sequence[int],
    *,
    ctx: int,
    tokenizer: Any = None,
    queries: int = 64,
    out: _Path | None = None,
    rows: _Path | None = None,
) -> dict[str, Any]:
    """Measures which keys the model's attention uses on the first `ctx` tokens of a text.

    `text` is the text itself or its token ids. Without a `tokenizer`, the one that goes with the
    model's name is loaded. Returns the profile, which `out` gets as JSON; `rows` gets every row as
    CSV. The model is left as it was, and must not be used by another thread meanwhile.
    """
    import torch

    from ._attention import Call, as_bytes, observed, unwrapped

    model = unwrapped(model)
    if ctx < 1 or queries < 1:
        raise ValueError("ctx and queries must be at least 1")
    paths = [os.path.realpath(path) for path in (out, rows) if path is not None]
    if len(set(paths)) < len(paths):
        raise ValueError("out and rows are one file; give each its own path")
    for path in paths:
        _native.check_writable(path)
    ids = _first_tokens(model, text, ctx, tokenizer)
    recorder = _native.Recorder(ids, queries)

    def record(call: Call) -> tuple[Any, Any, int | None]:
        (_, heads, tokens, head_dim), positions = call.query.shape, recorder.positions()
        if call.key.shape[2] != tokens:
            kind = type(call.module).__name__
            raise ValueError(f"{kind} attends with keys of its own, which is not supported")
        window = call.mask.window(positions, tokens, call.query.device)
        shape = heads, call.key.shape[1], head_dim
        inputs = as_bytes(call.key), as_bytes(call.query[:, :, positions])
        recorder.add(call.module.layer_idx, shape, call.scale, call.soft_cap, window, *inputs)
        return call.key, call.value, window

    device = model.get_input_embeddings().weight.device
    tokens = torch.tensor([ids], device=device)
    began = time.perf_counter()
    with observed(model, record), torch.no_grad():
        # The base model has no LM head, whose logits would dwarf everything else.
        model.base_model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    seconds = time.perf_counter() - began

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    on_gpu, precision = device.type == "cuda", str(model.dtype).removeprefix("torch.")
    run_info = {
        "model": f"{model.name_or_path or type(model).__name__} (transformers, {precision})",
        "machine": f"{torch.cuda.get_device_name(device)}, " if on_gpu else "",
        "corpus": "a text, first tokens" if isinstance(text, str) else "given token ids",
        "precision": precision,
        "weights_fingerprint": fingerprint(
            model.name_or_path, getattr(model.config, "_commit_hash", None)
        ),
        "prefill_s": seconds,
        "peak_alloc_mib": torch.cuda.max_memory_allocated(device) / _MIB if on_gpu else resident,
        "peak_reserved_mib": torch.cuda.max_memory_reserved(device) / _MIB if on_gpu else resident,
    }
    written = recorder.finish(json.dumps(run_info), out, rows)
    if written is None:
        raise ValueError(f"{type(model).__name__} ran no attention layer that can be observed")
    summary, failure = written
    result: dict[str, Any] = json.loads(summary)
    if failure:
        # A full disk must not cost the run.
        vars(failure)["profile"] = result
        raise failure
    return result


def _first_tokens(model: Any, text: str | Sequence[int], ctx: int, tokenizer: Any) -> list[int]:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    scaling = getattr(config, "rope_parameters", None) or {}
    if limit and ctx > limit * (scaling.get("factor") or 1):
        raise ValueError(f"ctx {ctx} is beyond the {limit} positions of this model")
    if isinstance(text, str):
        if tokenizer is None:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
        # As the command reads a file, so that both see the same tokens.
        clean = text[: 64 * ctx + 2 * _MIB].removeprefix("\ufeff")
        clean = clean.replace("\r\n", "\n").replace("\r", "\n")
        text = tokenizer(clean, add_special_tokens=False, verbose=False)["input_ids"]
    ids = [int(token) for token in text[:ctx]]
    if len(ids) < ctx:
        raise ValueError(f"the text has {len(ids)} tokens, too short for ctx {ctx}")
    if not 0 <= min(ids) <= max(ids) < config.vocab_size:
        raise ValueError(f"a token id is outside the model's vocabulary of {config.vocab_size}")
    return ids
