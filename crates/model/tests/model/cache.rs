//! The cache that a config describes. Expected sizes follow vLLM's cache specs.

use std::fs;
use std::path::Path;

use kvferry_model::{Cache, CacheDtype, Result, Source};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{assert_refused, seeded};

fn read(config: impl ToString, dtype: CacheDtype) -> Result<Cache> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Source::cache_of(folder.path().to_str().unwrap(), dtype)
}

/// Four layers of two KV heads of 16, which is 128 bytes a layer and token.
fn small(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 64, "head_dim": 16,
        "num_attention_heads": 4, "num_key_value_heads": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn bytes(config: Value, tokens: u64) -> u64 {
    read(&config, CacheDtype::Auto).unwrap_or_else(|it| panic!("{config}: {it}")).bytes(tokens)
}

#[test]
fn each_way_to_describe_layers_gives_their_tokens() {
    let block = |no_op| json!({"attention": {"no_op": no_op, "n_heads_in_group": 4}});
    for (changes, cells) in [
        (json!({}), 400),
        (json!({"num_hidden_layers": 4.0}), 400),
        (json!({"model_type": null, "num_key_value_heads": null}), 800),
        (json!({"model_type": "mistral", "sliding_window": 10}), 40),
        (json!({"model_type": "mistral", "sliding_window": null}), 400),
        (json!({"model_type": "qwen3", "sliding_window": 10}), 400),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 10, "max_window_layers": 3}),
            310,
        ),
        (json!({"model_type": "gemma2", "sliding_window": 10}), 220),
        (
            json!({"model_type": "exaone4", "sliding_window": 10, "sliding_window_pattern": "LLLG"}),
            130,
        ),
        (json!({"model_type": "llama4_text", "attention_chunk_size": 30}), 190),
        (
            json!({"model_type": "gemma3n_text", "sliding_window": 10, "num_kv_shared_layers": 1}),
            30,
        ),
        (json!({"model_type": "gemma4_text", "sliding_window": 10, "global_head_dim": 64}), 430),
        (json!({"model_type": "falcon"}), 200),
        (json!({"model_type": "step3_text"}), 200),
        (json!({"model_type": "chatglm", "kv_channels": 16, "multi_query_attention": true}), 200),
        (
            json!({"model_type": "nemotron-nas", "block_configs": [block(false), block(true), block(true), block(false)]}),
            100,
        ),
        (
            json!({"model_type": "mimo_v2_flash", "hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window": 10, "v_head_dim": 16}),
            160,
        ),
    ] {
        assert_eq!(bytes(small(changes.clone()), 100), 128 * cells, "{changes}");
    }
}

