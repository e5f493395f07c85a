"""Times one prefill by `transformers`, without the LM head, and prints its seconds."""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WARM_UP_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--ctx", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--dtype", choices=DTYPES, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    # Tokenizing a whole corpus would count against the peer's memory.
    text = args.text.read_text(encoding="utf-8")[: 16 * args.ctx]
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text, add_special_tokens=False)
    if len(tokens) < args.ctx:
        parser.error(f"{args.text} gave {len(tokens)} tokens, fewer than --ctx")
    ids = torch.tensor([tokens[: args.ctx]])
    model = AutoModel.from_pretrained(
        args.model, dtype=DTYPES[args.dtype], attn_implementation="sdpa"
    )
    with torch.inference_mode():
        model(ids[:, :WARM_UP_TOKENS], use_cache=False)
        start = time.perf_counter()
        model(ids, use_cache=False)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
