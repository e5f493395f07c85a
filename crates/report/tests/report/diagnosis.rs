//! The rules that explain transfers and profiles.

use kvferry_report::Report;
use kvferry_results::transfer::{Load, TransferResult, TransferRow};
use kvferry_results::{Content, Document};
use serde_json::{Value, json};

use crate::{
    PROFILE, assert_near, assert_says, document, json_of, open, request, slow_down, sweep,
};

fn diagnose(rows: Vec<TransferRow>) -> Value {
    json_of(&[document(rows)])["files"][0]["series"][0].take()
}

fn slow_rows(series: &Value, kind: &str) -> Vec<u64> {
    let rows = series["slow_rows"].as_array().unwrap().iter();
    rows.filter(|row| row["kind"] == kind).map(|row| row["row"].as_u64().unwrap()).collect()
}

#[test]
fn a_sound_link_gives_its_own_figures_and_no_alarm() {
    let series = diagnose(sweep());
    assert_near(&series["fit"]["fixed_s"], 1e-3, 1e-9);
    assert_near(&series["fit"]["gb_per_s"], 5.0, 1e-6);
    assert_near(&series["plateau"]["gb_per_s"], 5.0, 1e-6);
    assert_near(&series["sizes"][0]["queue_s"], 0.7e-3, 1e-9);
    assert_near(&series["sizes"][0]["completion_s"], 0.3e-3, 1e-9);
    assert_eq!((&series["slow_rows"], &series["clock_offset"]), (&json!([]), &Value::Null));
}

#[test]
fn stalls_are_found_where_they_are_the_majority_and_do_not_bend_the_fit() {
    let mut rows = sweep();
    for (row, times) in [(0, 5.0), (16, 1.2), (17, 3.0), (18, 7.0), (19, 2.0)] {
        slow_down(&mut rows[row], times);
    }
    let series = diagnose(rows);
    assert_eq!(slow_rows(&series, "cold_start"), [0]);
    assert_eq!(slow_rows(&series, "stall"), [16, 17, 18, 19]);
    assert_near(&series["fit"]["gb_per_s"], 5.0, 1e-6);
}

#[test]
fn noise_and_a_size_that_is_always_slower_are_no_stalls() {
    let mut rows = sweep();
    for (index, row) in rows.iter_mut().enumerate() {
        slow_down(row, [1.1, 1.0, 1.3, 1.2, 1.15][index % 5] * if index >= 15 { 3.0 } else { 1.0 });
    }
    assert_eq!(diagnose(rows)["slow_rows"], json!([]));
}

#[test]
fn clock_offset_is_not_waiting_and_waiting_is_still_seen() {
    for (offset, drift) in [(0.25, 0.0), (-3600.0, 0.0), (0.005, 0.0), (2.0, 0.002)] {
        let mut rows = sweep();
        rows[12].rx_total_s += 0.05;
        rows[12].send_t_start_unix = Some(0.0507);
        for (index, row) in rows.iter_mut().enumerate() {
            *row.send_t_start_unix.as_mut().unwrap() += offset + drift * index as f64;
        }
        let series = diagnose(rows);
        assert_near(&series["clock_offset"]["min_s"], offset, 0.5e-3);
        assert_near(&series["sizes"][3]["queue_s"], 0.7e-3, 0.5e-3);
        assert_eq!(slow_rows(&series, "stall"), [12]);
        assert_near(&series["slow_rows"][0]["queue_s"], 0.0507, 3e-3);
    }
}

#[test]
fn a_stated_offset_is_used_and_missing_stamps_give_no_split() {
    let stated =
        TransferRow { send_t_start_unix: Some(9.0007), clock_offset_s: Some(9.0), ..request(16) };
    assert_near(&diagnose(vec![stated])["sizes"][0]["queue_s"], 0.7e-3, 1e-9);
    let bare = diagnose(vec![TransferRow { send_t_start_unix: None, ..request(16) }]);
    assert_eq!(
        [&bare["sizes"][0]["queue_s"], &bare["sizes"][0]["completion_s"]],
        [&Value::Null; 2]
    );
}

#[test]
fn real_traffic_with_every_size_different_is_pooled_and_keeps_the_page_small() {
    let mut rows: Vec<_> = (0..50_000).map(|index| request(1 + index * 7919 % 50_000)).collect();
    slow_down(&mut rows[777], 1.5);
    let series = diagnose(rows.clone());
    assert_eq!(series["sizes"].as_array().unwrap().len(), 16);
    assert_eq!(slow_rows(&series, "stall"), [777]);
    assert_near(&series["fit"]["gb_per_s"], 5.0, 0.01);
    let page = kvferry_report::html_page(&[document(rows)]).len();
    assert!(page < 700_000 + 30 * 50_000, "{page}");
}

#[test]
fn a_profile_is_put_in_plain_words() {
    assert_says(
        &Report::new(&[open("p.json", PROFILE)], None).text(),
        &[
            "only mildly concentrated: on average a head needs 10% of the keys",
            "Layer 2 is the most concentrated",
            "Of 6 heads: 3 sink (resting on the first keys), 1 local",
            "between 7.5% and 12%",
            "a transfer could skip 10%. Dropping pages saves little",
        ],
    );
}

