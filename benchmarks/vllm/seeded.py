"""Writes a Llama with seeded weights, whose answers depend on its whole cache.

python seeded.py FOLDER cuda|cpu
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

# Layers, width, the MLP's width, heads, KV heads, and the vocabulary. The first is Llama-3-8B's.
SHAPES = {"cuda": (32, 4096, 14336, 32, 8, 128256), "cpu": (4, 256, 512, 4, 2, 512)}


def write(folder: Path, device: str) -> None:
    layers, width, inner, heads, kv_heads, words = SHAPES[device]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "max_position_embeddings": 1 << 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    }
    LlamaConfig.from_dict(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

    torch.manual_seed(0)

    def drawn(outputs: int, inputs: int, deviation: float) -> torch.Tensor:
        """It turns inputs of size 1 into outputs of this deviation."""
        numbers = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=device)
        return numbers.normal_(0, deviation / inputs**0.5).cpu()

    def save(file: str, tensors: dict[str, torch.Tensor], norms: list[str], prefix: str) -> None:
        tensors |= {name: torch.ones(width).bfloat16() for name in norms}
        named = {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"{file}.safetensors")

    ends = {
        "model.embed_tokens": drawn(words, width, width**0.5),
        "lm_head": drawn(words, width, 2),
    }
    save("ends", ends, ["model.norm"], "")
    kv_width = width // heads * kv_heads
    # Large queries make attention sharp, and small outputs keep rounding from growing by the layer.
    matrices = {
        "self_attn.q_proj": (width, width, 2.5),
        "self_attn.k_proj": (kv_width, width, 1),
        "self_attn.v_proj": (kv_width, width, 1),
        "self_attn.o_proj": (width, width, 2 / layers**0.5),
        "mlp.gate_proj": (inner, width, 1),
        "mlp.up_proj": (inner, width, 1),
        "mlp.down_proj": (width, inner, 1 / layers**0.5),
    }
    for layer in range(layers):
        tensors = {name: drawn(*shape) for name, shape in matrices.items()}
        norms = ["input_layernorm", "post_attention_layernorm"]
        save(f"layer-{layer}", tensors, norms, f"model.layers.{layer}.")


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
