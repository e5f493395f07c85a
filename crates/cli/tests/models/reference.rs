//! Real weights against profiles that `transformers` made.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::fixture::{Folder, number, succeed};

fn shared(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(file)
}

fn read_shared(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(shared(file)).unwrap()).unwrap()
}

/// Our profile of the reference text, and the reference.
fn profiles(ctx: usize, precision: &str) -> (Value, Value) {
    let folder = Folder::new();
    let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let flags = format!("--model {model} --ctx {ctx} --precision {precision} --text");
    let mut command = folder.command(&format!("profile --out out.json {flags}"));
    succeed(command.arg(shared("reference/wiki.test.raw")));
    (folder.json("out.json"), read_shared(&format!("reference/smollm2-135m_ctx{ctx}.json")))
}

/// Within 0.2%, or 0.0005, or one key for a count and its share.
fn assert_every_aggregate_agrees(ours: &Value, reference: &Value) {
    for key in
        ["token_ids_sha256_u32le", "query_positions", "kv_layers_hf_index", "columns", "scale"]
    {
        assert_eq!(ours[key], reference[key], "{key}");
    }
    let one_key_share = 1.0 / number(&reference["query_positions"][0]);
    let groups = ["by_layer", "by_pos_tercile"].into_iter().flat_map(|group| {
        reference[group].as_object().unwrap().keys().map(move |key| format!("/{group}/{key}"))
    });
    let mut compared = 0;
    for table in groups.chain(["/overall".into()]) {
        for (metric, summary) in reference.pointer(&table).unwrap().as_object().unwrap() {
            for (statistic, expected) in summary.as_object().unwrap() {
                let place = format!("{table}/{metric}/{statistic}");
                let (actual, expected) = (number(ours.pointer(&place).unwrap()), number(expected));
                let one_key = match &metric[..2] {
                    "n9" => 1.0,
                    "f9" => one_key_share,
                    _ => 0.0,
                };
                let allowed = (0.002 * expected).max(0.0005).max(one_key + 1e-9);
                assert!((actual - expected).abs() <= allowed, "{place}: {actual}, not {expected}");
                compared += 1;
            }
        }
    }
    assert_eq!(compared, 2312);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_f32_agrees_with_transformers_at_2048_tokens() {
    let (ours, reference) = profiles(2048, "f32");
    assert_every_aggregate_agrees(&ours, &reference);
    // Measured through `transformers` too, as shares of all 128 pages. Our shares for one query
    // are of the pages that it sees, which are 126.5 on average.
    for (scope, pages, pages99, rounding) in [
        ("query_head", 126.5, 0.38, 0.005),
        ("kv_head", 126.5, 0.55, 0.005),
        ("kv_head_all_queries", 128.0, 0.93, 0.005),
        ("layer_all_queries", 128.0, 0.995, 0.0005),
    ] {
        let actual = number(&ours["pages"]["needed"][scope]["pages99"]["mean"]) * pages / 128.0;
        assert!((actual - pages99).abs() <= rounding, "{scope}: {actual}, not {pages99}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_f32_agrees_with_transformers_at_8192_tokens() {
    let (ours, reference) = profiles(8192, "f32");
    assert_every_aggregate_agrees(&ours, &reference);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_auto_precision_keeps_overall_means_within_one_percent() {
    let (ours, reference) = profiles(2048, "auto");
    for (metric, summary) in reference["overall"].as_object().unwrap() {
        let ratio = number(&ours["overall"][metric]["mean"]) / number(&summary["mean"]);
        assert!((ratio - 1.0).abs() < 0.01, "{metric}: {ratio}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_the_keys_of_the_gpu_profile_come_first_and_in_its_order() {
    let (ours, _) = Folder::new().profile("");
    let seed = read_shared("seeds/attention_qwen3.5-4b_32k.json");
    let keys = |value: &Value| value.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert!(keys(&ours).starts_with(&keys(&seed)));
    for part in ["/overall", "/overall/f90", "/by_pos_tercile"] {
        assert_eq!(keys(ours.pointer(part).unwrap()), keys(seed.pointer(part).unwrap()));
    }
    assert_eq!(ours["columns"], seed["columns"]);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_a_released_codebook_gives_the_released_kl_in_no_more_bytes() {
    let (folder, expected) = (Folder::new(), read_shared("released/handoff-calibrated.json"));
    let mut command = folder.command("handoff --ctx 256 --codec calibrated --out out.json");
    for (flag, file) in [
        ("--model", "tiny-model"),
        ("--text", "tiny-model/text.txt"),
        ("--codebook", "codebook.safetensors"),
    ] {
        command.arg(flag).arg(shared("released").join(file));
    }
    succeed(&mut command);
    let [bytes, kl] = ["bytes", "mean_kl"]
        .map(|key| number(&folder.json("out.json")[key]) / number(&expected[key]));
    // Each value is rounded as finely as it was, but not to the same level.
    assert!(
        bytes <= 1.0 && (0.95..1.05).contains(&kl),
        "{bytes} times the bytes, {kl} times the KL"
    );
}
