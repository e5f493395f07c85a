//! What a profile holds.

use serde_json::json;

use crate::fixture::{Folder, HEADS, LAYERS, measurements, number, succeed};

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-5, "{actual} is not {expected}");
}

/// The rows of a CSV file, each as a lookup by column.
fn rows(csv: &str) -> Vec<impl Fn(&str) -> f64> {
    let mut lines = csv.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let header = lines.next().unwrap();
    let lookup = |cells: Vec<&'_ str>| {
        let named: std::collections::HashMap<String, f64> = header
            .iter()
            .zip(cells)
            .map(|(&name, cell)| (name.into(), cell.parse().unwrap()))
            .collect();
        move |name: &str| named[name]
    };
    lines.map(lookup).collect()
}

#[test]
fn the_summaries_follow_from_the_rows() {
    let folder = Folder::new();
    let (profile, _) = folder.profile("--rows rows.csv --queries 10");
    let csv = folder.read("rows.csv");
    assert_eq!(
        json!(csv.lines().next().unwrap().split(',').collect::<Vec<_>>()),
        profile["columns"]
    );
    assert_eq!(profile["query_positions"], json!([50, 66, 83, 99, 116, 132, 149, 165, 182, 199]));

    let rows = rows(&csv);
    assert_eq!(rows.len(), LAYERS * HEADS * 10);
    assert!(rows.iter().all(|row| row("kvgroup") == (row("qhead") / 2.0).floor()));
    let mean = |metric: &str, column: &str, range: std::ops::Range<f64>| {
        let chosen = rows.iter().filter(|row| range.contains(&row(column)));
        chosen.clone().map(|row| row(metric)).sum::<f64>() / chosen.count() as f64
    };
    for (metric, summary) in profile["overall"].as_object().unwrap() {
        assert_close(number(&summary["mean"]), mean(metric, "pos", 0.0..200.0));
        let in_layer = &profile["by_layer"]["1"][metric]["mean"];
        assert_close(number(in_layer), mean(metric, "layer", 1.0..2.0));
        for (name, range) in [("early", 0.0..67.0), ("mid", 67.0..134.0), ("late", 134.0..200.0)] {
            let in_tercile = &profile["by_pos_tercile"][name][metric]["mean"];
            assert_close(number(in_tercile), mean(metric, "pos", range));
        }
    }
    let last_head = rows.iter().filter(|row| row("layer") == 2.0 && row("qhead") == 3.0);
    let top1 = last_head.map(|row| row("top1")).sum::<f64>() / 10.0;
    assert_close(number(&profile["by_head"][LAYERS * HEADS - 1]["top1"]), top1);
    for cost in ["prefill_s", "load_s", "peak_alloc_MiB", "peak_reserved_MiB"] {
        assert!(number(&profile[cost]) > 0.0, "{cost}");
    }
}

#[test]
fn uniform_attention_gives_the_values_that_arithmetic_predicts() {
    let folder = Folder::with_query_gain(0.0);
    for (window, seen, sink, class) in
        [(json!(null), 256.0, 4.0, "retrieval"), (json!(72), 72.0, 0.0, "local")]
    {
        folder.configure("sliding_window", window.clone());
        let (profile, _) = folder.profile("--ctx 256 --queries 1");
        let mean = |metric: &str| number(&profile["overall"][metric]["mean"]);
        assert_eq!(mean("n90"), (0.9f64 * seen).ceil());
        assert_close(mean("f99"), (0.99f64 * seen).ceil() / 256.0);
        assert_close(mean("f90_noself"), (0.9f64 * (seen - 1.0)).ceil() / 255.0);
        assert_close(mean("top8_noself"), 8.0 / (seen - 1.0));
        assert_close(mean("first4_sink_mass"), sink / seen);
        assert_close(mean("last64_local_mass"), 64.0 / seen);
        assert_close(number(&profile["entropy_bits"]["mean"]), seen.log2());
        assert_eq!(profile["by_head"][0]["class"], class);
        assert_eq!(profile["sliding_window_by_layer"]["2"], window);
    }
}

#[test]
fn a_wider_scope_needs_more_of_the_cache() {
    let (profile, _) = Folder::with_query_gain(4.0).profile("--ctx 1000");
    let pages = &profile["pages"];
    let scopes = ["query_head", "kv_head", "kv_head_all_queries", "layer_all_queries"];
    let keys = scopes.map(|scope| number(&pages["needed"][scope]["keys90"]["mean"]));
    assert!(keys.is_sorted_by(|narrow, wide| narrow < wide), "{keys:?}");
    let kept = scopes.map(|scope| number(&pages["curves"]["mass_kept"][scope][6]));
    assert!(kept.is_sorted_by(|narrow, wide| narrow > wide) && kept[3] > 0.1, "{kept:?}");
}

