//! What `config.json` may say, and how it may be saved.

use std::fs;

use kvferry_kernels::Precision;
use kvferry_model::{CacheDtype, Config, Result, Source};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixture::Fixture;
use crate::support::{assert_refused, options, seeded, source};

fn read_bytes(bytes: &[u8]) -> Result<Config> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), bytes).unwrap();
    source(folder.path())?.config()
}

fn read(config: &Value) -> Result<Config> {
    read_bytes(config.to_string().as_bytes())
}

fn llama_with(fields: Value) -> Result<Config> {
    read(&Fixture::llama().with(fields).config)
}

/// The fields of the published Qwen3.5-4B, with those that only other tools read.
fn qwen3_5_4b() -> Value {
    json!({
        "model_type": "qwen3_5", "tie_word_embeddings": true, "image_token_id": 248056,
        "vision_config": {"hidden_act": "gelu_pytorch_tanh"},
        "text_config": {
            "model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216,
            "num_hidden_layers": 32, "vocab_size": 248320, "num_attention_heads": 16,
            "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262144,
            "full_attention_interval": 4, "attn_output_gate": true, "attention_bias": false,
            "attention_dropout": 0.0, "mlp_only_layers": [], "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": false,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
                "mrope_interleaved": true, "mrope_section": [11, 11, 10],
            },
        },
    })
}

#[test]
fn qwen3_5_4b_is_described_from_its_config_alone() {
    let config = read(&qwen3_5_4b()).unwrap();
    assert_eq!(config.kv_layers(), [3, 7, 11, 15, 19, 23, 27, 31]);
    assert_eq!(config.cache_lengths(3, 1), [1024; 2]);
    assert_eq!((config.scale(), config.max_positions()), (0.0625, 262_144));
    assert_eq!(
        config.query_description(),
        "post q_norm, post RoPE (partial rotary 0.25), pre-scale"
    );
}

#[test]
fn the_memory_estimate_grows_linearly_and_shrinks_with_the_chunk() {
    let config = read(&qwen3_5_4b()).unwrap();
    let mib = |tokens, chunk| config.prefill_memory(tokens, &options(Precision::F32, chunk)) >> 20;
    let [short, middle, long] = [16_384, 32_768, 49_152].map(|tokens| mib(tokens, 2048));
    assert!((long - middle).abs_diff(middle - short) <= 1 && short < middle);
    assert!(mib(32_768, 256) < middle);
}

#[test]
fn the_flops_of_a_layer_follow_from_its_shape() {
    // Weights: q and o 32 x 32, k and v 16 x 32, three of 48 x 32. Attention: 4 x 32 a pair.
    let weights = 2.0 * 10.0 * 7680.0;
    let flops = llama_with(json!({})).unwrap().prefill_flops(10);
    assert_eq!(flops[2..], [weights + 55.0 * 128.0, 2.0 * 10.0 * 512.0]);
    let windowed = llama_with(json!({"model_type": "mistral", "sliding_window": 4})).unwrap();
    assert_eq!(windowed.prefill_flops(10)[0], weights + 34.0 * 128.0);
}

#[test]
fn the_cache_of_a_model_that_cannot_run_still_has_a_shape() {
    let folder = Fixture::llama()
        .with(json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4,
            "num_attention_heads": 32, "head_dim": 128, "quantization_config": {"quant_method": "fp8"},
            "rope_scaling": {"type": "dynamic"},
        }))
        .write();
    assert!(source(folder.path()).unwrap().config().is_err());
    let cache = Source::cache_of(folder.path().to_str().unwrap(), CacheDtype::Auto).unwrap();
    assert_eq!(cache.bytes_per_token(), 98_304);
}

#[test]
fn scaling_extends_the_longest_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000});
    assert_eq!(llama_with(json!({"rope_scaling": yarn})).unwrap().max_positions(), 4000);
}

