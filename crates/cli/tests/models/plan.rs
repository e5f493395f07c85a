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
        "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32",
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

fn traffic(flags: &str) -> Value {
    plan_in(&Folder::new(), &qwen(json!({})), &format!("--requests 2000 {flags}"))["traffic"].take()
}

fn option<'a>(traffic: &'a Value, codec: &str, streamed: bool) -> &'a Value {
    let mut options = traffic["options"].as_array().unwrap().iter();
    options.find(|it| it["codec"] == codec && it["streamed"] == streamed).unwrap()
}

#[test]
fn an_overloaded_link_or_codec_gets_no_time_and_no_recommendation() {
    // Raw needs 8.42 Gbit/s.
    // Decode has no time to compute the prompts.
    let flags = "--tokens 1024 --rate 10 --link 2.3 --decode-busy 90%";
    let plan = traffic(flags);
    let raw = option(&plan, "raw", true);
    assert!((number(&raw["load"]) - 3.66).abs() < 0.01, "{raw}");
    assert!(plan["options"].as_array().unwrap().iter().all(|it| it["p99_s"].is_null()));
    assert!(number(&plan["recommendation"]["link_gbit"]) > 6.3, "{}", plan["recommendation"]);

    let folder = Folder::new();
    folder.write("c.json", qwen(json!({})).to_string());
    let output =
        succeed(&mut folder.command(&format!("plan --model c.json {flags} --html p.html")));
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(text.matches("overloaded").count(), 26, "{text}");
    assert!(text.lines().last().unwrap().starts_with("Recommendation: a link of"), "{text}");

    let plan = traffic("--tokens 1024 --rate 100 --link 400 --cores 1 --budget 1s");
    let int4 = option(&plan, "int4", false);
    assert!(int4["overloaded"] == true && int4["smallest_link_gbit"].is_null(), "{int4}");
    assert_eq!(
        plan["recommendation"],
        json!({"codec": "raw", "streamed": false, "link_gbit": null})
    );
}

#[test]
fn the_smallest_link_just_meets_the_budget_and_the_advice_follows_it() {
    let on = |link: f64| {
        let flags = "--tokens 512:0.9,8192:0.1 --rate 2 --budget 300ms --decode-busy 95%";
        traffic(&format!("{flags} --link {link}"))
    };
    let plan = on(25.0);
    assert_eq!(plan, on(25.0));
    let needs = |codec, streamed| number(&option(&plan, codec, streamed)["smallest_link_gbit"]);
    let least = needs("raw", false);
    assert_eq!(
        [1.0, 0.98].map(|it| option(&on(least * it), "raw", false)["meets_budget"].clone()),
        [true, false]
    );
    assert!(needs("raw", true) < least && needs("int4", false) < least / 3.0);
    let advice = on(1.01 * needs("int8", true))["recommendation"].take();
    assert_eq!(advice, json!({"codec": "int8", "streamed": true, "link_gbit": null}));
}

#[test]
fn workers_ranks_and_prefix_hits_change_the_load() {
    let load = |flags: &str| {
        let plan = traffic(&format!("--tokens 1024 --rate 1 --link 8.42 {flags}"));
        ["prefill", "decode"]
            .map(|side| (100.0 * number(&option(&plan, "raw", false)["link_load"][side])).round())
    };
    assert_eq!(load("--prefill-workers 5 --decode-workers 2"), [2.0, 5.0]);
    assert_eq!(load("--prefix-hits 30% --prefill-tp 8 --decode-tp 4"), [7.0, 7.0]);
    // Eight ranks share four heads.
    assert_eq!(load("--decode-tp 8"), [20.0, 20.0]);
    assert_eq!(load("--cache-dtype fp8"), [5.0, 5.0]);
}

