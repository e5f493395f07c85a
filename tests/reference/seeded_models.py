"""Writes small seeded checkpoints of every architecture, and what transformers computes on them.

    python seeded_models.py FOLDER

Each case is a model folder with a `reference.safetensors` beside its weights: `tokens`,
`positions`, and for each attention layer `rows.LAYER`, the eager attention weights of the queries
at those positions as [positions, heads, keys]. `logits` are those of all tokens, and `continued`
those after the first PROMPT tokens when their keys and values are rounded to bf16.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

Fields = dict[str, Any]
Tensors = dict[str, torch.Tensor]

TOKENS = 300
PROMPT = 250
POSITIONS = [*range(0, TOKENS, 7), TOKENS - 1]
# Rows of 136 make NF4's blocks of 64 straddle rows. Avoid odd multiples of 32, which
# bitsandbytes 0.50's AVX-512 kernel dequantises wrongly.
SHAPE: Fields = {
    "vocab_size": 211,
    "hidden_size": 128,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
QWEN3_5: Fields = {
    "num_hidden_layers": 7,
    "full_attention_interval": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "rope_parameters": {"rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
VISION: Fields = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
MOE: Fields = {
    "head_dim": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}
ORIGINAL: Fields = {"factor": 8.0, "original_max_position_embeddings": 64}
SCALINGS: dict[str, Fields] = {
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"rope_type": "yarn", **ORIGINAL},
    "yarn_tuned": {
        "rope_type": "yarn",
        "beta_fast": 8,
        "beta_slow": 0.5,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
        **ORIGINAL,
    },
    "linear": {"rope_type": "linear", "factor": 3.0},
}


def seeded(model_type: str, **fields: Any) -> Any:
    """A model whose every weight is random and large enough to make attention uneven."""
    torch.manual_seed(0)
    if model_type == "qwen3_5":
        vision = VISION | {"out_hidden_size": SHAPE["hidden_size"], "patch_size": 4}
        config = AutoConfig.for_model(
            model_type, text_config=SHAPE | fields, vision_config=vision, tie_word_embeddings=True
        )
    else:
        config = AutoConfig.for_model(model_type, **(SHAPE | fields))
    model = model_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name and not name.endswith("bias"):
            weight.add_(0.3 * torch.randn_like(weight))
        elif name.endswith("A_log"):
            weight.uniform_(-4, 0)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    return model


def model_class(config: Any) -> Any:
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def load(folder: Path, **options: Any) -> Any:
    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


def load_as_nf4(folder: Path, double: bool = False) -> Any:
    scheme = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    return load(folder, quantization_config=scheme, device_map="cpu")


def continue_from_bf16_cache(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    cache = model(tokens[None, :PROMPT], use_cache=True).past_key_values
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = (
                layer.keys.bfloat16().float(),
                layer.values.bfloat16().float(),
            )
    logits: torch.Tensor = model(tokens[None, PROMPT:], past_key_values=cache).logits[0]
    return logits


def write_reference(folder: Path, model: Any = None) -> None:
    """Loads the folder afresh, so that transformers reads the same files as kvferry."""
    model = model or load(folder)
    if getattr(model, "is_quantized", False):
        # On some CPUs bitsandbytes multiplies in bf16. Its dequantised weights are the same on all.
        model = model.dequantize(dtype=torch.float32)
    tokens = torch.randint(SHAPE["vocab_size"], (TOKENS,), generator=torch.manual_seed(1))
    output = model(tokens[None], output_attentions=True, use_cache=False)
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    layers = [layer for layer, kind in enumerate(kinds) if kind != "linear_attention"]
    reference = {
        f"rows.{layer}": weights[0, :, POSITIONS].transpose(0, 1).contiguous()
        for layer, weights in zip(layers, output.attentions, strict=True)
    }
    reference["tokens"] = tokens.float()
    reference["positions"] = torch.tensor(POSITIONS).float()
    reference["logits"] = output.logits[0]
    reference["continued"] = continue_from_bf16_cache(model, tokens)
    save_file(reference, folder / "reference.safetensors")


class Cases:
    def __init__(self, root: Path) -> None:
        self.root = root

    def add(self, name: str, model: Any, **options: Any) -> None:
        model.save_pretrained(self.root / name, **options)
        write_reference(self.root / name)

    def copy(self, name: str, original: str, edit: Callable[[Fields], Fields]) -> Path:
        folder = Path(shutil.copytree(self.root / original, self.root / name))
        config = folder / "config.json"
        config.write_text(json.dumps(edit(json.loads(config.read_text()))))
        return folder

    def add_rope(self, name: str, original: str, fields: Fields) -> None:
        def edit(config: Fields) -> Fields:
            del config["rope_parameters"]
            return config | fields

        write_reference(self.copy(name, original, edit))

    def add_renamed(
        self, name: str, original: str, edit: Callable[[Fields], Fields], prefix: str
    ) -> None:
        """The same weights under other names, and so with the original's reference."""
        weights = self.copy(name, original, edit) / "model.safetensors"
        tensors: Tensors = {
            key.replace("model.language_model.", prefix): value.clone()
            for key, value in load_file(weights).items()
        }
        save_file(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, weights)

    def add_nf4(self, original: str) -> None:
        folder = self.copy(f"{original}_as_nf4", original, lambda config: config)
        write_reference(folder, load_as_nf4(folder))
        self.add(f"{original}_stored_nf4", load_as_nf4(folder))
        self.add(f"{original}_stored_double_nf4", load_as_nf4(folder, double=True))