#[test]
fn unsupported_arithmetic_is_refused_by_name() {
    for (name, value) in [
        ("hidden_act", json!("gelu")),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_interleaved", json!(true)),
        ("attn_logit_softcapping", json!(50.0)),
        ("sliding_window", json!(128)),
        ("residual_multiplier", json!(0.22)),
        ("clip_qkv", json!(8)),
        ("no_rope_layers", json!([1, 0, 1, 0])),
        ("is_causal", json!(false)),
        ("layer_types", json!(["full_attention", "chunked_attention", "x", "y"])),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2.0})),
        ("rope_parameters", json!({"rope_type": "longrope"})),
        ("rope_parameters", json!({"rope_type": "linear", "factor": 2, "alpha": 3})),
        ("rope_parameters", json!({"factor": 2})),
        ("quantization_config", json!({"quant_method": "awq"})),
        ("quantization_config", json!({"quant_method": "bitsandbytes", "load_in_8bit": true})),
        ("quantization_config", json!({"quant_method": "bitsandbytes", "load_in_4bit": true})),
    ] {
        assert_refused(llama_with(json!({name: value})), &[name, "not supported"]);
    }
    let mut ungated = qwen3_5_4b();
    ungated["text_config"]["attn_output_gate"] = json!(false);
    assert_refused(read(&ungated), &["text_config.attn_output_gate"]);
}

#[test]
fn fields_without_effect_are_accepted() {
    let noisy = llama_with(json!({
        "rope_interleaved": false, "rope_scaling": null, "sliding_window": null,
        "attention_dropout": 0.1, "_attn_implementation_autoset": true, "unsloth_version": "2025.1",
        "pretraining_tp": 1, "partial_rotary_factor": 1.0, "output_attentions": true,
    }));
    assert_eq!(noisy.unwrap(), llama_with(json!({})).unwrap());
}

#[test]
fn an_unsupported_architecture_is_named_beside_the_supported_ones() {
    assert_refused(read(&json!({"model_type": "gpt2"})), &["gpt2", "llama", "qwen3_5"]);
}

#[test]
fn impossible_values_are_refused_by_name() {
    for (name, value) in [
        ("hidden_size", json!(null)),
        ("hidden_size", json!("32")),
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(3)),
        ("num_hidden_layers", json!(1_000_000)),
        ("head_dim", json!(7)),
        ("rope_theta", json!(-1)),
        ("layer_types", json!(["full_attention"])),
    ] {
        assert_refused(llama_with(json!({name: value})), &["config.json", name]);
    }
    assert_refused(read_bytes(b"{\"model_type\": "), &["config.json", "line 1"]);
    assert_refused(read_bytes(b"{\"\xe9\": 1}"), &["config.json", "UTF-8"]);
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let (clean, text) = (read(&qwen3_5_4b()).unwrap(), format!("{:#}", qwen3_5_4b()));
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(read_bytes(marked.as_bytes()).unwrap(), clean);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let [marked, bare] =
            [&marked, &text].map(|it| Vec::from_iter(it.encode_utf16().flat_map(unit)));
        assert_eq!(read_bytes(&marked).unwrap(), clean);
        assert_refused(read_bytes(&bare), &["config.json", "byte-order mark"]);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_sizes_give_a_refusal_or_a_usable_description(
        model_type in prop::sample::select(&["llama", "mistral", "qwen2", "qwen3_moe", "qwen3_5"]),
        fields in prop::collection::btree_map(
            prop::sample::select(&[
                "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
                "num_key_value_heads", "head_dim", "sliding_window", "num_experts",
                "decoder_sparse_step", "full_attention_interval", "linear_value_head_dim",
                "linear_num_value_heads", "partial_rotary_factor",
            ]),
            prop::sample::select(&[-1_i64, 0, 1, 2, 3, 64, 1 << 16, 1 << 40]),
            0..4,
        ),
    ) {
        let fixture = Fixture::llama().with(json!({"model_type": model_type})).with(json!(fields));
        match read(&fixture.config) {
            Ok(config) => {
                prop_assert!(config.cache_lengths(config.kv_layers()[0], 1)[0] > 0);
                prop_assert!(config.prefill_flops(100).iter().all(|&flops| flops > 0.0));
                prop_assert!(config.prefill_memory(100, &options(Precision::F32, 64)) > 0);
            }
            Err(error) => prop_assert!(error.to_string().contains("config.json")),
        }
    }
}
