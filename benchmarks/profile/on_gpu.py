"""Times a profile in `transformers` beside a plain forward pass, and reads its peak GPU memory.

    python make_checkpoint.py FOLDER && python on_gpu.py FOLDER

The weights are rounded to NF4. Prints Markdown, and on a GPU exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import kvferry
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

MOST_SLOWDOWN, MOST_MIB = 1.2, 5248
ROUNDS = 5


def forward_s(model: Any, ids: Any, chunk: int) -> float:
    """Like a profile it needs no logits."""
    cache, started = None, time.perf_counter()
    for part in ids[None].to(model.device).split(chunk, 1):
        output = model.base_model(input_ids=part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
    # This waits for the GPU.
    output.last_hidden_state[0, -1, 0].item()
    return time.perf_counter() - started


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ctx", type=int, default=32768)
    parser.add_argument("--chunk", type=int, default=2048)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, device_map=args.device, quantization_config=nf4
    )
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    ids = torch.randint(model.config.get_text_config().vocab_size, (args.ctx,))

    def profile() -> dict[str, Any]:
        return kvferry.profile(model, ids.tolist(), ctx=args.ctx, chunk=args.chunk)

    # It is read first, since the plain pass may need more. The two also warm up the GPU.
    mib = profile()["peak_alloc_MiB"]
    forward_s(model, ids, args.chunk)
    pairs = [(profile()["prefill_s"], forward_s(model, ids, args.chunk)) for _ in range(ROUNDS)]
    ratios = [ours / plain for ours, plain in pairs]
    times = " | ".join(spread(list(it)) for it in zip(*pairs, strict=True))
    print("| Profile, s | Plain pass, s | Their ratio | Peak, MiB |\n|---|---|---|---|")
    print(f"| {times} | {spread(ratios)} | {f'{mib:,.0f}' if on_gpu else 'No GPU'} |")
    if not on_gpu:
        return 0
    met = statistics.median(ratios) <= MOST_SLOWDOWN and mib <= MOST_MIB
    print(f"\nThe targets are {MOST_SLOWDOWN} and {MOST_MIB:,}: {'met' if met else '**missed**'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
