"""The four studies, for a `transformers` model wherever it is loaded.

Each leaves the model as it was, and no other thread may use it meanwhile. Without a `tokenizer`,
the one that goes with the model's name is loaded.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

from . import _native

_Path = str | os.PathLike[str]
# A text, or its token ids.
_Text = str | Sequence[int]


def profile(
    model: Any,
    text: _Text,
    *,
    ctx: int,
    tokenizer: Any = None,
    queries: int = 64,
    chunk: int = 2048,
    out: _Path | None = None,
    rows: _Path | None = None,
) -> dict[str, Any]:
    """Measures which keys the model's attention uses on the first `ctx` tokens of a text.

    `text` is the text itself or its token ids, of which `chunk` pass through the model at once.
    Returns the profile, which `out` gets as JSON; `rows` gets every row as CSV.
    """
    _check_counts(ctx=[ctx], queries=[queries], chunk=[chunk])
    if out is not None and rows is not None and os.path.realpath(out) == os.path.realpath(rows):
        raise ValueError("out and rows are one file; give each its own path")
    runner = _runner(model, tokenizer, chunk)
    return _result("profile", _native.profile(runner, _text(text), ctx, queries, out, rows))


def sparse(
    model: Any,
    text: _Text,
    *,
    ctx: int,
    tokenizer: Any = None,
    policy: str | Sequence[str] = ("top-k", "top-pages", "quest", "window", "random"),
    keep: float | Sequence[float] = (0.02, 0.05, 0.1, 0.25),
    page_tokens: int | Sequence[int] = 16,
    dense_layers: Sequence[int] = (),
    max_kl: float = 0.01,
    codes: bool = True,
    out: _Path | None = None,
) -> dict[str, Any]:
    """Measures what attending to only some keys does to the 64 tokens after a prompt of `ctx`.

    Returns what `kvferry sparse` writes, which `out` gets as JSON.
    """
    policies, shares, sizes = _list(policy), _list(keep), _list(page_tokens)
    _check_counts(ctx=[ctx], page_tokens=sizes)
    _check_kl(max_kl)
    if not (policies and shares and all(0 < share <= 1 for share in shares)):
        raise ValueError("give a policy, and shares to keep that are above 0 and up to 1")
    options = {
        "text": _text(text),
        "ctx": ctx,
        "policy": policies,
        "keep": shares,
        "page_tokens": sizes,
        "dense_layers": _list(dense_layers),
        "max_kl": max_kl,
        "codes": codes,
    }
    return _result("result", _native.sparse(_runner(model, tokenizer), options, out))


def handoff(
    model: Any,
    text: _Text | Sequence[str],
    *,
    ctx: int,
    tokenizer: Any = None,
    codec: str | Sequence[str] = "raw",
    codebook: _Path | None = None,
    profile: _Path | None = None,
    max_kl: float = 0.01,
    out: _Path | None = None,
) -> dict[str, Any]:
    """Sends the cache of a prompt of `ctx` tokens through each codec, and decodes 64 more.

    `text` may be a list of texts. Returns what `kvferry handoff` writes, which `out` gets as JSON.
    """
    _check_counts(ctx=[ctx])
    _check_kl(max_kl)
    if not (codecs := _list(codec)):
        raise ValueError("give at least one codec")
    given = _list(text)
    options = {
        "texts": given if given and isinstance(given[0], str) else [_text(given)],
        "ctx": ctx,
        "codec": codecs,
        "codebook": codebook,
        "profile": profile,
        "max_kl": max_kl,
    }
    return _result("result", _native.handoff(_runner(model, tokenizer), options, out))


def calibrate(
    model: Any,
    texts: Sequence[str] = (),
    *,
    out: _Path,
    tokenizer: Any = None,
    max_kl: float | None = None,
    tensor_parallel: int = 1,
) -> dict[str, Any]:
    """Fits the calibrated codec to the model, and writes its codebook to `out`.

    Without `texts` it takes a built-in mix. Returns what it measured on passages that chose nothing:
    the `ratio`, the `mean_kl` with its `kl_deviation` and `worst_kl`, and `int4_kl`.
    """
    _check_counts(tensor_parallel=[tensor_parallel])
    if max_kl is not None:
        _check_kl(max_kl)
    runner = _runner(model, tokenizer)
    return _result("result", _native.calibrate(runner, _list(texts), max_kl, tensor_parallel, out))


def _runner(model: Any, tokenizer: Any, chunk: int = 2048) -> Any:
    from ._transformers import Runner

    return Runner(model, tokenizer, chunk)


def _list(one_or_many: Any) -> list[Any]:
    return [one_or_many] if isinstance(one_or_many, str | int | float) else list(one_or_many)


def _text(text: _Text) -> _Text:
    if isinstance(text, str):
        return text
    ids = [int(token) for token in text]
    if not all(0 <= token < 1 << 32 for token in ids):
        raise ValueError("a token id is outside the model's vocabulary")
    return ids


def _check_counts(**counts: list[int]) -> None:
    for name, values in counts.items():
        if min(values, default=0) < 1:
            raise ValueError(f"{name} must be at least 1")


def _check_kl(max_kl: float) -> None:
    if not 1e-6 <= max_kl <= 10:
        raise ValueError("max_kl must be 0.000001 to 10 nats")


def _result(attribute: str, written: tuple[str, OSError | None]) -> dict[str, Any]:
    summary, failure = written
    result: dict[str, Any] = json.loads(summary)
    if failure:
        # A full disk must not cost the run.
        vars(failure)[attribute] = result
        raise failure
    return result