#[test]
fn threads_change_nothing_and_chunks_only_the_rounding() {
    let folder = Folder::new();
    let run = |flags| measurements(folder.profile(&format!("--precision f32 {flags}")).0);
    let (one, chunked) = (run("--threads 1"), run("--chunk 37"));
    assert_eq!(one, run("--threads 5"));
    assert_eq!(chunked["chunk"], 37);
    let top8 = |profile: &serde_json::Value| number(&profile["overall"]["top8"]["mean"]);
    assert_close(top8(&one), top8(&chunked));
}

#[test]
fn precision_and_weights_reach_the_forward_pass() {
    let folder = Folder::new();
    let [exact, narrow, nf4] = ["f32", "bf16", "f32 --weights nf4"]
        .map(|flags| folder.profile(&format!("--precision {flags}")).0);
    assert_eq!(
        [&exact["precision"], &narrow["precision"], &nf4["weights"]],
        ["f32", "int16", "nf4"]
    );
    let top1 = |profile: &serde_json::Value| number(&profile["overall"]["top1"]["mean"]);
    let change = |profile| (top1(profile) - top1(&exact)).abs();
    assert!(0.0 < change(&narrow) && change(&narrow) < change(&nf4));
}

#[test]
fn the_shortest_prompt_samples_each_position_once() {
    let (profile, notes) = Folder::new().profile("--ctx 8");
    assert_eq!(profile["query_positions"], json!([2, 3, 4, 5, 6, 7]));
    assert!(notes.contains("only 6 positions"), "{notes}");
}

#[test]
fn the_tables_go_to_stdout() {
    let stdout = succeed(&mut Folder::new().profile_command("")).stdout;
    assert!(String::from_utf8(stdout).unwrap().contains("f90"));
}

#[test]
fn each_of_several_lengths_has_the_figures_of_a_run_of_its_own() {
    let folder = Folder::new();
    let several = folder.profile("--precision f32 --ctx 400,100,200").0;
    for (at, ctx) in [100, 200, 400].into_iter().enumerate() {
        let alone = folder.profile(&format!("--precision f32 --ctx {ctx}")).0;
        let [ours, alone] = [&several["scaling"]["by_length"][at], &alone]
            .map(|it| number(&it["overall"]["top8"]["mean"]));
        assert!((ours - alone).abs() < 1e-6, "{ctx}");
    }
    // Uniform attention needs a fixed share of the keys.
    let uniform = Folder::with_query_gain(0.0).profile("--ctx 200,800 --passages 3").0;
    let exponent = &uniform["scaling"]["exponent"]["n90"];
    assert!(
        (number(&exponent["mean"]) - 1.0).abs() < 0.01 && exponent["ci95"].is_object(),
        "{exponent}"
    );
}

#[test]
fn generated_queries_are_those_of_the_answer_and_end_with_it() {
    let folder = Folder::new();
    let profile = folder.profile("--precision f32 --generate 30").0;
    let (generated, alone) = (&profile["generated"], folder.profile("--precision f32").0);
    let top8 = |table: &serde_json::Value| number(&table["top8"]["mean"]);
    assert!(
        generated["tokens"] == 30
            && (top8(&profile["overall"]) - top8(&alone["overall"])).abs() < 1e-6
    );
    // As the end of a longer prompt, the answer has the same rows.
    // The fixture's tokenizer decodes with a space between tokens.
    let answer: String = generated["first_answer"].as_str().unwrap().chars().step_by(2).collect();
    // As a record, since a plain text's carriage returns would become line feeds.
    let record = serde_json::json!({"text": crate::fixture::text(0)[..200].to_owned() + &answer});
    folder.write("longer.jsonl", record.to_string());
    let longer = folder.profile("--precision f32 --text longer.jsonl --ctx 230 --generate 30").0;
    assert!((top8(&longer["generated"]["prompt_end"]) - top8(&generated["overall"])).abs() < 1e-6);
    folder.write(
        "model/generation_config.json",
        format!(r#"{{"eos_token_id": [{}]}}"#, answer.as_bytes()[0]),
    );
    assert_eq!(folder.profile("--precision f32 --generate 30").0["generated"]["tokens"], 1);
}
