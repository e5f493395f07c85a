//! Splits the time off the wire into queue (before sending) and completion (after it).
//!
//! The gap between a row's two timestamps is its queue time plus the offset between two clocks.
//! Queue time lies between zero and the row's overhead, which one clock measured, so each row
//! confines the offset to an interval, and rows together confine it closely.

use crate::transfer::{Spread, TransferRow};
use serde::Serialize;

/// Wall-clock stamps and stopwatch readings are not taken at quite the same instant.
const STAMP_JITTER_S: f64 = 1e-4;

/// The sender's clock less the receiver's, as inferred from rows that do not state it.
#[derive(Clone, Copy, Serialize)]
pub struct ClockOffset {
    /// The offset, or its lowest and highest value if the clocks drifted apart.
    pub min_s: f64,
    pub max_s: f64,
    /// How far a typical row's offset, and so its queue time, may be from the truth.
    pub uncertainty_s: f64,
}

/// Each row's queue time, NaN where it cannot be told, and the offset that was taken out.
pub(super) fn queues<'a>(
    rows: impl Iterator<Item = &'a TransferRow>,
) -> (Vec<f64>, Option<ClockOffset>) {
    let mut queues = Vec::new();
    let mut stretches: Vec<OffsetRun> = Vec::new();
    for (index, row) in rows.enumerate() {
        let gap = row.send_t_start_unix.zip(row.rx_t_start_unix).map(|(send, ask)| send - ask);
        let overhead = overhead(row);
        queues.push(match (row.queue_s, gap.filter(|gap| gap.is_finite()), row.clock_offset_s) {
            (Some(queue), ..) => queue.max(0.0),
            (None, Some(gap), Some(offset)) => (gap - offset).clamp(0.0, overhead),
            (None, Some(gap), None) => {
                let alone = OffsetRun {
                    low: gap - overhead,
                    high: gap,
                    rows: vec![(index, gap, overhead)],
                };
                if !stretches.last_mut().is_some_and(|stretch| stretch.absorb(&alone)) {
                    stretches.push(alone);
                }
                f64::NAN
            }
            (None, None, _) => f64::NAN,
        });
    }
    for stretch in &stretches {
        for &(index, gap, overhead) in &stretch.rows {
            queues[index] = (gap - stretch.offset()).clamp(0.0, overhead);
        }
    }
    let per_row = |figure: fn(&OffsetRun) -> f64| {
        Spread::of(stretches.iter().flat_map(|s| std::iter::repeat_n(figure(s), s.rows.len())))
    };
    let offsets = per_row(OffsetRun::offset);
    // A few odd rows on one host are no reason to speak of two clocks.
    let offset = (offsets.median.abs() > 0.0).then(|| ClockOffset {
        min_s: offsets.min,
        max_s: offsets.max,
        uncertainty_s: per_row(|stretch| (stretch.high - stretch.low).abs() / 2.0).median,
    });
    (queues, offset)
}

/// What is left of a row's time after queue and wire.
pub(super) fn completion(row: &TransferRow, queue_s: f64) -> f64 {
    let rest = row.completion_s.unwrap_or(overhead(row) - queue_s);
    // Not `max`, which would turn an unknown time into zero.
    if rest < 0.0 { 0.0 } else { rest }
}

fn overhead(row: &TransferRow) -> f64 {
    (row.rx_total_s - row.pure_transfer_s).max(0.0)
}

/// Consecutive rows that one offset explains. Drift or a clock step starts a new stretch.
struct OffsetRun {
    low: f64,
    high: f64,
    /// Each row's index, gap and overhead.
    rows: Vec<(usize, f64, f64)>,
}

impl OffsetRun {
    fn absorb(&mut self, next: &Self) -> bool {
        let (low, high) = (self.low.max(next.low), self.high.min(next.high));
        let agrees = low <= high + STAMP_JITTER_S;
        if agrees {
            (self.low, self.high) = (low, high);
            self.rows.extend(&next.rows);
        }
        agrees
    }

    /// Zero if the rows allow it, and otherwise the middle of what they allow.
    fn offset(&self) -> f64 {
        let allows_zero = self.low <= STAMP_JITTER_S && self.high >= -STAMP_JITTER_S;
        if allows_zero { 0.0 } else { self.low.midpoint(self.high) }
    }
}
