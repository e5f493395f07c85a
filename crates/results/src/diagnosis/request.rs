//! One timed row, as the diagnosis sees it.

use serde::Serialize;

/// One timed row. A phase that the file does not reveal is NaN.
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
    /// Through vLLM; otherwise NaN.
    pub prefill_s: f64,
    pub ttft_s: f64,
    /// What a request like it takes when all goes well.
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
}

/// The requests of each size, smallest first.
pub(super) fn by_size(requests: &[Request]) -> Vec<Vec<&Request>> {
    let sizes = requests.iter().map(|request| request.size + 1).max().unwrap_or(0);
    let mut groups = vec![Vec::new(); sizes];
    requests.iter().for_each(|request| groups[request.size].push(request));
    groups
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SlowKind {
    ColdStart,
    Stall,
}
