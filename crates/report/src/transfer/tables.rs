//! The tables of a transfer result.

use super::phases;
use crate::view::Table;
use crate::view::units::{MISSING, bytes, count, fixed, percent, range};
use kvferry_results::diagnosis::SlowKind;
use kvferry_results::diagnosis::{Diagnosis, SizeFigures};

/// The table of slow requests keeps this many, the slowest against their usual time.
const MAX_SLOW_ROWS: usize = 20;
const MAX_ID_CHARS: usize = 50;

pub(super) fn all(all: &[Diagnosis]) -> Vec<Table> {
    let quickest = all.iter().map(|series| series.sizes[0].total_s.median).fold(1.0, f64::min);
    let decimals = if quickest < 1e-3 { 3 } else { 2 };
    let ms = |seconds: f64| fixed(seconds * 1e3, decimals);
    let mut tables: Vec<_> = all.iter().map(|series| by_size(series, all.len() > 1, ms)).collect();
    if let Some(last) = tables.last_mut() {
        last.caption = "Queue, wire, completion and GB/s (1e9 bytes a second, on the wire) are \
            medians. Total runs from the receiver asking until it knows that every byte is there."
            .into();
    }
    tables.push(slow_requests(all, ms));
    tables
}

fn by_size(series: &Diagnosis, named: bool, ms: impl Fn(f64) -> String) -> Table {
    let title =
        if named { format!("Time by size: {}", series.name()) } else { "Time by size".into() };
    let header = [
        "tokens",
        "size",
        "after\ncodec",
        "n",
        "queue\nms",
        "wire\nms",
        "completion\nms",
        "total ms\nmedian",
        "total ms\nmean",
        "total ms\np95",
        "total ms\np99",
        "total ms\nmax",
        "GB/s",
        "prefill\nms",
        "first token\nms",
        "transfer's\nshare",
        "slow",
    ];
    Table::new(title, &header).rows(series.sizes.iter().map(|size| {
        vec![
            tokens(size),
            bytes(size.bytes),
            if size.wire_bytes == size.bytes { MISSING.into() } else { bytes(size.wire_bytes) },
            count(size.n),
            ms(size.queue_s),
            ms(size.wire_s),
            ms(size.completion_s),
            ms(size.total_s.median),
            ms(size.total_s.mean),
            ms(size.percentiles_s.p95),
            ms(size.percentiles_s.p99),
            ms(size.total_s.max),
            fixed(size.gb_per_s, 2),
            ms(size.prefill_s),
            ms(size.ttft_s),
            percent(size.total_s.median / size.ttft_s),
            if size.n_slow == 0 { MISSING.into() } else { count(size.n_slow) },
        ]
    }))
}

fn tokens(size: &SizeFigures) -> String {
    let (least, most) = (size.input_tokens as f64, size.input_tokens_max as f64);
    range(least, most, |tokens| fixed(tokens, 0))
}

fn slow_requests(all: &[Diagnosis], ms: impl Fn(f64) -> String) -> Table {
    let mut slow: Vec<_> = all
        .iter()
        .flat_map(|series| series.slow_rows.iter().map(move |row| (series, row)))
        .collect();
    let mut caption = "Row is the index in the file's rows, from 0.".to_owned();
    if slow.len() > MAX_SLOW_ROWS {
        caption += &format!(
            " These are the worst {MAX_SLOW_ROWS} of {}; --json has all.",
            count(slow.len())
        );
        slow.sort_by(|(_, a), (_, b)| {
            (a.usual_total_s / a.total_s).total_cmp(&(b.usual_total_s / b.total_s))
        });
        slow.truncate(MAX_SLOW_ROWS);
    }
    slow.sort_by_key(|(_, slow)| slow.row);
    let header = [
        "kind",
        "request",
        "lost most",
        "row",
        "size",
        "queue\nms",
        "wire\nms",
        "completion\nms",
        "total\nms",
        "usual\nms",
        "GB/s",
    ];
    let rows = slow.iter().map(|(series, slow)| {
        let kind = if slow.kind == SlowKind::ColdStart { "cold start" } else { "stall" };
        vec![
            if all.len() > 1 { format!("{kind} ({})", series.name()) } else { kind.into() },
            slow.req_id.as_ref().map_or(MISSING.into(), |id| ending(id)),
            phases::words(slow.phase).place.into(),
            slow.row.to_string(),
            bytes(slow.bytes),
            ms(slow.queue_s),
            ms(slow.wire_s),
            ms(slow.completion_s),
            ms(slow.total_s),
            ms(slow.usual_total_s),
            fixed(slow.gb_per_s, 2),
        ]
    });
    Table::new("Slow requests", &header).caption(caption).word_columns(3).rows(rows)
}

/// A router puts its addresses first, so it is the end of a long id that tells requests apart.
fn ending(id: &str) -> String {
    match id.char_indices().rev().nth(MAX_ID_CHARS - 1) {
        Some((start, _)) if start > 0 => format!("…{}", &id[start..]),
        _ => id.into(),
    }
}