def text_only(config: Fields) -> Fields:
    tied = {"tie_word_embeddings": True, "architectures": ["Qwen3_5ForCausalLM"]}
    return dict(config["text_config"]) | tied


def main() -> None:
    # Or bitsandbytes would fetch a kernel from the hub when it is imported.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    cases = Cases(Path(sys.argv[1]))

    cases.add("llama", seeded("llama", tie_word_embeddings=True, rms_norm_eps=0.05))
    cases.add("llama_biases", seeded("llama", attention_bias=True, mlp_bias=True, head_dim=20))
    cases.add("llama_bf16_sharded", seeded("llama").bfloat16(), max_shard_size="100KB")
    cases.add("llama_f16", seeded("llama", num_key_value_heads=8).half())
    for name, scaling in SCALINGS.items():
        theta = {"rope_theta": 5e4}
        cases.add_rope(f"rope_{name}", "llama", {"rope_parameters": scaling | theta})
        old = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
        cases.add_rope(f"rope_{name}_old", "llama", {"rope_scaling": old} | theta)

    window = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
    cases.add("mistral", seeded("mistral", sliding_window=None))
    cases.add("mistral_window", seeded("mistral", sliding_window=37))
    cases.add("qwen2", seeded("qwen2", sliding_window=50, max_window_layers=1))
    cases.add("qwen2_window", seeded("qwen2", **window))
    no_types = {"layer_types": None}
    write_reference(cases.copy("qwen2_window_old", "qwen2_window", lambda old: old | no_types))
    cases.add("qwen3", seeded("qwen3", head_dim=32))
    cases.add("qwen3_window", seeded("qwen3", head_dim=32, attention_bias=True, **window))

    cases.add("qwen3_moe", seeded("qwen3_moe", norm_topk_prob=True, **MOE))
    mixed = {"num_hidden_layers": 5, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    cases.add("qwen3_moe_mixed", seeded("qwen3_moe", **MOE, **mixed, **window))
    cases.add("qwen3_moe_stacked", seeded("qwen3_moe", **MOE), save_original_format=False)

    cases.add("qwen3_5", seeded("qwen3_5", **QWEN3_5))
    cases.add("qwen3_5_biases", seeded("qwen3_5_text", attention_bias=True, **QWEN3_5))
    cases.add_renamed("qwen3_5_unprefixed", "qwen3_5", lambda config: config, "model.")
    cases.add_renamed("qwen3_5_text", "qwen3_5", text_only, "model.")
    cases.add_renamed("qwen3_5_text_prefixed", "qwen3_5", text_only, "model.language_model.")
    yarn = {"rope_parameters": QWEN3_5["rope_parameters"] | SCALINGS["yarn"]}
    cases.add_rope("qwen3_5_yarn", "qwen3_5_biases", yarn)

    for original in ("llama_bf16_sharded", "qwen3_moe", "qwen3_5"):
        cases.add_nf4(original)


if __name__ == "__main__":
    main()
