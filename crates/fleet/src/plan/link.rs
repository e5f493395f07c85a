//! A link, from its nominal speed or from measured transfers.

use std::path::Path;

use kvferry_results::diagnosis::{Diagnosis, Request, SlowKind};
use kvferry_results::transfer::split_into_series;
use kvferry_results::{Content, Document};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::PlanError;
use kvferry_host as host;

/// The payload's share of a TCP link with 1,500-byte frames.
const GOODPUT: f64 = 1448.0 / 1514.0;

/// What a request costs on a link.
#[derive(Debug, Clone)]
pub struct Link {
    pub(super) fixed_s: f64,
    pub(super) bytes_per_s: f64,
    /// Besides `fixed_s`.
    pub round_trip_s: f64,
    /// Whether all workers share it. Otherwise each has one like it.
    pub is_shared: bool,
    /// Each measured size in bytes, with the seconds that each of its requests lost in a stall.
    losses: Vec<(f64, Vec<f64>)>,
}

impl Link {
    /// A link of this nominal speed.
    pub fn rated(gigabits_per_s: f64) -> Self {
        let bytes_per_s = gigabits_per_s * 1e9 / 8.0 * GOODPUT;
        Self { fixed_s: 0.0, bytes_per_s, round_trip_s: 0.0, is_shared: false, losses: Vec::new() }
    }

    /// The link on which a transfer file was measured.
    pub fn measured(path: &Path) -> Result<Self, PlanError> {
        let document =
            Document::read_within(path, &mut host::available_bytes().unwrap_or(u64::MAX))?;
        let link = match &document.content {
            Content::Transfer(result) if result.load.is_none() => {
                let mut series = split_into_series(&result.rows);
                series.retain(|it| it.key.codec.is_none_or(|codec| codec == "raw"));
                series.first().filter(|_| series.len() == 1).map(|it| Self::of(&Diagnosis::new(it)))
            }
            _ => None,
        };
        link.filter(|it| it.bytes_per_s.is_normal()).ok_or(PlanError::NoLink(document.name))
    }

    fn of(series: &Diagnosis) -> Self {
        let largest = &series.sizes[series.sizes.len() - 1];
        let alone = (0.0, largest.bytes / largest.total_s.median);
        let (fixed_s, bytes_per_s) = series.fit.map_or(alone, |it| (it.fixed_s, it.gb_per_s * 1e9));
        let lost = |it: &Request| if it.slow == Some(SlowKind::Stall) { it.lost_s() } else { 0.0 };
        let mut losses: Vec<_> = series.sizes.iter().map(|size| (size.bytes, Vec::new())).collect();
        series.requests.iter().for_each(|request| losses[request.size].1.push(lost(request)));
        Self { fixed_s, bytes_per_s, losses, ..Self::rated(0.0) }
    }

    /// What a request takes besides its bytes. The receiver asks for them, and under streaming it
    /// must first hear that they are ready.
    pub(super) fn delay_s(&self, streamed: bool) -> f64 {
        self.fixed_s + self.round_trip_s * if streamed { 1.5 } else { 1.0 }
    }

    /// How many measured requests stalled, and how many there were.
    pub(super) fn stalls(&self) -> (usize, usize) {
        let losses = || self.losses.iter().flat_map(|(_, losses)| losses);
        (losses().filter(|&&lost| lost > 0.0).count(), losses().count())
    }

    /// What a measured request of the nearest size lost.
    pub(super) fn draw_stall_s(&self, bytes: f64, rng: &mut impl Rng) -> f64 {
        let distance = |size: f64| (size / bytes).ln().abs();
        let nearest = self.losses.iter().min_by(|a, b| distance(a.0).total_cmp(&distance(b.0)));
        nearest.and_then(|(_, losses)| losses.choose(rng).copied()).unwrap_or(0.0)
    }
}

/// The nominal speed of the link that carries this payload.
pub(super) fn nominal_gbit(bytes_per_s: f64) -> f64 {
    bytes_per_s * 8.0 / 1e9 / GOODPUT
}
