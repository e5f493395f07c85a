"""Keeps kvferry's table of model types in step with transformers.

    python model_types.py write          rewrites the table
    python model_types.py check KVFERRY  compares `kvferry plan` with each type's real cache
    python model_types.py work KVFERRY CONFIG...  and its prefill with the weights of real models

The table holds each type's defaults for the fields that bear on its cache. A type is listed if it
has rules of its own in kvferry, or if a small model of it has the cache that those fields describe.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FOLDER = Path(__file__).parents[2] / "crates/model/src/config/cache"
WORDS = json.loads((FOLDER / "words.json").read_text())
# Their layers do not follow from `layer_types` alone.
OWN_RULES = [
    "axk1",
    "bamba",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "dots3_note_text",
    "falcon",
    "falcon_h1",
    "falcon_mamba",
    "gemma3n_text",
    "gemma4_text",
    "gemma4_unified_text",
    "glm4_moe_lite",
    "glm5_next_text",
    "glm_moe_dsa",
    "granitemoehybrid",
    "hy_v4",
    "hy_v4_vl_text",
    "jamba",
    "kimi_linear",
    "lfm2",
    "lfm2_moe",
    "lfm3",
    "llama4_text",
    "longcat_flash",
    "mamba",
    "mamba2",
    "mimo_v2_flash",
    "minicpm3",
    "mistral4",
    "nemotron_h",
    "olmo_hybrid",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
    "qwen4_exp_text",
    "qwen4_moe_text",
    "step3p5",
    "youtu",
    "zamba2",
]
# The text halves of multimodal models, which are not causal language models by themselves.
TEXT_HALVES = [
    "cohere_compass_text",
    "cosmos3_edge_text",
    "emu3_text_model",
    "ernie4_5_vl_moe_text",
    "glm4v_moe_text",
    "glm4v_text",
    "glm_ocr_text",
    "granite4_vision_text",
    "granite_docling_text",
    "hunyuan_vl_text",
    "molmo2_text",
    "molmo3_text",
    "muse_glimmer_text",
    "muse_spark_text",
    "paddleocr_vl_text",
    "qwen2_5_omni_text",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
    "qwen3_omni_moe_text",
    "qwen3_vl_moe_text",
    "qwen3_vl_text",
]
SIZES = {"hidden_size", "num_hidden_layers", "intermediate_size", "moe_intermediate_size"}
SIZES |= {"num_experts_per_tok", "n_groups", "expand", "mamba_expand", "new_decoder_architecture"}
SIZES |= {"hc_count", "ngram_size"}
# Types whose defaults alone do not make a model.
NEEDED: dict[str, dict[str, int]] = {
    "dots1": {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1},
    "helium": {"head_dim": 32},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
}
LAYERS, WINDOW, TOKENS = 12, 8, 20


def bears_on_cache(name: str) -> bool:
    return name in SIZES or (
        any(word in name for word in WORDS["cache"] + WORDS["doubtful"])
        and not any(word in name for word in WORDS["inert"])
    )


def defaults(name: str) -> dict[str, Any]:
    """Only the defaults that are constants, and not those that follow from other fields."""
    kind = CONFIG_MAPPING[name]
    fields = {
        WORDS["aliases"].get(field.name, field.name): field.default
        for field in kind.__dataclass_fields__.values()
        if isinstance(field.default, int | float | str | None)
    }
    fields = {key: value for key, value in fields.items() if bears_on_cache(key)}
    del fields["is_encoder_decoder"]
    return {key: value for key, value in fields.items() if value is not None} | pattern(name)


def pattern(name: str) -> dict[str, Any]:
    """Where `layer_types` is absent, every so many layers are full. 0 says that it is needed."""
    kind = CONFIG_MAPPING[name]
    if (
        "layer_types" not in kind.__dataclass_fields__
        or "max_window_layers" in kind.__dataclass_fields__
    ):
        return {}
    types = kind().layer_types or []
    if len(set(types)) < 2:
        unused = getattr(kind(), "sliding_window", None) and set(types) == {"full_attention"}
        return {"_full_every": 1} if unused else {}
    period = types.index("full_attention") + 1 if "full_attention" in types else 0
    regular = period and all(
        (it == "full_attention") == (at % period == 0) for at, it in enumerate(types[:-1], 1)
    )
    return {"_full_every": period if regular else 0}


def small(name: str) -> dict[str, Any]:
    """As few fields as make a small model, so that the other defaults count."""
    config = CONFIG_MAPPING[name]()
    fields = {"hidden_size": 32 * config.num_attention_heads, "num_hidden_layers": LAYERS}
    wanted = {"intermediate_size": 16, "moe_intermediate_size": 16, "vocab_size": 64}
    wanted |= {"pad_token_id": 0, "rotary_dim": 8, "ffn_dim": 16}
    fields |= {key: value for key, value in wanted.items() if hasattr(config, key)}
    fields |= NEEDED.get(name, {})
    return fields | ({"sliding_window": WINDOW} if getattr(config, "sliding_window", 0) else {})


def real_bytes(name: str) -> int | None:
    """Of keys and values in bf16. `None` if the model is large, fails, or keeps anything else."""
    try:
        config = CONFIG_MAPPING[name](**small(name))
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(config).num_parameters() > 1e9:
                return None
        with transformers.initialization.no_init_weights():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for weights in model.parameters():
            weights.data.zero_()
        with torch.no_grad():
            cache = model(torch.ones(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
        total = 0
        for layer in cache.layers:
            tokens = {"DynamicLayer": TOKENS, "DynamicSlidingWindowLayer": WINDOW}[
                type(layer).__name__
            ]
            total += sum(2 * tokens * it[0, :, 0].numel() for it in (layer.keys, layer.values))
        return total
    except Exception as error:  # noqa: BLE001
        print(f"{name} is left out: {error!r:.100}", file=sys.stderr)
        return None


def described_bytes(name: str) -> int:
    fields = defaults(name) | small(name)
    heads: int = fields["num_attention_heads"]
    kv_heads: int = 1 if fields.get("multi_query") else fields.get("num_key_value_heads", heads)
    width: int = fields.get("head_dim") or fields["hidden_size"] // heads
    types = getattr(CONFIG_MAPPING[name](**small(name)), "layer_types", None)
    windowed = fields.get("sliding_window") and fields.get("use_sliding_window", True)
    types = types or ["sliding_attention" if windowed else ""] * LAYERS
    return (
        4 * kv_heads * width * sum(WINDOW if it == "sliding_attention" else TOKENS for it in types)
    )


def write() -> None:
    table = {name: defaults(name) for name in OWN_RULES + TEXT_HALVES if name in CONFIG_MAPPING}
    for name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - table.keys()):
        fields = CONFIG_MAPPING[name].__dataclass_fields__
        plain = not {"text_config", "is_decoder", "decoder_layers", "kv_lora_rank"} & fields.keys()
        plain |= name == "gpt_neox"
        if (
            plain
            and (real := real_bytes(name))
            and {"num_attention_heads"} <= defaults(name).keys()
        ):
            table |= {name: defaults(name)} if real == described_bytes(name) else {}
    lines = (f"{json.dumps(name)}: {json.dumps(table[name])}" for name in sorted(table))
    (FOLDER / "model_types.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def check(kvferry: str) -> None:
    names = json.loads((FOLDER / "model_types.json").read_text()).keys() - {
        *OWN_RULES,
        *TEXT_HALVES,
    }
    wrong = []
    for name in sorted(names):
        # As a user may write it, and as transformers saves it.
        for fields in small(name), CONFIG_MAPPING[name](**small(name)).to_dict():
            with tempfile.NamedTemporaryFile("w") as file:
                print(json.dumps(fields | {"model_type": name}), file=file, flush=True)
                flags = f"plan --model {file.name} --tokens {TOKENS} --link 1 --requests 1 --json"
                ran = subprocess.run(
                    [kvferry, *flags.split()], capture_output=True, text=True, check=False
                )
            if (
                ran.returncode
                and "`layer_types` is missing" in ran.stderr
                and "layer_types" not in fields
            ):
                continue
            if ran.returncode or json.loads(ran.stdout)["bytes"] != described_bytes(name):
                wrong.append(f"{name}: {ran.stderr.strip() or 'another size'}")
    sys.exit("\n".join(wrong) or print(f"{len(names)} types agree"))


def active_weights(config: transformers.PreTrainedConfig) -> float:
    """The matrices that one token passes, without the embeddings and the head."""
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    chosen = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 0)
    total = 0.0
    for name, module in model.named_modules():
        for weights in module.parameters(recurse=False):
            if weights.ndim > 1 and not isinstance(module, torch.nn.Embedding):
                is_routed = "experts" in name.split(".")
                total += weights.numel() * (chosen / len(weights) if is_routed else 1)
    return total


def work(kvferry: str, *paths: str) -> None:
    wrong, built = [], 0
    for path in paths:
        fields = json.loads(Path(path).read_text())
        try:
            config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
            expected = active_weights(config.get_text_config())
        except (KeyError, ValueError):  # It brings its own code.
            continue
        flags = ["--model", path, "--tokens", "1", "--link", "1", "--prefill-tflops", "1", "--json"]
        plan = json.loads(subprocess.check_output([kvferry, "plan", *flags]))
        built, ratio = built + 1, plan["recompute_s"] * 1e12 / 2 / expected
        wrong += [f"{path}: {ratio:.2f} times its weights"] if abs(ratio - 1) > 0.02 else []
    sys.exit("\n".join(wrong) or (print(f"{built} configs agree") if built else "none was built"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    commands: dict[str, Any] = {"write": write, "check": check, "work": work}
    commands[sys.argv[1]](*sys.argv[2:])
