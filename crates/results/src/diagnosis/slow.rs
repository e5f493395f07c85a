//! Finds the requests that took longer than their like: cold starts and stalls.

use crate::transfer::Spread;
use serde::Serialize;

use super::fit::Fit;
use super::request::SlowKind;
use super::{Request, by_size};

/// A slow request takes at least this many times the usual, and loses at least this many seconds.
const SLOW: (f64, f64) = (1.1, 1e-3);
/// A slow request also stands this many median deviations above the usual, so that a noisy link
/// does not report its noise. For normal noise that is about one request in a million.
const DEVIATIONS: f64 = 8.0;
/// A request that is alone at its size is held against the line, which may fit it this loosely.
const ALONE: f64 = 2.0;

/// A slow request, as scripts get it.
#[derive(Serialize)]
pub struct SlowRow {
    /// Its index in the file's `rows`.
    pub row: usize,
    pub kind: SlowKind,
    pub input_tokens: u64,
    pub bytes: f64,
    pub total_s: f64,
    pub usual_total_s: f64,
    pub queue_s: f64,
    pub wire_s: f64,
    pub completion_s: f64,
    pub gb_per_s: f64,
}

impl SlowRow {
    pub(super) fn of(request: &Request) -> Option<Self> {
        Some(Self {
            row: request.row,
            kind: request.slow?,
            input_tokens: request.tokens,
            bytes: request.bytes,
            total_s: request.total_s,
            usual_total_s: request.usual_s,
            queue_s: request.queue_s,
            wire_s: request.wire_s,
            completion_s: request.completion_s,
            gb_per_s: request.speed(),
        })
    }
}

/// Sets `usual_s` and `slow` on `requests`, which are in the order in which they ran.
pub(super) fn mark(requests: &mut [Request]) {
    let groups = by_size(requests);
    let quick: Vec<_> = groups
        .iter()
        .map(|group| (low(group.iter().map(|r| r.bytes)), low(group.iter().map(|r| r.total_s))))
        .collect();
    let line = Fit::through(&quick);
    // Dividing by the line makes requests comparable when one group pools several sizes.
    let expected = |request: &Request| match line {
        Some(line) if request.bytes > 0.0 => line.seconds(request.bytes),
        _ => quick[request.size].1,
    };
    let ratio = |request: &&Request| request.total_s / expected(request);
    let usual_ratios: Vec<_> = groups
        .iter()
        .map(|group| (group.len() > 1).then(|| low(group.iter().map(ratio))))
        .collect();
    // With two requests at a size, nothing tells noise from a stall.
    let deviations = groups.iter().filter(|group| group.len() > 2).flat_map(|group| {
        let middle = Spread::of(group.iter().map(ratio)).median;
        group.iter().map(move |request| (ratio(request) / middle - 1.0).abs())
    });
    let above_noise = 1.0 + DEVIATIONS * Spread::of(deviations).median;

    for (order, request) in requests.iter_mut().enumerate() {
        let usual_ratio = usual_ratios[request.size];
        request.usual_s = expected(request) * usual_ratio.unwrap_or(1.0);
        let least = if usual_ratio.is_some() { above_noise } else { ALONE };
        let is_slow =
            request.total_s > request.usual_s * SLOW.0.max(least) && request.lost_s() > SLOW.1;
        request.slow =
            is_slow.then_some(if order == 0 { SlowKind::ColdStart } else { SlowKind::Stall });
    }
}

/// The 20th percentile, rounded down. Unlike the median, it holds when most requests stall.
fn low(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let rank = (values.len() - 1) / 5;
    *values.select_nth_unstable_by(rank, f64::total_cmp).1
}
