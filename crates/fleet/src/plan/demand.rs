//! What one prompt asks of the link, of the codec's cores and of a worker's GPUs.

use kvferry_model::{Cache, Span};

use super::Plan;
use super::codecs::Coder;
use crate::traffic::{Arrival, DECODE};

pub(super) struct Demand {
    /// Before the codec.
    pub raw_bytes: f64,
    pub wire_bytes: f64,
    /// Those of `wire_bytes` that are recurrent state, which is final only when prefill ends.
    pub state_bytes: f64,
    /// On a prefill worker, and on a decode worker.
    pub coding_s: [f64; 2],
}

impl Plan {
    /// Of the tokens that decode lacks.
    pub(super) fn demand(&self, cache: &Cache, coder: &Coder, request: &Arrival) -> Demand {
        let (mut raw_bytes, mut wire_bytes, mut state_bytes, mut coded) = (0.0, 0.0, 0.0, 0.0);
        for (part, ratio) in cache.parts.iter().zip(&coder.ratios) {
            let cells = part.span.cells(request.tokens, request.cached[DECODE]) as f64;
            let bytes = cells * part.unit_bytes() * part.copies(self.workers[DECODE].ranks);
            raw_bytes += bytes;
            wire_bytes += bytes / ratio.unwrap_or(1.0);
            coded += if ratio.is_some() { bytes } else { 0.0 };
            state_bytes += if part.span == Span::Fixed { bytes } else { 0.0 };
        }
        let coding_s = self.workers.map(|side| {
            coded / (coder.bytes_per_s * f64::from(self.cores) * f64::from(side.ranks))
        });
        Demand { raw_bytes, wire_bytes, state_bytes, coding_s }
    }

    /// Of the tokens that a side lacks, on a worker that does nothing else.
    pub(super) fn prefill_s(&self, cache: &Cache, request: &Arrival, side: usize) -> f64 {
        let flops = cache.prefill_flops(request.tokens) - cache.prefill_flops(request.cached[side]);
        flops / (self.prefill_tflops * 1e12 * f64::from(self.workers[side].ranks))
    }

    /// The same on a worker that goes on with its own job, which for decode is to decode.
    pub(super) fn compute_s(&self, cache: &Cache, request: &Arrival, side: usize) -> f64 {
        let free = if side == DECODE { 1.0 - self.decode_busy } else { 1.0 };
        self.prefill_s(cache, request, side) / free
    }
}
