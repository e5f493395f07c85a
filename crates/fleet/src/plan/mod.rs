//! What transfers would take, from a model's config, its traffic and a link.

mod advice;
mod codecs;
mod compute;
mod demand;
mod error;
mod link;
mod load;
mod options;
mod simulation;

use kvferry_model::{Cache, Part, Source, Span};
use kvferry_results::plan::{
    CachePart, CodecPlan, PlanResult, PrefixCaches, TrafficPlan, WithoutTransfer,
};
use rayon::prelude::*;

pub use kvferry_model::CacheDtype;
pub use link::Link;

use self::codecs::{CALIBRATED_RATIOS, Coder};
use self::compute::Compute;
use self::link::nominal_gbit;
use self::load::Scenario;
use crate::traffic::{Arrival, DECODE, PREFILL, Timing};
pub use error::PlanError;
pub use options::Plan;

impl Plan {
    /// The same plan always gives the same result.
    pub fn run(&self) -> Result<PlanResult, PlanError> {
        let cache = Source::cache_of(&self.model, self.cache_dtype)?;
        let mut coders = Coder::uniform(&cache);
        if let Some(facts) = self.codebook.as_ref().map(|it| it.facts()) {
            let coder = Coder::calibrated(&cache, facts, self.transforms_on_gpu);
            coders.push(coder.ok_or_else(|| PlanError::OtherCodebook(facts.model.clone()))?);
        } else {
            let ranks = self.workers[PREFILL].ranks.max(self.workers[DECODE].ranks);
            coders.extend(Coder::estimated(&cache, ranks, self.transforms_on_gpu));
        }
        let tokens = self.arrivals.mean_tokens.round() as u64;
        let cached = self
            .arrivals
            .prefix_hits()
            .map(|share| ((tokens as f64 * share).round() as u64).min(tokens - 1));
        let mean = Arrival { cached, ..Arrival::of(tokens) };
        let parts: Vec<_> = cache.parts.iter().map(|part| self.describe(part, tokens)).collect();
        let kinds: Vec<_> =
            parts.iter().map(|it| format!("{} in {} layers", it.name, it.layers)).collect();
        Ok(PlanResult {
            format_version: 1,
            model: self.model.clone(),
            cache: format!("{}, in {}", kinds.join(", "), cache.dtype),
            cache_dtype: cache.dtype.to_string(),
            notes: cache.notes.clone(),
            parts,
            tokens,
            bytes_per_token: cache.bytes_per_token(),
            state_bytes: cache.bytes(0),
            bytes: cache.bytes(tokens),
            link_gbit: link::nominal_gbit(self.link.bytes_per_s),
            link_gb_per_s: self.link.bytes_per_s / 1e9,
            link_fixed_s: self.link.delay_s(false),
            link_is_shared: self.link.is_shared,
            round_trip_s: self.link.round_trip_s,
            requests_per_s: self.arrivals.rate,
            prefill_tflops: self.prefill_tflops,
            recompute_s: self.prefill_s(&cache, &mean, DECODE),
            decode_busy: self.decode_busy,
            ttft_without_transfer_s: self.compute_s(&cache, &mean, DECODE),
            codec_cores: self.cores,
            codecs: coders.iter().map(|it| self.alone(&cache, it, &mean)).collect(),
            traffic: self.simulate.then(|| self.together(&cache, &coders)),
        })
    }

    fn describe(&self, part: &Part, tokens: u64) -> CachePart {
        let cells = part.span.cells(tokens, 0);
        let kept = match part.span {
            Span::All | Span::Fixed => String::new(),
            Span::Window(size) => format!(" (window of {size})"),
            Span::Chunk(size) => format!(" (chunks of {size})"),
            Span::Every(ratio) => format!(" (1 token in {ratio})"),
        };
        CachePart {
            name: format!("{}{kept}", part.name),
            layers: part.layers.len(),
            arithmetic: part.arithmetic.clone(),
            tokens: (part.span != Span::Fixed).then_some(cells),
            bytes: (part.unit_bytes() * cells as f64) as u64,
            copies: part.copies(self.workers[DECODE].ranks),
        }
    }

