//! Reads transfer rows, and checks them against each other and against a stored summary.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::warn_once;
use crate::transfer::{CacheShape, SizeSummary, TransferResult, TransferRow};

/// Two clocks may time one row, so its figures may disagree by this many seconds, plus 1%.
const SLACK_S: f64 = 1e-3;
/// One step of a summary's rounding, which another order of summation can flip.
const SUMMARY_SLACK: f64 = 0.0101;

#[derive(Deserialize)]
pub(super) struct StoredFile {
    machine: Option<String>,
    model: Option<String>,
    cache_shape: Option<CacheShape>,
    // Older files may use this name for a value of any kind.
    #[serde(default)]
    load: Value,
    #[serde(default)]
    notes: Value,
    rows: Vec<CheckedRow>,
    summary: Option<Vec<Map<String, Value>>>,
}

/// A row whose figures are possible. Checking while parsing gives a refusal its line.
#[derive(Deserialize)]
#[serde(try_from = "StoredRow")]
pub(super) struct CheckedRow(TransferRow);

#[derive(Deserialize)]
#[serde(expecting = "a transfer row, as an object")]
struct StoredRow {
    // These two keys must be there, though their values may be missing.
    #[serde(deserialize_with = "Option::deserialize")]
    input_tokens_est: Option<u64>,
    #[serde(deserialize_with = "Option::deserialize")]
    total_bytes: Option<u64>,
    pure_transfer_s: f64,
    rx_total_s: f64,
    rx_overhead_s: Option<f64>,
    rx_t_start_unix: Option<f64>,
    send_t_start_unix: Option<f64>,
    #[serde(default)]
    req_ids: Value,
    transport: Option<String>,
    layout: Option<String>,
    queue_s: Option<f64>,
    wire_s: Option<f64>,
    completion_s: Option<f64>,
    clock_offset_s: Option<f64>,
    codec: Option<String>,
    wire_bytes: Option<u64>,
    prefill_s: Option<f64>,
    ttft_s: Option<f64>,
    transfer_share: Option<f64>,
    // Older files may use these names for values of any kind.
    #[serde(default)]
    peer: Value,
    #[serde(default)]
    hidden_s: Value,
    #[serde(default)]
    exposed_s: Value,
    #[serde(default)]
    error: Value,
}

impl TryFrom<StoredRow> for CheckedRow {
    type Error = String;

    fn try_from(row: StoredRow) -> Result<Self, String> {
        let (wire, total) = (row.pure_transfer_s, row.rx_total_s);
        for (key, seconds) in [("pure_transfer_s", wire), ("rx_total_s", total)] {
            if seconds < 0.0 {
                return Err(format!(
                    "`{key}` is negative ({seconds:?}); correct or remove the row"
                ));
            }
        }
        if wire > total * 1.01 + SLACK_S {
            return Err(format!(
                "`pure_transfer_s` ({wire:?}) is longer than `rx_total_s` ({total:?}), of which \
                 it is a part; correct or remove the row"
            ));
        }
        let has_size = row.input_tokens_est.is_some() && row.total_bytes.is_some();
        Ok(Self(TransferRow {
            input_tokens_est: row.input_tokens_est.unwrap_or(0),
            total_bytes: row.total_bytes.unwrap_or(0),
            // A time says nothing without its size.
            pure_transfer_s: if has_size { wire } else { f64::NAN },
            rx_total_s: total,
            rx_overhead_s: row.rx_overhead_s.unwrap_or(total - wire),
            rx_t_start_unix: row.rx_t_start_unix,
            send_t_start_unix: row.send_t_start_unix,
            req_ids: texts(row.req_ids),
            transport: row.transport,
            layout: row.layout,
            queue_s: row.queue_s,
            wire_s: row.wire_s,
            completion_s: row.completion_s,
            clock_offset_s: row.clock_offset_s,
            codec: row.codec,
            wire_bytes: row.wire_bytes,
            prefill_s: row.prefill_s,
            ttft_s: row.ttft_s,
            transfer_share: row.transfer_share,
            peer: label(row.peer),
            hidden_s: number(&row.hidden_s),
            exposed_s: number(&row.exposed_s),
            error: label(row.error),
        }))
    }
}

/// Python's NaN, which marks an empty cell, arrives as a word.
fn label(value: Value) -> Option<String> {
    value.as_str().filter(|text| !["", "NaN"].contains(text)).map(Into::into)
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|it| it.is_finite())
}