#[test]
fn recurrent_layers_keep_a_state_of_fixed_size() {
    let delta_net = |dtype| json!({"model_type": "qwen3_next", "mamba_ssm_dtype": dtype});
    for (changes, attention_layers, state) in [
        (delta_net("float32"), 1, 3 * (4096 * 128 * 4 + 3 * 8192 * 2)),
        (delta_net("auto"), 1, 3 * (4096 * 128 * 2 + 3 * 8192 * 2)),
        (
            json!({"model_type": "nemotron_h", "hybrid_override_pattern": "M*E-"}),
            1,
            8192 * 128 * 4 + 3 * (8192 + 2048) * 2,
        ),
        (
            json!({"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1}),
            2,
            2 * 128 * (16 + 3) * 2,
        ),
        (
            json!({"model_type": "bailing_hybrid", "kv_lora_rank": null, "layer_group_size": 2}),
            2,
            2 * 64 * 16 * 2,
        ),
        (json!({"model_type": "falcon_h1"}), 4, 4 * (1024 * 256 + 3 * 1536) * 2),
        (json!({"model_type": "lfm2", "full_attn_idxs": [3]}), 1, 3 * 2 * 64 * 2),
    ] {
        assert_eq!(bytes(small(changes.clone()), 10), 1280 * attention_layers + state, "{changes}");
    }
    assert_eq!(bytes(json!({"model_type": "mamba"}), 10), 32 * 1536 * (16 + 3) * 2);
}

#[test]
fn latents_come_with_their_indexers() {
    assert_eq!(bytes(json!({"model_type": "deepseek_v3"}), 1), 61 * 1152);
    let sparse = json!({"model_type": "deepseek_v32"});
    assert_eq!(bytes(sparse.clone(), 1), 61 * (1152 + 132));
    assert_eq!(read(&sparse, CacheDtype::Fp8).unwrap().bytes(1), 61 * (656 + 132));
    assert_eq!(read(sparse, CacheDtype::Fp8Plain).unwrap().bytes(1), 61 * (576 + 132));
    let notes = |dtype| read(json!({"model_type": "glm_moe_dsa"}), dtype).unwrap().notes;
    assert!(notes(CacheDtype::Auto)[0].contains("fp8_plain") && notes(CacheDtype::Bf16).is_empty());
    assert_eq!(bytes(json!({"model_type": "longcat_flash", "num_layers": 28}), 1), 56 * 1152);
    let shared =
        json!({"model_type": "glm_moe_dsa", "index_topk_freq": 4, "index_skip_topk_offset": 3});
    assert_eq!(bytes(shared, 1), 78 * 1152 + 21 * 132);
    let compressed = json!({"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]});
    let pending = 8 * 4 * (512 + 128) * 4 + 128 * 2 * 512 * 4;
    assert_eq!(bytes(compressed, 1024), (3 * 128 + 256 + 8) * 584 + 256 * 132 + pending);
}

#[test]
fn newer_sparse_models_keep_pooled_or_shared_keys() {
    // One layer in four has a latent without RoPE, and an indexer key for 16 tokens.
    let kinds = ["linear_attention", "linear_attention", "linear_attention", "indexed_attention"];
    let glm = json!({"model_type": "glm5_next_text", "num_hidden_layers": 4, "layer_types": kinds});
    let state = 3 * (8192 * 128 * 4 + 3 * 3 * 8192 * 2);
    assert_eq!(bytes(glm, 64), 64 * 1024 + 4 * 132 + 16 * 512 + state);
    let qwen = json!({"model_type": "qwen4_moe_text", "num_hidden_layers": 4, "layer_types": kinds, "ple_layer_ids": [2]});
    let state = 3 * (4096 * 128 + 3 * 8192) * 2 + 9 * 8192 * 2;
    assert_eq!(bytes(qwen, 64), 64 * 2048 + (16 + 4) * 512 + state);
    let sparse = json!({
        "sparse_attention_freq": [0, 1, 1, 1], "sparse_index_dim": 32, "sparse_num_index_heads": 2,
        "sparse_topk_blocks": 2, "sparse_block_size": 4,
    });
    let minimax = small(json!({"model_type": "minimax_m3", "sparse_attention_config": sparse}));
    assert_eq!(bytes(minimax, 100), 100 * (4 * 128 + 3 * 64));
    let deepseek = json!({
        "model_type": "deepseek_v41", "num_hidden_layers": 5, "compress_ratios": [0, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 2, 3], "sliding_window": 128,
        "hidden_size": 64, "num_attention_heads": 4, "head_dim": 512, "q_lora_rank": 8, "o_lora_rank": 8,
        "index_topk": 512, "index_head_dim": 128, "index_n_heads": 4,
    });
    assert_eq!(bytes(deepseek, 1000), 5 * 128 * 584 + 1500 * (584 + 132) + 8 * 4096);
}

#[test]
fn a_field_that_cannot_change_the_cache_is_passed_over() {
    for extra in [
        json!({"for_llm_compressor": true}),
        json!({"compress_rope_parameters": {"rope_theta": 160_000}}),
        json!({"use_cla": false, "cla_share_factor": 2}),
        json!({"use_mla": false, "kv_lora_rank": 512}),
        json!({"kv_compression_ratio": 1, "clip_qkv": 8.0}),
        json!({"vision_window_size": 112, "conversation_template": "chatml"}),
        json!({"num_heads": 4, "n_kv_heads": 2, "head_size": 16}),
        json!({"dual_chunk_attention_config": {"chunk_size": 262_144}}),
    ] {
        let cache =
            read(small(extra.clone()), CacheDtype::Auto).unwrap_or_else(|it| panic!("{it}"));
        assert_eq!((cache.bytes(1), cache.notes), (512, vec![]), "{extra}");
    }
    let cache = read(small(json!({"full_attn_mod": 1})), CacheDtype::Auto).unwrap();
    assert!(cache.bytes(1) == 512 && cache.notes[0].contains("`full_attn_mod`"));
    let untyped = small(json!({"full_attn_mod": 1, "model_type": null}));
    assert_refused(read(untyped, CacheDtype::Auto), &["full_attn_mod"]);
}

#[test]
fn a_token_passes_only_its_own_experts() {
    // Beyond those of attention, for each layer and each of the model's 64 channels.
    let weights = |changes: &Value| {
        let flops = read(small(changes.clone()), CacheDtype::Auto).unwrap().prefill_flops(1);
        (flops / 2.0 / 4.0 - 64.0 * 192.0 - 64.0) / 64.0
    };
    let experts =
        json!({"intermediate_size": 100, "moe_intermediate_size": 10, "num_experts_per_tok": 2});
    for (changes, expected) in [
        (json!({}), 60.0),
        (json!({"num_experts": 8, "n_shared_experts": 3}), 8.0 + 150.0),
        (json!({"shared_expert_intermediate_size": 5, "n_shared_experts": 1}), 75.0),
        (json!({"moe_latent_size": 16}), 15.0 + 32.0),
        (json!({"enable_moe_block": true}), 360.0),
        (json!({"enable_moe_block": false}), 300.0),
        (json!({"first_k_dense_replace": 1}), 120.0),
        (json!({"interleave_moe_layer_step": 2}), 180.0),
        (json!({"mlp_layer_types": ["dense", "dense", "sparse", "dense"]}), 240.0),
        (json!({"model_type": "arcee", "num_experts_per_tok": null}), 200.0),
    ] {
        let mut config = experts.clone();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        assert_eq!(weights(&config), expected, "{changes}");
    }
}

#[test]
fn a_nested_config_takes_the_defaults_of_its_own_type() {
    let text = json!({"num_hidden_layers": 12, "num_key_value_heads": 8, "sliding_window": 10});
    assert_eq!(bytes(json!({"model_type": "gemma3", "text_config": text}), 100), 300 * 8192);
    let wrapped = json!({"model_type": "llava", "text_config": {"model_type": "llama"}});
    assert_eq!(bytes(wrapped, 1), 512 << 10);
}

#[test]
fn the_cache_is_in_fp8_where_the_checkpoint_or_the_user_says_so() {
    let scheme = |scheme| small(json!({"quantization_config": {"kv_cache_scheme": scheme}}));
    let fp8 = scheme(json!({"num_bits": 8, "type": "float"}));
    assert_eq!([&fp8, &scheme(json!(null))].map(|it| bytes(it.clone(), 1)), [256, 512]);
    assert_eq!(read(fp8, CacheDtype::Bf16).unwrap().bytes(1), 512);
    assert_refused(
        read(scheme(json!("NVFP4")), CacheDtype::Auto),
        &["kv_cache_scheme", "--cache-dtype"],
    );

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), small(json!({})).to_string()).unwrap();
    let beside = json!({"quantization": {"kv_cache_quant_algo": "FP8"}}).to_string();
    fs::write(folder.path().join("hf_quant_config.json"), beside).unwrap();
    let cache = Source::cache_of(folder.path().to_str().unwrap(), CacheDtype::Auto);
    assert_eq!(cache.unwrap().bytes(1), 256);
}

#[test]
fn what_is_not_known_is_refused_by_name() {
    for (name, value) in [
        ("model_type", json!("next_week")),
        ("kv_compression_ratio", json!(4)),
        ("cla_share_factor", json!(2)),
        ("interleaved_sliding_window", json!([4, null])),
        ("sparse_attention_config", json!({"blocks": 4})),
        ("attn_type_list", json!([0, 1, 0, 1])),
        ("hybrid_override_pattern", json!("M*")),
        ("layer_types", json!(["mamba", "mamba", "mamba", "attention"])),
        ("is_encoder_decoder", json!(true)),
        ("head_dim", json!("wide")),
    ] {
        assert_refused(read(small(json!({name: value})), CacheDtype::Auto), &[name]);
    }
}

#[test]
fn numbers_that_only_python_writes_are_passed_over_but_are_no_size() {
    let others = r#""x": [NaN], "model_max_length": 1000000000000000019884624838656"#;
    let with = |field| format!(r#"{{"model_type": "llama", "{field}": Infinity, {others}}}"#);
    assert_eq!(read(with("time_step_limit"), CacheDtype::Auto).unwrap().bytes(1), 512 << 10);
    assert_refused(read(with("head_dim"), CacheDtype::Auto), &["head_dim"]);
}

#[test]
#[ignore = "needs the outside data"]
fn shared_configs_all_have_their_size() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/configs");
    let table = fs::read_to_string(folder.join("bytes.tsv")).unwrap();
    let mut known = 0;
    for (name, size) in table.lines().skip(1).filter_map(|line| line.split_once('\t')) {
        let path = folder.join(format!("{name}.json"));
        let cache = Source::cache_of(path.to_str().unwrap(), CacheDtype::Bf16);
        let cache = cache.unwrap_or_else(|error| panic!("{name}: {error}"));
        if let Ok(size) = size.parse::<u64>() {
            assert_eq!(cache.bytes(32_768), size, "{name}");
            known += 1;
        }
    }
    assert!(known >= 54);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_fields_give_a_refusal_or_a_size_that_grows(
        model_type in prop::sample::select(&[
            "llama", "gemma4", "llama4", "deepseek_v32", "jamba", "mamba2", "qwen3_5", "falcon_h1",
        ]),
        fields in prop::collection::btree_map(
            prop::sample::select(&[
                "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
                "head_dim", "sliding_window", "sliding_window_pattern", "_full_every", "index_topk_freq",
                "num_kv_shared_layers", "attn_layer_period", "kv_lora_rank", "linear_value_head_dim",
                "linear_num_value_heads", "conv_kernel", "compress_ratios", "block_configs",
            ]),
            prop::sample::select(vec![json!(-1), json!(0), json!(1), json!(4), json!(1 << 24), json!(null), json!([4])]),
            0..5,
        ),
    ) {
        let mut config = json!(fields);
        config["model_type"] = json!(model_type);
        match read(config, CacheDtype::Auto) {
            Ok(cache) => {
                prop_assert!(0 < cache.bytes(1) && cache.bytes(1) <= cache.bytes(u32::MAX.into()));
                prop_assert!(cache.prefill_flops(100).is_normal());
            }
            Err(error) => prop_assert!(error.to_string().contains("config.json")),
        }
    }
}