#[test]
fn timings_give_the_mix_and_bring_their_stalls() {
    let folder = Folder::new();
    let row = |index: u32| {
        let tokens = [100, 1000][index as usize % 2];
        let time = f64::from(tokens) * 98_304.0 / 1e10 + if index % 20 == 19 { 2.0 } else { 0.0 };
        json!({"input_tokens_est": tokens, "total_bytes": tokens * 98_304, "pure_transfer_s": time, "rx_total_s": time})
    };
    folder.write("t.json", json!((0..100).map(row).collect::<Vec<_>>()).to_string());
    let plan = plan_in(
        &folder,
        &qwen(json!({})),
        "--trace t.json --transfer t.json --budget 1s --decode-busy 99.9%",
    );
    assert_eq!((&plan["tokens"], &plan["traffic"]["stalls"]), (&json!(550), &json!(5)));
    let raw = option(&plan["traffic"], "raw", false);
    assert!(number(&raw["p50_s"]) < 0.02 && (number(&raw["p99_s"]) - 2.01).abs() < 0.01, "{raw}");
    assert!(plan["traffic"]["recommendation"].is_null());
}

/// Ten bursts, a minute apart, of 20 prompts of 1,024 tokens. `row` gives each one's further cells.
fn bursts(folder: &Folder, header: &str, row: impl Fn(u32, u32) -> String) {
    let line = |at: u32| {
        format!("2024-03-01 09:0{}:00.{:03},{}\n", at / 20, at % 20, row(at / 20, at % 20))
    };
    folder
        .write("log.csv", format!("timestamp,{header}\n{}", String::from_iter((0..200).map(line))));
}

fn assert_near(value: &Value, expected: f64) {
    assert!((number(value) / expected - 1.0).abs() < 0.03, "{value} is not {expected}");
}

#[test]
fn a_logs_bursts_queue_at_the_link_or_at_prefill() {
    let folder = Folder::new();
    bursts(&folder, "input_len", |_, _| "1024".into());
    let raw = |flags: &str| {
        let plan =
            plan_in(&folder, &qwen(json!({})), &format!("--trace log.csv --link 8.42 {flags}"));
        option(&plan["traffic"], "raw", false).clone()
    };
    // Each takes 0.1 s alone, and those of a burst end together.
    assert_near(&raw("--prefill-tflops 1e6")["p99_s"], 2.0);
    assert_near(&raw("--prefill-tflops 1e6 --rate 3")["p99_s"], 2.0);
    assert!(number(&raw("--prefill-tflops 1e6 --rate 0.37 --ignore-times")["p99_s"]) < 0.25);
    // A prefill of 0.598 s lets them through one by one.
    let spread = raw("--prefill-tflops 10");
    assert_near(&spread["p99_s"], 0.1);
    assert_near(&spread["ttft_p99_s"], 20.0 * 0.598 + 0.1);
    assert_near(&spread["ttft_p50_s"], 10.5 * 0.598 + 0.1);
}

#[test]
fn decode_computes_the_prompts_where_that_is_quicker() {
    let on =
        |link| traffic(&format!("--tokens 1024 --rate 0.01 --prefill-tflops 100 --link {link}"));
    let (slow, middling, fast) = (on(1.0), on(10.0), on(100.0));
    assert_near(&slow["without_transfer"]["ttft_p50_s"], 2.0 * 0.0598);
    assert_near(&option(&slow, "raw", false)["ttft_p50_s"], 0.0598 + 0.842);
    let advice = |codec, streamed| json!({"codec": codec, "streamed": streamed, "link_gbit": null});
    assert_eq!(
        [slow, middling, fast].map(|mut it| it["recommendation"].take()),
        [advice("none", false), advice("raw", true), advice("raw", false)]
    );
}

#[test]
fn a_conversations_earlier_turns_are_not_sent_again() {
    let folder = Folder::new();
    bursts(&folder, "session_id,input_len,output_len", |turn, chat| {
        format!("{chat},{},100", 1000 * (turn + 1))
    });
    let plan = |flags| {
        plan_in(&folder, &qwen(json!({})), &format!("--trace log.csv --link 100 {flags}"))["traffic"].take()
    };
    let usual = plan("--decode-workers 4");
    assert_near(&usual["prefill_prefix_hits"], 45.0 / 55.0);
    assert!((number(&usual["prefix_hits"]) - 45.9 / 55.0).abs() < 1e-9);
    assert!(number(&plan("--decode-workers 4 --routing random")["prefix_hits"]) < 0.6);
    let without = plan("--decode-cache-tokens 1000");
    assert_eq!(
        (&without["prefix_hits"], &plan("--prefix-hits 0")["prefix_hits"]),
        (&json!(0.0), &json!(0.0))
    );
    let load = |plan: &Value| option(plan, "raw", false)["link_load"]["prefill"].clone();
    assert_near(&load(&usual), number(&load(&without)) * 9.1 / 55.0);
}