    fn alone(&self, cache: &Cache, coder: &Coder, request: &Arrival) -> CodecPlan {
        let demand = self.demand(cache, coder, request);
        let (bytes, coding_s) = (demand.wire_bytes, demand.coding_s[0].max(demand.coding_s[1]));
        let [prefill_s, local_s] = [PREFILL, DECODE].map(|it| self.compute_s(cache, request, it));
        let transfer_s = self.link.delay_s(false) + coding_s.max(bytes / self.link.bytes_per_s);
        let spare_s = local_s - prefill_s - self.link.delay_s(false);
        let mean_bytes = self.arrivals.mean(|it| self.demand(cache, coder, it).wire_bytes);
        CodecPlan {
            codec: coder.codec.to_string(),
            estimated_ratios: coder.is_estimate.then_some(CALIBRATED_RATIOS),
            bytes: bytes.round() as u64,
            transfer_s,
            ttft_s: prefill_s + transfer_s,
            recompute_is_quicker: local_s < prefill_s + transfer_s,
            recompute_below_gbit: (spare_s > coding_s).then(|| nominal_gbit(bytes / spare_s)),
            pays_below_gbit: (coding_s > 0.0).then(|| nominal_gbit(demand.raw_bytes / coding_s)),
            link_for_rate_gbit: nominal_gbit(mean_bytes * self.arrivals.rate),
        }
    }

    fn together(&self, cache: &Cache, coders: &[Coder]) -> TrafficPlan {
        let [prefill, decode] = [PREFILL, DECODE].map(|side| Compute::new(self, cache, side));
        let options: Vec<_> = (coders.par_iter().flat_map(|coder| [(coder, false), (coder, true)]))
            .map(|(coder, streamed)| {
                let option = Scenario::evaluate(self, cache, coder, &prefill, streamed);
                (coder.codec.loss_rank(), option)
            })
            .collect();
        let local = decode.since_arrival(|_| 0.0);
        let without_transfer = WithoutTransfer {
            load: decode.load,
            overloaded: local.is_none(),
            ttft_p50_s: local.map(|it| it.p50),
            ttft_p99_s: local.map(|it| it.p99),
        };
        let (arrivals, link_gbit) = (&self.arrivals, nominal_gbit(self.link.bytes_per_s));
        let (stalls, measured_requests) = self.link.stalls();
        let (shortest_tokens, longest_tokens) = arrivals.token_range();
        let hits = arrivals.prefix_hits();
        let (log_pace, log_requests) = match arrivals.timing {
            Timing::Logged { pace, cut_from } => (Some(pace), cut_from),
            Timing::Random | Timing::AssumedRate => (None, None),
        };
        TrafficPlan {
            shortest_tokens,
            longest_tokens,
            requests: arrivals.requests.len(),
            seed: arrivals.seed,
            rate_is_assumed: arrivals.timing == Timing::AssumedRate,
            log_pace,
            log_requests,
            prefix_hits: hits[DECODE],
            prefill_prefix_hits: hits[PREFILL],
            prefix_caches: arrivals.servers.map(|it| PrefixCaches {
                prefill_tokens: it.cache_tokens[PREFILL],
                decode_tokens: it.cache_tokens[DECODE],
                sticky: it.sticky,
            }),
            prefill: self.workers[PREFILL],
            decode: self.workers[DECODE],
            prefill_load: prefill.load,
            prefill_wait_p99_s: prefill.since_arrival(|at| -prefill.times_s[at]).map(|it| it.p99),
            prefill_p99_s: prefill.since_arrival(|_| 0.0).map(|it| it.p99),
            budget_s: self.budget_s,
            stalls,
            measured_requests,
            recommendation: advice::recommend(&options, &without_transfer, link_gbit),
            options: options.into_iter().map(|(_, option)| option).collect(),
            without_transfer,
        }
    }
}
