//! `kvferry plan`.

use serde_json::{Value, json};

use crate::fixture::{Folder, number, succeed};
use crate::refusals::assert_refused;

fn plan_in(folder: &Folder, config: &Value, flags: &str) -> Value {
    folder.write("config.json", config.to_string());
    let output = succeed(&mut folder.command(&format!("plan --model config.json --json {flags}")));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn bytes_of(config: &Value, tokens: u32) -> Value {
    plan_in(&Folder::new(), config, &format!("--link 1 --tokens {tokens}"))["bytes"].take()
}

/// The shape of Qwen3-30B-A3B, with changes.
fn qwen(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 6144,
        "moe_intermediate_size": 768, "num_experts_per_tok": 8, "sliding_window": 4096,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

#[test]
fn each_kind_of_cache_has_its_size() {
    assert_eq!(bytes_of(&qwen(json!({})), 131_072), 12u64 << 30);
    assert_eq!(bytes_of(&qwen(json!({"model_type": "mistral"})), 9000), 4096 * 98_304);
    assert_eq!(bytes_of(&qwen(json!({"model_type": "gemma2"})), 9000), (4096 + 9000) * 49_152);
    let latent = qwen(json!({
        "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128,
    }));
    assert_eq!(bytes_of(&latent, 1), 61 * 576 * 2);
    let hybrid = json!({"text_config": qwen(json!({
        "num_hidden_layers": 32, "head_dim": 256, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }))});
    assert_eq!(bytes_of(&hybrid, 10), 10 * 32_768 + 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2));
}

#[test]
fn times_and_links_follow_from_the_bytes() {
    let flags = "--tokens 1024 --link 100Mbit --rate 10 --prefill-tflops 100";
    let plan = plan_in(&Folder::new(), &qwen(json!({})), flags);
    assert_eq!(plan["bytes_per_token"], 98_304);
    let (raw, int4) = (&plan["codecs"][0], &plan["codecs"][4]);
    let close = |value: &Value, expected: f64| (number(value) / expected - 1.0).abs() < 0.01;
    // 805 million bits, and TCP's headers.
    assert!(close(&raw["transfer_s"], 8.42) && close(&raw["link_for_rate_gbit"], 8.42), "{raw}");
    assert!(close(&int4["transfer_s"], 8.42 / 3.27), "{int4}");
    // 2.72 billion active weights, and 0.41 TFLOP of attention.
    assert!(close(&plan["recompute_s"], 0.0598), "{plan}");
    assert!(raw["recompute_is_quicker"] == true && close(&raw["recompute_below_gbit"], 14.08));
}

#[test]
fn a_transfer_file_gives_the_link() {
    let folder = Folder::new();
    let rows = [1e6, 1e7, 1e8].map(|bytes| {
        json!({
            "input_tokens_est": bytes / 1e5, "total_bytes": bytes, "pure_transfer_s": bytes / 2e9,
            "rx_total_s": 0.003 + bytes / 2e9,
        })
    });
    folder.write("link.json", json!(rows).to_string());
    let plan = plan_in(&folder, &qwen(json!({})), "--tokens 1000 --transfer link.json");
    assert!((number(&plan["codecs"][0]["transfer_s"]) - (0.003 + 0.049_152)).abs() < 1e-6);
}

#[test]
fn a_config_that_would_be_misread_is_refused_by_name() {
    let folder = Folder::new();
    for (changes, cause) in [
        (json!({"hybrid_override_pattern": "M*"}), "`hybrid_override_pattern`"),
        (json!({"num_hidden_layers": 1, "layer_types": ["mamba"]}), "\"mamba\""),
        (json!({"num_hidden_layers": 1e9}), "`num_hidden_layers`"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads`"),
        (json!({"head_dim": "wide"}), "`head_dim`"),
    ] {
        folder.write("config.json", qwen(changes).to_string());
        assert_refused(
            &mut folder.command("plan --model config.json --tokens 1 --link 1"),
            1,
            cause,
        );
    }
    assert_refused(&mut folder.command("plan --model model --tokens 1"), 2, "--link");
}
