"""Writes a checkpoint of Qwen3.5-4B's text model with seeded random weights (8.4 GB, bf16).

    python make_checkpoint.py FOLDER

It costs the time and memory of the real model where that cannot be downloaded. Its attention
means nothing. One layer is in memory at a time.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# Any tokenizer whose ids fit the vocabulary will do.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def random_weight(name: str, shape: torch.Size) -> torch.Tensor:
    weight = torch.empty(shape, dtype=torch.bfloat16)
    if name.endswith("A_log"):
        return weight.uniform_(-4, 0)
    if weight.ndim > 1:
        return weight.normal_(std=shape[-1] ** -0.5)
    return weight.normal_(mean=1.0 if name.endswith("linear_attn.norm.weight") else 0.0, std=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    config = AutoConfig.for_model("qwen3_5", text_config=SHAPE, tie_word_embeddings=True)
    config.save_pretrained(folder)
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    with torch.device("meta"):
        model = AutoModel.from_config(config.text_config)

    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    layers = itertools.groupby(model.named_parameters(), lambda item: item[0].split(".")[:2])
    for index, (_, parameters) in enumerate(layers):
        shard = f"model-{index:05}.safetensors"
        tensors = {
            f"model.language_model.{name}": random_weight(name, parameter.shape)
            for name, parameter in parameters
        }
        save_file(tensors, folder / shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard)
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1))


if __name__ == "__main__":
    main()
