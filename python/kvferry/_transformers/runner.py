"""Runs a model's passes for the studies. `crates/python/src/transformers.rs` calls it."""

import copy
import functools
import inspect
import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache

from .._native import emit
from .._weights import checkpoint_files, local_folder
from . import rope
from .attention import Call, Observer, observed, unwrapped
from .cache import KvPart, StatePart, parts_of, watched
from .description import describe
from .tensors import from_bytes, to_bytes, to_rows

PROBE_TOKENS = 16
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj")


def _watch_nothing(_: Call) -> None:
    pass


class Runner:
    def __init__(self, model: Any, tokenizer: Any = None, chunk: int = 2048) -> None:
        self._model, self._given_tokenizer, self._chunk = unwrapped(model), tokenizer, chunk
        self._config = self._model.config.get_text_config()
        self._device = self._model.get_input_embeddings().weight.device
        self._probe = [n * self._config.vocab_size // 19 for n in range(1, PROBE_TOKENS + 1)]
        # The latest prefill's cache, whose contents are replaced by what is restored.
        self._template: Any = None
        self._prompt_tokens = 0
        self._restored: dict[int, tuple[bytes, bytes]] = {}
        # The sequence that is being decoded.
        self._cache: Any = None
        self._tokens = 0

    def _run(
        self, module: Any, ids: list[int], first: int, observer: Observer, cache: Any, **more: Any
    ) -> tuple[Any, Any]:
        """Returns the output and its cache."""
        # Releases of transformers differ in this name.
        named = inspect.signature(module.forward).parameters
        keyword = "cache" if "cache" in named else "past_key_values"
        tokens = torch.tensor([ids], device=self._device)
        if first and "position_ids" in named:
            # Not every model counts on from its cache.
            more["position_ids"] = first + torch.arange(len(ids), device=self._device)[None]
        if not more.setdefault("use_cache", True):
            # Without either, transformers looks for several sequences packed into one.
            more["attention_mask"] = torch.ones_like(tokens)
        with observed(self._model, observer, first + len(ids)):
            output = module(input_ids=tokens, **{keyword: cache}, **more)
        return output, getattr(output, keyword, None)

    def _chunks(self, ids: list[int]) -> list[tuple[int, list[int]]]:
        scaling = getattr(self._config, "rope_parameters", None) or {}
        unscaled = scaling.get("original_max_position_embeddings")
        # These choose their frequencies by the length, so every key must see the whole length.
        is_whole = scaling.get("rope_type") in ("dynamic", "longrope") and len(ids) > (
            unscaled or self._config.max_position_embeddings
        )
        size = (
            self._chunk if len(ids) <= self._chunk or (not is_whole and self._resumes) else len(ids)
        )
        return [(first, ids[first : first + size]) for first in range(0, len(ids), size)]

    def _probed(self, **more: Any) -> list[Call]:
        calls: list[Call] = []
        self._run(
            self._model.base_model, self._probe, 0, calls.append, None, use_cache=False, **more
        )
        return calls

    @functools.cached_property
    def _calls(self) -> list[Call]:
        return self._probed()

    @functools.cached_property
    def _shifted_calls(self) -> list[Call]:
        positions = rope.SHIFT + torch.arange(PROBE_TOKENS, device=self._device)
        return self._probed(position_ids=positions[None])

    @functools.cached_property
    def _resumes(self) -> bool:
        """Whether several tokens at once go on from a cache. Jamba's scan starts afresh."""
        if not any(isinstance(it, torch.nn.Conv1d) for it in self._model.modules()):
            return True

        def late_outputs(*ends: int) -> Any:
            cache, outputs = None, []
            for first, end in itertools.pairwise((0, *ends, PROBE_TOKENS)):
                ids = self._probe[first:end]
                output, cache = self._run(self._model.base_model, ids, first, _watch_nothing, cache)
                outputs.append(output[0][0].float())
            return torch.cat(outputs)[PROBE_TOKENS // 2 :]

        whole, halves = late_outputs(), late_outputs(PROBE_TOKENS // 2)
        singly = late_outputs(*range(PROBE_TOKENS // 2, PROBE_TOKENS))
        # Decoding token by token always works, and so shows what rounding alone does.
        error, rounding = ((it - whole).norm(dim=1).median() for it in (halves, singly))
        return bool(error <= 10 * rounding + 1e-5 * whole.norm(dim=1).median())

    @functools.cached_property
    def _parts(self) -> list[KvPart | StatePart]:
        cache, written = DynamicCache(config=self._model.config), {}
        with watched(cache, lambda layer, *halves: written.update({layer: halves})):
            self._run(self._model.base_model, self._probe, 0, _watch_nothing, cache)
        return parts_of(self._model, cache, written)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._given_tokenizer is not None:
            return self._given_tokenizer
        return AutoTokenizer.from_pretrained(self._model.name_or_path, trust_remote_code=False)

    def describe(self) -> str:
        return json.dumps(describe(self._model, self._calls, self._chunk))

    def cache_parts(self) -> str:
        return json.dumps([{"layer": it.layer, "shape": it.shape()} for it in self._parts])

    def files(self) -> list[Path]:
        revision = getattr(self._model.config, "_commit_hash", None)
        folder = local_folder(self._model.name_or_path, revision)
        return checkpoint_files(folder) if folder else []

    def device_peaks(self) -> list[int] | None:
        if self._device.type != "cuda":
            return None
        peaks = torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved
        return [sum(map(peak, range(torch.cuda.device_count()))) for peak in peaks]

    def first_tokens(self, text: str, count: int) -> list[int]:
        encoded = self._tokenizer(text[: 64 * count], add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"][:count])

    def start_tokens(self) -> list[int]:
        plain, framed = self.first_tokens("a", 1), list(self._tokenizer("a")["input_ids"])
        return framed[: framed.index(plain[0])] if plain else framed[:1]

    def observe(self, ids: list[int], positions: list[int]) -> None:
        """Emits the tokens that are done, and in the last chunk each layer's keys and queries."""
        queries: dict[int, list[Any]] = defaultdict(list)
        windowed: dict[int, list[bytes]] = defaultdict(list)

        def record(first: int, sampled: Any, call: Call) -> None:
            new = call.query.shape[2]
            queries[call.layer].append(call.query[:, :, sampled.to(call.query.device)])
            if call.mask.window(len(ids), call.query.device):
                windowed[call.layer].append(to_rows(call.key[:, :, -new:]))
            if first + new == len(ids):
                keys = b"".join(windowed.pop(call.layer, ())) or to_rows(call.key)
                emit(call.layer, [keys, to_rows(torch.cat(queries.pop(call.layer), 2))])

        chunks, cache = self._chunks(ids), None
        for first, chunk in chunks:
            emit(first, [])
            own = [at - first for at in positions if 0 <= at - first < len(chunk)]
            sampled = torch.tensor(own, dtype=torch.long, device=self._device)
            observer = functools.partial(record, first, sampled)
            # The base model has no LM head, whose logits would dwarf everything else.
            base = self._model.base_model
            cache = self._run(base, chunk, first, observer, cache, use_cache=len(chunks) > 1)[1]

    def prefill(self, ids: list[int]) -> None:
        """Emits each part of the cache, during the last chunk."""
        self._template = self._cache = None
        cache, chunks = DynamicCache(config=self._model.config), self._chunks(ids)
        packed: dict[int, list[tuple[bytes, bytes]]] = defaultdict(list)
        by_layer = {it.layer: it for it in self._parts if isinstance(it, KvPart)}
        waiting = list(enumerate(self._parts))

        def emit_through(last: KvPart | None) -> None:
            while waiting:
                number, part = waiting.pop(0)
                if isinstance(part, StatePart):
                    emit(number, part.pack(cache))
                else:
                    emit(number, [b"".join(it) for it in zip(*packed.pop(part.layer), strict=True)])
                if part is last:
                    return

        def written(layer: int, keys: Any, values: Any) -> None:
            packed[layer].append(by_layer[layer].pack(keys, values))
            if len(packed[layer]) == len(chunks):
                emit_through(by_layer[layer])

        with watched(cache, written):
            for first, chunk in chunks:
                self._run(self._model.base_model, chunk, first, _watch_nothing, cache)
        emit_through(None)
        for own in (cache.layers[layer] for layer in by_layer):
            own.keys = own.values = own.keys.new_empty(0)
        self._template, self._prompt_tokens = cache, len(ids)

    def restore(self, part: int, first: bytes, second: bytes) -> None:
        self._restored[part] = first, second

    def forward(self, ids: list[int], emits: bool) -> bytes:
        """Returns the logits. If it `emits` each layer's tensors, an answer replaces attention."""
        if len(ids) > 1 and not self._resumes:
            if emits:
                raise ValueError(
                    f"{type(self._model).__name__} goes on from its cache only one token at a time, "
                    "which suits profile and handoff but neither sparse nor calibrate"
                )
            return b"".join(self.forward([token], False) for token in ids)
        if self._restored:
            self._cache, self._tokens = copy.deepcopy(self._template), self._prompt_tokens
            for number, part in enumerate(self._parts):
                part.restore(self._cache, self._restored.pop(number))

        def attend(call: Call) -> Any:
            new = [it[:, :, -len(ids) :] for it in (call.query, call.key, call.value)]
            old = [it[:, :, : -len(ids)] for it in (call.key, call.value)]
            if (mixed := emit(call.layer, [to_rows(it) for it in new + old])) is None:
                return None
            return from_bytes(mixed).view(1, len(ids), call.query.shape[1], -1).to(call.value)

        observer = attend if emits else _watch_nothing
        output, self._cache = self._run(self._model, ids, self._tokens, observer, self._cache)
        self._tokens += len(ids)
        return to_bytes(output.logits)

    def rope(self, layer: int) -> str:
        both = self._calls, self._shifted_calls
        keys, shifted = (next(it.key for it in calls if it.layer == layer) for calls in both)
        return json.dumps(rope.learn(self._model, keys, shifted))

    def attention_output(self, layer: int) -> bytes:
        call = next(it for it in self._calls if it.layer == layer)
        basis = torch.eye(call.query.shape[1] * call.value.shape[3]).to(call.value)
        for name in OUTPUT_PROJECTIONS:
            if projection := getattr(call.module, name, None):
                # Through the module itself, whose weights may be transposed or quantised.
                with torch.no_grad():
                    return to_bytes((projection(basis).float() - projection(0 * basis[:1])).T)
        return to_bytes(basis)
