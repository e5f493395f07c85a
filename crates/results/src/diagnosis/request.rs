//! One timed row, as the diagnosis sees it.

use serde::Serialize;

/// One timed row. A time that the file does not reveal is NaN.
pub struct Request {
    /// Its index in the file's `rows`.
    pub row: usize,
    /// Its index in [`Diagnosis::sizes`].
    pub size: usize,
    pub tokens: u64,
    pub bytes: f64,
    pub wire_bytes: f64,
    pub total_s: f64,
    pub queue_s: f64,
    pub wire_s: f64,
    pub completion_s: f64,
    /// From a connector: for how much of its time prefill was still running.
    pub hidden_s: f64,
    /// Through servers.
    pub prefill_s: f64,
    pub ttft_s: f64,
    /// What its bytes usually take.
    pub usual_s: f64,
    pub slow: Option<SlowKind>,
}

impl Request {
    pub fn speed(&self) -> f64 {
        self.bytes / self.wire_s / 1e9
    }

    pub fn lost_s(&self) -> f64 {
        self.total_s - self.usual_s
    }

    pub fn overhead_s(&self) -> f64 {
        (self.total_s - self.wire_s).max(0.0)
    }

    /// The phases that it has add up to its total. Time in which prefill still ran is prefill's,
    /// whatever the transfer did meanwhile, since the transfer could not end before it.
    pub fn seconds_in(&self, phase: Phase) -> f64 {
        let after_prefill = |start: f64, length: f64| match self.hidden_s - start {
            hidden if hidden > 0.0 => (length - hidden).max(0.0),
            _ => length,
        };
        match (phase, self.queue_s.is_nan()) {
            (Phase::Prefill, false) => self.hidden_s,
            (Phase::Queue, false) => after_prefill(0.0, self.queue_s),
            (Phase::Wire, _) => after_prefill(self.queue_s, self.wire_s),
            (Phase::Completion, false) => {
                after_prefill(self.queue_s + self.wire_s, self.completion_s)
            }
            (Phase::OffWire, true) => self.overhead_s(),
            _ => f64::NAN,
        }
    }
}

/// The requests of each size, smallest first.
pub(super) fn by_size<'a>(
    requests: impl IntoIterator<Item = &'a Request>,
) -> Vec<Vec<&'a Request>> {
    let mut groups = Vec::new();
    for request in requests {
        groups.resize(groups.len().max(request.size + 1), Vec::new());
        groups[request.size].push(request);
    }
    groups
}

/// A part of a request's time.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Prefill,
    Queue,
    /// Queue and completion together, where a row cannot tell them apart.
    OffWire,
    Wire,
    Completion,
}

impl Phase {
    pub const ALL: [Self; 5] =
        [Self::Prefill, Self::Queue, Self::OffWire, Self::Wire, Self::Completion];
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SlowKind {
    ColdStart,
    Stall,
}