#[test]
fn a_link_between_sites_is_shared_and_adds_its_round_trip() {
    let fleet =
        "--tokens 1024 --link 8.42 --prefill-workers 4 --decode-workers 4 --prefill-tflops 10";
    let plan = |flags| traffic(&format!("{fleet} {flags}"));
    assert_near(&option(&plan("--rate 5"), "raw", false)["load"], 0.125);
    assert_near(&option(&plan("--rate 5 --shared-link"), "raw", false)["load"], 0.5);
    let far = plan("--rate 0.01 --shared-link --round-trip 80ms");
    assert_near(&option(&far, "raw", false)["p50_s"], 0.18);
    assert_near(&option(&far, "raw", true)["p50_s"], 0.12 + 0.1 / 48.0);
}

#[test]
fn calibrated_is_an_estimate_without_a_codebook_and_lossless_shrinks_fp8() {
    let sizes = |dtype| {
        let flags = format!("--tokens 1000 --link 1 --cache-dtype {dtype}");
        plan_in(&Folder::new(), &qwen(json!({})), &flags)["codecs"].take()
    };
    let calibrated = &sizes("bf16")[5];
    assert!(
        calibrated["codec"] == "calibrated"
            && calibrated["estimated_ratios"] == json!([10.5, 13.8])
    );
    assert_near(&calibrated["bytes"], 98_304e3 / 10.5);
    for (dtype, ratio) in [("fp8", 1.11), ("fp8_e5m2", 1.28)] {
        let sizes = sizes(dtype);
        assert!(sizes[1]["codec"] == "lossless" && sizes[2].is_null(), "{sizes}");
        assert_near(&sizes[1]["bytes"], 49_152e3 / ratio);
    }
}

#[test]
#[ignore = "needs the outside data"]
fn shared_azure_log_has_the_tail_of_its_own_times() {
    let shared = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared");
    let flags = format!(
        "plan --model {shared}/configs/meta-llama--Meta-Llama-3.1-8B.json --link 50 --json \
         --trace {shared}/traces/azure-code.csv --prefill-tflops 1e9"
    );
    let plan: Value =
        serde_json::from_slice(&succeed(&mut Folder::new().command(&flags)).stdout).unwrap();
    let p99_s = number(&option(&plan["traffic"], "raw", false)["p99_s"]);
    assert!((p99_s / 10.3 - 1.0).abs() < 0.1, "{p99_s}");
}

#[test]
fn unclear_traffic_is_a_usage_error() {
    for (flags, cause) in [
        ("--tokens 8,000", "without separators"),
        ("--tokens 1 --budget 200", "200ms"),
        ("--tokens 1 --prefix-hits 30", "30%"),
        ("--tokens 1 --requests 1000001", "1000000"),
        ("--trace log.csv --html log.csv", "is an input"),
    ] {
        assert_refused(
            &mut Folder::new().command(&format!("plan --model m --link 1 {flags}")),
            2,
            cause,
        );
    }
}

fn compare_with_transformers(command: &str, configs: &[std::path::PathBuf]) {
    let python = std::env::var("KVFERRY_REFERENCE_ENV").expect("see .ci/run") + "/bin/python";
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/model_types.py");
    let arguments = [script, command, env!("CARGO_BIN_EXE_kvferry")];
    succeed(std::process::Command::new(python).args(arguments).args(configs));
}

#[test]
#[ignore = "needs transformers"]
fn python_each_plain_model_type_is_sized_as_transformers_builds_it() {
    compare_with_transformers("check", &[]);
}

#[test]
#[ignore = "needs the outside data and transformers"]
fn shared_configs_have_the_prefill_of_their_active_weights() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/configs");
    let files = std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let configs = files.filter(|it| it.extension().is_some_and(|it| it == "json"));
    compare_with_transformers("work", &Vec::from_iter(configs));
}
