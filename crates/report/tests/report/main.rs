//! Reports on results whose right diagnosis is known.

mod comparison;
mod diagnosis;
mod fidelity;
mod output;
mod traffic;

use kvferry_report::Report;
use kvferry_results::transfer::{TransferResult, TransferRow};
use kvferry_results::{Content, Document};
use serde_json::Value;

const PROFILE: &str = include_str!("../../../results/tests/samples/profile.json");
const TRANSFER: &str = include_str!("../../../results/tests/samples/transfer.json");
const CONNECTOR: &str = include_str!("../../../results/tests/samples/connector.jsonl");
const HANDOFF: &str = include_str!("../../../results/tests/samples/handoff.json");

fn open(name: &str, text: &str) -> Document {
    Document::parse(name, text.into()).unwrap()
}

/// A request on a link with a 0.7 ms queue, a 5 GB/s wire and a 0.3 ms completion.
fn request(tokens: u64) -> TransferRow {
    let total_bytes = tokens * 98_304;
    let wire = total_bytes as f64 / 5e9;
    TransferRow {
        input_tokens_est: tokens,
        total_bytes,
        pure_transfer_s: wire,
        rx_total_s: wire + 1e-3,
        rx_overhead_s: 1e-3,
        rx_t_start_unix: Some(0.0),
        send_t_start_unix: Some(0.7e-3),
        ..TransferRow::default()
    }
}

/// Five requests at each of four sizes.
fn sweep() -> Vec<TransferRow> {
    [16, 512, 4096, 32768].into_iter().flat_map(|tokens| vec![request(tokens); 5]).collect()
}

fn slow_down(row: &mut TransferRow, times: f64) {
    row.pure_transfer_s += row.rx_total_s * (times - 1.0);
    row.rx_total_s *= times;
}

fn document(rows: Vec<TransferRow>) -> Document {
    Document::new("rows.json", Content::Transfer(TransferResult::new(rows)))
}

fn json_of(documents: &[Document]) -> Value {
    serde_json::from_str(&written(|out| Report::new(documents, None).write_json(out))).unwrap()
}

#[track_caller]
fn assert_near(figure: &Value, expected: f64, tolerance: f64) {
    assert!((figure.as_f64().unwrap() - expected).abs() <= tolerance, "{figure} is not {expected}");
}

/// Asserts that `text` holds each phrase, wherever its lines wrap.
#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    let flowed = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(flowed.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

fn written(fill: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut bytes = Vec::new();
    fill(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