fn shared(file: &str) -> Document {
    Document::read(format!("{}/../../../shared/{file}", env!("CARGO_MANIFEST_DIR")).as_ref())
        .unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn shared_vllm_run_shows_its_plateau_cold_start_and_stalls() {
    let documents = [shared("seeds/kv_transfer_vllm.json")];
    let series = &json_of(&documents)["files"][0]["series"][0];
    assert_eq!(slow_rows(series, "cold_start"), [0]);
    assert_eq!(slow_rows(series, "stall"), [39, 40, 41, 42, 43, 44, 47, 48, 49, 50]);
    let phrases = ["levels off at 9.7 GB/s", "all from 3 GiB up", "32 ms to 192 ms"];
    assert_says(&Report::new(&documents, None).text(), &phrases);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_connector_log_lost_its_time_in_completion() {
    let documents = [shared("released/timings.jsonl")];
    let series = &json_of(&documents)["files"][0]["series"][0];
    assert_eq!(slow_rows(series, "cold_start"), [0]);
    assert_eq!(slow_rows(series, "stall"), [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 19]);
    let sizes = series["sizes"].as_array().unwrap().iter();
    assert!(sizes.map(|size| size["usual_total_s"].as_f64().unwrap()).is_sorted());
    assert_says(&Report::new(&documents, None).text(), &["98% of the lost time was in completion"]);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_profiles_open_without_a_warning() {
    let documents = [
        "seeds/attention_qwen3.5-4b_32k.json",
        "reference/smollm2-135m_ctx2048.json",
        "reference/smollm2-135m_ctx8192.json",
    ]
    .map(shared);
    assert!(documents.iter().all(|document| document.warnings.is_empty()));
    let phrases = ["17% of the keys for 90% of its mass, and 48% for 99%", "The lengths differ"];
    assert_says(&Report::new(&documents, None).text(), &phrases);
}

#[test]
fn a_connectors_rows_tell_what_was_hidden_and_what_failed_for_each_peer() {
    let load = |peer: &str, rest: &str| {
        format!(r#"{{"input_tokens_est": 16, "rx_total_s": 1, "peer": "{peer}", {rest}}}"#)
    };
    let good = r#""total_bytes": 9, "pure_transfer_s": 1, "hidden_s": 0.75, "exposed_s": 0.25"#;
    let bad = r#""total_bytes": 0, "pure_transfer_s": 0, "error": "it left""#;
    let file = [load("a:1", good), load("b:1", good), load("b:1", bad)].join("\n");
    let documents = [crate::open("timings.jsonl", &file)];
    let peers = &crate::json_of(&documents)["files"][0]["peers"];
    assert_eq!((&peers[0]["peer"], &peers[0]["failed"]), (&"b:1".into(), &1.into()));
    assert_eq!(
        (&peers[1]["hidden_share"], &peers[1]["exposed_s_median"]),
        (&0.75.into(), &0.25.into())
    );
    let text = kvferry_report::Report::new(&documents, None).text();
    assert_says(&text, &["2 loads from b:1", "1 failed", "it left"]);
    assert!(!text.contains("lacks a size"));
}

fn concerns(series: &Value) -> Vec<&str> {
    let findings = series["findings"].as_array().unwrap().iter();
    findings.filter(|it| it["concern"] == true).map(|it| it["topic"].as_str().unwrap()).collect()
}

#[test]
fn only_lost_time_that_a_user_would_notice_is_a_warning() {
    for (lost_s, slow, warnings) in [(0.0009, 0, 0), (0.003, 2, 0), (0.01, 2, 2)] {
        let mut rows = sweep();
        [0, 2].into_iter().for_each(|row| rows[row].rx_total_s += lost_s);
        let series = diagnose(rows);
        assert_eq!(series["slow_rows"].as_array().unwrap().len(), slow, "{lost_s}");
        assert_eq!(concerns(&series).len(), warnings, "{lost_s}");
    }
}

#[test]
fn the_tail_is_given_by_size_and_by_peer_where_the_rows_support_it() {
    let row = |index: u32| TransferRow {
        rx_total_s: 1.0 + f64::from(index),
        peer: Some(if index < 101 { "near" } else { "far" }.into()),
        ..request(if index < 101 { 16 } else { 512 })
    };
    let file = document((0..122).map(row).collect());
    let report = json_of(std::slice::from_ref(&file))["files"][0].take();
    let tails = json!([{"p50": 51.0, "p95": 96.0, "p99": 100.0}, {"p50": 112.0, "p95": 121.0, "p99": null}]);
    for groups in [&report["series"][0]["sizes"], &report["peers"]] {
        assert_eq!(json!([groups[0]["percentiles_s"], groups[1]["percentiles_s"]]), tails);
    }
    assert_says(&Report::new(&[file], None).text(), &["Time by peer", "far", "p99"]);
}

#[test]
fn under_load_waiting_is_no_stall_and_an_overload_is_called_so() {
    for (overloaded, expected) in [(false, &[][..]), (true, &["load"])] {
        let mut result = TransferResult::new(sweep());
        slow_down(&mut result.rows[18], 7.0);
        result.load = Some(Load { senders: 2, rate: 9.0, seed: 0, served_rate: 3.0, overloaded });
        let report = json_of(&[Document::new("load.json", Content::Transfer(result))]);
        assert_eq!(concerns(&report["files"][0]["series"][0]), expected);
    }
}
