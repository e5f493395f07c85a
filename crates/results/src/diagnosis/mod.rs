//! What the rows of one series say about their link: its fit, its plateau and its slow requests.
//! `docs/report.md` states each rule.

#![allow(missing_docs)]

mod curve;
mod fit;
mod phases;
mod request;
mod sizes;
mod slow;
mod usual;

use crate::percentiles::Percentiles;
use crate::transfer::{Series, SeriesKey, Spread, TransferRow};
use serde::Serialize;

pub use curve::{Curve, deviations};
pub use fit::{Fit, Plateau};
pub use phases::ClockOffset;
use request::by_size;
pub use request::{Phase, Request, SlowKind};
pub use sizes::like_sizes;
pub use slow::SlowRow;
pub use usual::Usual;

#[derive(Serialize)]
pub struct Diagnosis<'a> {
    #[serde(flatten)]
    pub key: SeriesKey<'a>,
    pub fit: Option<Fit>,
    pub plateau: Option<Plateau>,
    pub clock_offset: Option<ClockOffset>,
    /// Of all sizes together.
    pub percentiles_s: Percentiles,
    /// Smallest first; never empty.
    pub sizes: Vec<SizeFigures>,
    /// In the order in which they ran.
    pub slow_rows: Vec<SlowRow>,
    /// In the order in which they ran.
    #[serde(skip)]
    pub requests: Vec<Request>,
    #[serde(skip)]
    pub usual: Usual,
}

/// The requests of like size. Single figures are medians.
#[derive(Serialize)]
pub struct SizeFigures {
    pub input_tokens: u64,
    /// Differs from `input_tokens` where sizes are pooled.
    pub input_tokens_max: u64,
    pub bytes: f64,
    /// After the codec.
    pub wire_bytes: f64,
    pub n: usize,
    pub n_slow: usize,
    pub total_s: Spread,
    pub percentiles_s: Percentiles,
    pub queue_s: f64,
    pub wire_s: f64,
    pub completion_s: f64,
    pub overhead_s: f64,
    pub gb_per_s: f64,
    /// Through servers; otherwise NaN.
    pub prefill_s: f64,
    pub ttft_s: f64,
    /// Without the slow requests.
    pub usual_total_s: f64,
    pub usual_gb_per_s: f64,
}

impl<'a> Diagnosis<'a> {
    /// For requests that had the link to themselves.
    pub fn new(series: &Series<'a>) -> Self {
        Self::of(series, false)
    }

    /// Under load, a request that waits for others has not stalled, and times give no fit.
    pub fn of(series: &Series<'a>, under_load: bool) -> Self {
        let mut rows: Vec<_> = series.sizes.iter().flat_map(|size| &size.rows).copied().collect();
        // A stable sort: rows keep the file's order unless all of them say when they began.
        rows.sort_by_key(|&(index, ..)| index);
        if rows.iter().all(|(.., row)| row.rx_t_start_unix.is_some()) {
            let began = |row: &TransferRow| row.rx_t_start_unix.unwrap_or(0.0);
            rows.sort_by(|a, b| began(a.1).total_cmp(&began(b.1)));
        }

        let (queues, clock_offset) = phases::queues(rows.iter().map(|&(.., row)| row));
        let sizes = like_sizes(rows.iter().map(|(_, row)| row.total_bytes));
        let mut requests: Vec<_> = (rows.iter().zip(sizes).zip(queues))
            .map(|((&(index, row), size), queue_s)| Request {
                row: index,
                size,
                tokens: row.input_tokens_est,
                bytes: row.total_bytes as f64,
                wire_bytes: row.wire_bytes.map_or(f64::NAN, |bytes| bytes as f64),
                total_s: row.rx_total_s,
                queue_s,
                wire_s: row.pure_transfer_s,
                completion_s: phases::completion(row, queue_s),
                hidden_s: row.hidden_s.map_or(f64::NAN, |hidden| hidden.max(0.0)),
                prefill_s: row.prefill_s.unwrap_or(f64::NAN),
                ttft_s: row.ttft_s.unwrap_or(f64::NAN),
                usual_s: row.rx_total_s,
                slow: None,
            })
            .collect();
        if !under_load {
            slow::mark(&mut requests);
        }
        let usual = Usual::of(&requests);
        for request in &mut requests {
            request.usual_s = usual.total.seconds(request.bytes);
            request.slow =
                request.slow.filter(|_| slow::is_a_loss(request.lost_s(), request.usual_s));
        }

        let sizes: Vec<_> =
            by_size(&requests).iter().map(|group| SizeFigures::of(group, &usual)).collect();
        let points = |figure: fn(&SizeFigures) -> f64| -> Vec<_> {
            let points = sizes.iter().map(|size| (size.bytes, figure(size)));
            points.filter(|(_, figure)| figure.is_finite() && !under_load).collect()
        };
        let slow_row = |(request, &(_, row))| SlowRow::of(request, row, &usual);
        Self {
            key: series.key,
            fit: Fit::through(&points(|size| size.usual_total_s)),
            plateau: Plateau::of(&points(|size| size.usual_gb_per_s)),
            clock_offset,
            percentiles_s: Percentiles::where_supported(requests.iter().map(|r| r.total_s)),
            slow_rows: requests.iter().zip(&rows).filter_map(slow_row).collect(),
            sizes,
            requests,
            usual,
        }
    }

    /// A name that is never empty.
    pub fn name(&self) -> String {
        Some(self.key.label()).filter(|label| !label.is_empty()).unwrap_or("requests".into())
    }

    /// The plateau, or the speed at the largest size if there is none.
    pub fn top_speed(&self) -> f64 {
        self.plateau.map_or(self.sizes[self.sizes.len() - 1].gb_per_s, |plateau| plateau.gb_per_s)
    }

    pub fn stalls(&self) -> impl Iterator<Item = &Request> + Clone {
        self.requests.iter().filter(|request| request.slow == Some(SlowKind::Stall))
    }
}

impl SizeFigures {
    fn of(group: &[&Request], usual: &Usual) -> Self {
        let spread = |figure: fn(&Request) -> f64| Spread::of(group.iter().map(|r| figure(r)));
        let sound = group.iter().filter(|request| request.slow.is_none());
        let bytes = spread(|r| r.bytes).median;
        let tokens = group.iter().map(|request| request.tokens);
        Self {
            input_tokens: tokens.clone().min().unwrap_or(0),
            input_tokens_max: tokens.max().unwrap_or(0),
            bytes,
            wire_bytes: spread(|r| r.wire_bytes).median,
            n: group.len(),
            n_slow: group.iter().filter(|request| request.slow.is_some()).count(),
            total_s: spread(|r| r.total_s),
            percentiles_s: Percentiles::where_supported(group.iter().map(|r| r.total_s)),
            queue_s: spread(|r| r.queue_s).median,
            wire_s: spread(|r| r.wire_s).median,
            completion_s: spread(|r| r.completion_s).median,
            overhead_s: spread(Request::overhead_s).median,
            gb_per_s: spread(Request::speed).median,
            prefill_s: spread(|r| r.prefill_s).median,
            ttft_s: spread(|r| r.ttft_s).median,
            usual_total_s: usual.total.seconds(bytes),
            usual_gb_per_s: Spread::of(sound.map(|request| request.speed())).median,
        }
    }
}
