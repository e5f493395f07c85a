//! The usual time, against which every finding judges a request.

use super::curve::Curve;
use super::request::{Phase, Request, by_size};

/// The median time of the requests that were not slow, by their bytes.
pub struct Usual {
    pub total: Curve,
    phases: [Curve; Phase::ALL.len()],
}

impl Usual {
    pub(super) fn of(requests: &[Request]) -> Self {
        let sound = by_size(requests.iter().filter(|request| request.slow.is_none()));
        Self {
            total: Curve::median(&sound, |request| request.total_s),
            phases: Phase::ALL.map(|phase| Curve::median(&sound, |it| it.seconds_in(phase))),
        }
    }

    /// NaN for a phase that the rows lack.
    pub fn seconds_in(&self, phase: Phase, bytes: f64) -> f64 {
        self.phases[phase as usize].seconds(bytes)
    }

    /// The seconds that `requests` spent in each phase beyond its usual time, most first.
    pub fn losses<'a>(
        &self,
        requests: impl IntoIterator<Item = &'a Request> + Clone,
    ) -> [(Phase, f64); Phase::ALL.len()] {
        let mut losses = Phase::ALL.map(|phase| {
            let lost = |it: &Request| it.seconds_in(phase) - self.seconds_in(phase, it.bytes);
            (phase, requests.clone().into_iter().map(|it| lost(it).max(0.0)).sum::<f64>())
        });
        losses.sort_by(|a, b| b.1.total_cmp(&a.1));
        losses
    }
}
