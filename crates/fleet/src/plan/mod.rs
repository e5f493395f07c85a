//! What transfers would take, from a model's config, its traffic and a link.

mod advice;
mod codecs;
mod demand;
mod error;
mod link;
mod load;
mod options;
mod simulation;

use kvferry_model::{Cache, Part, Source, Span};
use kvferry_results::plan::{CachePart, CodecPlan, PlanResult, TrafficPlan};
use rayon::prelude::*;

pub use kvferry_model::CacheDtype;
pub use link::Link;

use self::codecs::Coder;
use self::link::nominal_gbit;
use self::load::Scenario;
use crate::traffic::Traffic;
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
        }
        let tokens = self.traffic.lengths.mean(|tokens| tokens as f64).round() as u64;
        let recompute_s = self.prefill_s(&cache, tokens, self.decode.ranks);
        let parts: Vec<_> = cache.parts.iter().map(|part| self.describe(part, tokens)).collect();
        let kinds: Vec<_> =
            parts.iter().map(|it| format!("{} in {} layers", it.name, it.layers)).collect();
        Ok(PlanResult {
            format_version: 1,
            model: self.model.clone(),
            cache: format!("{}, in {}", kinds.join(", "), cache.dtype),
            cache_dtype: cache.dtype.to_string(),
            parts,
            tokens,
            bytes_per_token: cache.bytes_per_token(),
            state_bytes: cache.bytes(0),
            bytes: cache.bytes(tokens),
            link_gb_per_s: self.link.bytes_per_s / 1e9,
            link_fixed_s: self.link.fixed_s,
            requests_per_s: self.traffic.rate,
            prefill_tflops: self.prefill_tflops,
            recompute_s,
            codec_cores: self.cores,
            codecs: coders.iter().map(|it| self.alone(&cache, it, tokens, recompute_s)).collect(),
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
            copies: part.copies(self.decode.ranks),
        }
    }

    fn alone(&self, cache: &Cache, coder: &Coder, tokens: u64, recompute_s: f64) -> CodecPlan {
        let demand = self.demand(cache, coder, tokens);
        let (bytes, coding_s) = (demand.wire_bytes, demand.coding_s[0].max(demand.coding_s[1]));
        let transfer_s = self.link.fixed_s + coding_s.max(bytes / self.link.bytes_per_s);
        let spare_s = recompute_s - self.link.fixed_s;
        let mean_bytes = self.traffic.lengths.mean(|it| self.demand(cache, coder, it).wire_bytes);
        CodecPlan {
            codec: coder.codec.to_string(),
            bytes: bytes.round() as u64,
            transfer_s,
            recompute_is_quicker: recompute_s < transfer_s,
            recompute_below_gbit: (spare_s > coding_s).then(|| nominal_gbit(bytes / spare_s)),
            pays_below_gbit: (coding_s > 0.0).then(|| nominal_gbit(demand.raw_bytes / coding_s)),
            link_for_rate_gbit: nominal_gbit(mean_bytes * self.traffic.rate),
        }
    }

    fn together(&self, cache: &Cache, coders: &[Coder]) -> TrafficPlan {
        let Traffic { ref lengths, rate, requests, seed, prefix_hits } = self.traffic;
        let arrivals = self.traffic.arrivals();
        let options: Vec<_> = (coders.par_iter().flat_map(|coder| [(coder, false), (coder, true)]))
            .map(|(coder, streamed)| {
                (
                    coder.codec.loss_rank(),
                    Scenario::evaluate(self, cache, coder, &arrivals, streamed),
                )
            })
            .collect();
        let prefill_s = lengths.mean(|tokens| self.prefill_s(cache, tokens, self.prefill.ranks));
        let (stalls, measured_requests) = self.link.stalls();
        TrafficPlan {
            shortest_tokens: lengths.shares()[0].0,
            longest_tokens: lengths.longest(),
            requests,
            seed,
            prefix_hits,
            prefill: self.prefill,
            decode: self.decode,
            prefill_load: prefill_s * rate / f64::from(self.prefill.count),
            budget_s: self.budget_s,
            stalls,
            measured_requests,
            recommendation: advice::recommend(&options, nominal_gbit(self.link.bytes_per_s)),
            options: options.into_iter().map(|(_, option)| option).collect(),
        }
    }
}