/// A list of texts, from a list or from a single value.
fn texts(value: Value) -> Vec<String> {
    let text = |item| if let Value::String(text) = item { text } else { item.to_string() };
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => {
            let mut texts: Vec<_> = items.into_iter().map(text).collect();
            texts.shrink_to_fit();
            texts
        }
        single => vec![text(single)],
    }
}

pub(super) fn from_file(
    file: StoredFile,
    warnings: &mut Vec<String>,
) -> Result<TransferResult, String> {
    let result = from_rows(file.rows, warnings)?;
    // Nothing says how the writer summarised rows without times.
    if let Some(stored) = file.summary.filter(|_| result.rows.iter().all(TransferRow::is_timed)) {
        let mismatches = summary_mismatches(&stored, &result.summary);
        warn_once(warnings, mismatches.into_iter(), "the figures shown come from the rows");
    }
    Ok(TransferResult {
        machine: file.machine,
        model: file.model,
        cache_shape: file.cache_shape,
        load: serde_json::from_value(file.load).ok(),
        notes: texts(file.notes),
        ..result
    })
}

pub(super) fn from_rows(
    rows: Vec<CheckedRow>,
    warnings: &mut Vec<String>,
) -> Result<TransferResult, String> {
    let rows: Vec<_> = rows.into_iter().map(|checked| checked.0).collect();
    if !rows.iter().any(TransferRow::is_timed) {
        return Err(match rows.iter().find_map(|row| row.error.as_ref()) {
            Some(error) => format!("no load in it succeeded; the first failed with {error:?}"),
            None => "it has no rows with a size and times, so there is nothing to report".into(),
        });
    }
    let numbered = || rows.iter().enumerate();
    let untimed = numbered()
        .filter(|(_, row)| !row.is_timed() && row.error.is_none())
        .map(|(index, _)| format!("`rows[{index}]` lacks a size or a time (NaN, null or 0 s)"));
    warn_once(warnings, untimed, "such rows are left out");
    let odd_overheads = numbered().filter_map(|(index, row)| {
        let (stated, difference) = (row.rx_overhead_s, row.rx_total_s - row.pure_transfer_s);
        ((stated - difference).abs() > SLACK_S + 0.01 * difference.abs()).then(|| {
            format!(
                "`rows[{index}].rx_overhead_s` is {stated:.6}, but `rx_total_s` less \
                 `pure_transfer_s` is {difference:.6}"
            )
        })
    });
    warn_once(warnings, odd_overheads, "the diagnosis uses the difference");
    Ok(TransferResult::new(rows))
}

fn summary_mismatches(stored: &[Map<String, Value>], computed: &[SizeSummary]) -> Vec<String> {
    let labelled = computed
        .iter()
        .any(|entry| entry.transport.is_some() || entry.layout.is_some() || entry.codec.is_some());
    let identity = |entry: &Map<String, Value>| {
        let label = |key| entry.get(key).filter(|_| labelled).and_then(Value::as_str);
        let tokens = entry.get("input_tokens").and_then(Value::as_f64);
        format!("{:?}", (["transport", "layout", "codec"].map(label), tokens))
    };
    let mut unmatched: HashMap<_, _> = computed
        .iter()
        .filter_map(|entry| json!(entry).as_object().map(|map| (identity(map), map.clone())))
        .collect();
    let mut mismatches = Vec::new();
    for (index, entry) in stored.iter().enumerate() {
        let Some(expected) = unmatched.remove(&identity(entry)) else {
            mismatches.push(format!("`summary[{index}]` describes a size that has no rows"));
            continue;
        };
        for (key, from_rows) in &expected {
            let pair = entry.get(key).and_then(Value::as_f64).zip(from_rows.as_f64());
            if let Some((stated, from_rows)) = pair.filter(|(a, b)| (a - b).abs() > SUMMARY_SLACK) {
                mismatches.push(format!(
                    "`summary[{index}].{key}` is {stated}, but the rows give {from_rows}"
                ));
            }
        }
    }
    let lacking = unmatched.values().filter_map(|entry| entry["input_tokens"].as_u64()).min();
    if let Some(tokens) = lacking.filter(|_| !stored.is_empty()) {
        mismatches.push(format!("`summary` has no entry for the rows of {tokens} tokens"));
    }
    mismatches
}
