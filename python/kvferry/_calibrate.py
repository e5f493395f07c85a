"""`kvferry.calibrate`: a codebook for a `transformers` model, wherever it is loaded."""

import os
from collections.abc import Sequence
from typing import Any

from . import _native


def calibrate(
    model: Any,
    texts: Sequence[str] = (),
    *,
    out: str | os.PathLike[str],
    tokenizer: Any = None,
    max_kl: float | None = None,
    tensor_parallel: int = 1,
) -> dict[str, float]:
    """Fits the calibrated codec to the model, and writes its codebook to `out`.

    Without `texts` it takes a built-in mix, and without a `tokenizer` the one that goes with the
    model's name. Returns the `ratio` and `mean_kl` to expect, and `int4_kl`. The model is left as
    it was, and must not be used by another thread meanwhile.
    """
    import torch

    from ._attention import observed, unwrapped
    from ._runner import Runner

    model = unwrapped(model)
    if not (max_kl is None or 1e-6 <= max_kl <= 10) or tensor_parallel < 1:
        raise ValueError("max_kl must be 0.000001 to 10 nats, and tensor_parallel at least 1")
    _native.check_writable(out)
    if tokenizer is None:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    built_in, most_tokens = _native.calibration_text()
    texts = [texts] if isinstance(texts, str) else texts or [built_in]
    each, ids = most_tokens // len(texts), []
    for text in texts:
        ids += tokenizer(text[: 64 * each], add_special_tokens=False, verbose=False).input_ids[
            :each
        ]

    runner = Runner(model)
    with observed(model, runner.attend), torch.no_grad():
        figures = _native.calibrate(runner, ids, max_kl, tensor_parallel, out)
    return dict(zip(("ratio", "mean_kl", "int4_kl"), figures, strict=True))
