"""Runs a `transformers` model for a calibration, with caches that it is handed."""

import copy
import inspect
import math
from typing import Any

import torch

from ._attention import Call, as_bytes
from ._weights import fingerprint

PREFILL_TOKENS = 2048
# One more than a passage has, so that any window within one shows.
PROBE_TOKENS = 1153
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj")


class Runner:
    """The native half calls its public methods. Tensors pass as bytes, with a row for each token."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # Releases of transformers differ in this name.
        named = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in named else "past_key_values"
        self._calls: list[Call] = []
        self._layers: list[tuple[Call, int | None]] = []
        # By attention layer, the keys and values that stand in for the prompt's.
        self._replaced: dict[int, list[Any]] = {}
        self._cache: Any = None
        self._following: list[int] = []
        self._exact: Any = None

    def attend(self, call: Call) -> tuple[Any, Any, int | None]:
        number, new = len(self._calls), call.query.shape[2]
        self._calls.append(call)
        if number == len(self._layers):
            self._layers.append((call, call.mask.window([new - 1], new, call.query.device)))
        halves = [call.key, call.value]
        for half, old in enumerate(self._replaced.get(number, ())):
            # A cache with a window has kept only the prompt's last tokens.
            kept = old[:, :, new - call.key.shape[2] :].to(call.key)
            halves[half] = torch.cat([kept, halves[half][:, :, -new:]], 2)
        return halves[0], halves[1], self._layers[number][1]

    def _run(self, ids: list[int], cache: Any, logits: int) -> Any:
        self._calls = []
        tokens = torch.tensor([ids], device=self._model.get_input_embeddings().weight.device)
        return self._model(tokens, use_cache=True, logits_to_keep=logits, **{self._keyword: cache})

    def describe(self) -> tuple[str, str, tuple[int, int, int], int, float, int]:
        config = self._model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or PROBE_TOKENS
        self._run([0] * min(positions, PROBE_TOKENS), None, 1)
        shapes = {(it.query.shape[1], *it.key.shape[1::2], it.value.shape[3]) for it in self._calls}
        heads, kv_heads, head_dim, value_dim = shapes.pop() if shapes else (0, 0, 0, -1)
        if shapes or head_dim != value_dim or getattr(config, "kv_lora_rank", None):
            raise ValueError(
                f"{type(self._model).__name__} cannot be calibrated: every attention layer must "
                "cache keys and values, all of one shape"
            )
        weights = self._model.num_parameters(exclude_embeddings=True)
        for name, tensor in self._model.named_parameters():
            if ".experts." in name:
                experts = getattr(config, "num_experts", 0) or getattr(
                    config, "num_local_experts", 1
                )
                weights -= tensor.numel() * (
                    1 - getattr(config, "num_experts_per_tok", 1) / experts
                )
        flops = 2 * weights + len(self._calls) * 2 * PREFILL_TOKENS * heads * head_dim
        name, shape = self._model.name_or_path, (heads, kv_heads, head_dim)
        ours = fingerprint(name, getattr(self._model.config, "_commit_hash", None))
        return name, ours or "", shape, len(self._calls), flops, positions

    def layer(self, number: int) -> tuple[int, float, int | None, list[float], bytes]:
        (call, window), (_, heads, _, head_dim) = self._layers[number], self._calls[0].query.shape
        index, output = call.module.layer_idx, torch.eye(heads * head_dim)
        for name in OUTPUT_PROJECTIONS:
            if projection := getattr(call.module, name, None):
                # Through the module itself, whose weights may be transposed or quantised.
                basis = output.to(call.query)
                output = (projection(basis) - projection(0 * basis)).T
                break
        matrix = output.cpu().float().contiguous().numpy().tobytes()
        return index, call.scale, window, self._frequencies(index)[: head_dim // 2], matrix

    def _frequencies(self, index: int) -> list[float]:
        """Wrong ones, or none, only cost bytes."""
        kinds = getattr(self._model.config.get_text_config(), "layer_types", None)
        names = ["inv_freq", *([f"{kinds[index]}_inv_freq"] if kinds else [])]
        buffers = self._model.get_decoder().named_buffers()
        found = (it.float().tolist() for name, it in buffers if name.rpartition(".")[2] in names)
        return next(found, [])

    def observe(self, prompt: list[int], following: list[int]) -> list[list[bytes]]:
        self._replaced, self._following = {}, following
        self._cache = getattr(self._run(prompt, None, 1), self._keyword)
        caches = [[as_bytes(call.key), as_bytes(call.value)] for call in self._calls]
        self._exact = self._log_probabilities()
        return [
            cache
            + [as_bytes(it[:, :, -len(following) :]) for it in (new.query, new.key, new.value)]
            for cache, new in zip(caches, self._calls, strict=True)
        ]

    def _log_probabilities(self) -> Any:
        logits = self._run(self._following, copy.deepcopy(self._cache), 0).logits
        return logits[0].float().log_softmax(-1)

    def mean_kl(self, first: int, caches: list[tuple[bytes, bytes]]) -> float:
        _, kv_heads, _, head_dim = self._calls[0].key.shape

        def heads_first(data: bytes) -> Any:
            rows = torch.frombuffer(bytearray(data), dtype=torch.float32)
            return rows.view(1, -1, kv_heads, head_dim).transpose(1, 2)

        self._replaced = {at: list(map(heads_first, it)) for at, it in enumerate(caches, first)}
        gaps = self._exact.exp() * (self._exact - self._log_probabilities())
        kl = float(gaps.sum(-1).mean())
        if not math.isfinite(kl):
            raise ValueError("the model gave NaN or infinity; its weights are probably damaged")
        return max(kl, 0)
