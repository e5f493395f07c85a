"""The study of `kvferry sparse` through `transformers`: its reference, and its peer for speed.

Prints JSON with the seconds that it took, and an entry for each policy and share.
"""

import argparse
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

FORCED, SINK = 64, 4


@dataclass
class Variant:
    """Stands in for attention over what follows the prompt."""

    policy: str
    keep: float
    page: int
    prompt: dict[int, list[Any]]
    masses: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    keys_read: float = 0

    def __call__(self, module: Any, query: Any, key: Any, value: Any, *_: Any, **rest: Any) -> Any:
        old_keys, old_values = self.prompt[module.layer_idx]
        keys, values = torch.cat([old_keys, key[0]], 1), torch.cat([old_values, value[0]], 1)
        # [KV heads, their query heads, queries, ...] from here on.
        queries = query[0].unflatten(0, (len(keys), -1))
        places = torch.arange(keys.shape[1])
        positions = places[-FORCED:, None]
        scores = queries @ keys[:, None].mT * rest["scaling"]
        scores = scores.masked_fill(places > positions, -math.inf)
        weights = scores.softmax(-1)
        kept = self.choose(queries, keys, weights, positions) & (places <= positions)
        output = scores.masked_fill(~kept, -math.inf).softmax(-1) @ values[:, None]
        dense = weights @ values[:, None]
        self.masses.append(float((weights * kept).sum(-1).mean()))
        self.errors.append(float((output - dense).norm() / dense.norm()))
        self.keys_read += float(kept.expand_as(scores).any(1).sum()) / FORCED
        return output.flatten(0, 1).transpose(0, 1)[None], None

    def choose(self, queries: Any, keys: Any, weights: Any, positions: Any) -> Any:
        places = torch.arange(keys.shape[1])
        page = 1 if self.policy in ("top-k", "window") else self.page
        budget = (self.keep * (positions // page + 1).double()).ceil().long()
        if self.policy == "window":
            sink = (budget - 1).clamp(max=SINK)
            return (places < sink) | (places > positions - budget + sink)
        pages = torch.arange(math.ceil(len(places) / page))
        padding = len(pages) * page - len(places)
        if self.policy == "top-k":
            ranks = weights
        elif self.policy == "top-pages":
            masses = torch.nn.functional.pad(weights.sum(1, keepdim=True), (0, padding))
            ranks = masses.unflatten(-1, (-1, page)).sum(-1)
        elif self.policy == "quest":
            paged = torch.nn.functional.pad(keys, (0, 0, 0, padding)).unflatten(1, (-1, page))
            high, low = paged.amax(2)[:, None].mT, paged.amin(2)[:, None].mT
            ranks = (queries.clamp(min=0) @ high + queries.clamp(max=0) @ low).amax(1, keepdim=True)
        else:
            ranks = torch.rand(len(keys), 1, FORCED, len(pages))
        if self.policy in ("quest", "random"):
            ranks = ranks.masked_fill(pages == positions // page, math.inf)
        best = ranks.masked_fill(pages > positions // page, -math.inf).topk(int(budget.max()))[1]
        within = (torch.arange(best.shape[-1]) < budget).expand_as(best)
        kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, best, within)
        return kept if page == 1 else kept[..., places // page]


def study(model: Any, ids: Any, variants: list[tuple[str, float]], page: int) -> list[Any]:
    prompt, ctx = {}, ids.shape[1] - FORCED

    def prefill(module: Any, query: Any, key: Any, value: Any, *more: Any, **rest: Any) -> Any:
        prompt[module.layer_idx] = [it[0].bfloat16().float() for it in (key, value)]
        return sdpa_attention_forward(module, query, key, value, *more, **rest)

    def follow(variant: Variant) -> Any:
        AttentionInterface.register("study", variant)
        positions = torch.arange(ctx, ctx + FORCED)[None]
        logits = model(ids[:, ctx:], position_ids=positions, use_cache=False).logits
        return logits[0].double().log_softmax(-1)

    AttentionInterface.register("study", prefill)
    model.set_attn_implementation("study")
    model.base_model(ids[:, :ctx], use_cache=False)
    exact, results = follow(Variant("window", 1, page, prompt)), []
    for policy, keep in variants:
        sparse = follow(variant := Variant(policy, keep, page, prompt))
        results.append(
            {
                "policy": policy,
                "keep": keep,
                "mean_kl": float((exact.exp() * (exact - sparse)).sum(-1).mean()),
                "top1_agreement": float((exact.argmax(-1) == sparse.argmax(-1)).double().mean()),
                "mass_kept": sum(variant.masses) / len(variant.masses),
                "bytes_per_step": variant.keys_read * 4 * prompt[0][0].shape[-1],
                "output_errors": variant.errors,
            }
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--text", "--policy", "--keep"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--ctx", type=int, required=True)
    parser.add_argument("--page-tokens", type=int, default=16)
    args = parser.parse_args()

    text = Path(args.text).read_text(encoding="utf-8")[: 16 * (args.ctx + FORCED)]
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text, add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    variants = [(it, float(keep)) for it in args.policy.split(",") for keep in args.keep.split(",")]
    torch.set_grad_enabled(False)
    start = time.perf_counter()
    results = study(model, torch.tensor([tokens[: args.ctx + FORCED]]), variants, args.page_tokens)
    print(json.dumps({"elapsed_s": time.perf_counter() - start, "results": results}))


if __name__ == "__main__":
    main()
