//! One codec under the traffic, streamed or not: its loads, its tail, and the link that it needs.

use kvferry_model::Cache;
use kvferry_results::percentiles::Percentiles;
use kvferry_results::plan::{CurvePoint, Load, TrafficOption};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::Plan;
use super::codecs::Coder;
use super::demand::Demand;
use super::link::nominal_gbit;
use super::simulation::{Batch, ends};
use crate::traffic::Arrival;

/// A stream is simulated as this many batches and then its last layer, which decides the wait.
const EARLY_BATCHES: usize = 7;
const CURVE_LOADS: [f64; 9] = [0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95];
/// The smallest link is found to within this factor.
const LINK_PRECISION: f64 = 1.005;
/// No link is this many times faster than the traffic's mean.
const MOST_HEADROOM: f64 = 1e9;

struct Request {
    arrival: Arrival,
    demand: Demand,
    prefill_s: f64,
    /// The link's fixed cost, and a stall if it draws one.
    delay_s: f64,
}

pub(super) struct Scenario<'a> {
    plan: &'a Plan,
    requests: Vec<Request>,
    layers: usize,
    streamed: bool,
}

impl<'a> Scenario<'a> {
    pub fn evaluate(
        plan: &'a Plan,
        cache: &Cache,
        coder: &Coder,
        arrivals: &[Arrival],
        streamed: bool,
    ) -> TrafficOption {
        let mut rng = SmallRng::seed_from_u64(!plan.traffic.seed);
        let request = |&arrival: &Arrival| {
            let demand = plan.demand(cache, coder, arrival.tokens);
            let delay_s = plan.link.fixed_s + plan.link.draw_stall_s(demand.raw_bytes, &mut rng);
            let prefill_s = plan.prefill_s(cache, arrival.tokens, plan.prefill.ranks);
            Request { arrival, demand, prefill_s, delay_s }
        };
        let requests = arrivals.iter().map(request).collect();
        let this = Self { plan, requests, layers: cache.layer_count, streamed };

        // From the mix itself, so that a rare length counts even if it was not drawn.
        let shares = plan.traffic.lengths.shares().iter();
        let mix: Vec<_> =
            shares.map(|&(tokens, share)| (plan.demand(cache, coder, tokens), share)).collect();
        let per_worker = |work: &dyn Fn(&Demand, usize) -> f64| {
            [(0, plan.prefill), (1, plan.decode)].map(|(side, workers)| {
                let mean: f64 = mix.iter().map(|(it, share)| share * work(it, side)).sum();
                mean * plan.traffic.rate / f64::from(workers.count)
            })
        };
        let busiest = |[a, b]: [f64; 2]| a.max(b);
        let load_at = |speed: f64| {
            busiest(per_worker(&|it, side| it.coding_s[side].max(it.wire_bytes / speed)))
        };
        let (speed, traffic) = (plan.link.bytes_per_s, per_worker(&|it, _| it.wire_bytes));
        let load = load_at(speed);

        let batches = this.batches(1.0);
        let tail_at = |speed| (load_at(speed) < 1.0).then(|| this.tail(&batches, 1.0, speed));
        let tail = tail_at(speed);
        let smallest = plan.budget_s.and_then(|budget| {
            least_speed(busiest(traffic), |speed| tail_at(speed).is_some_and(|it| it.p99 <= budget))
        });
        let point = |target: f64| {
            let pace = target / load;
            let p99_s = this.tail(&this.batches(pace), pace, speed).p99;
            CurvePoint { requests_per_s: plan.traffic.rate * pace, load: target, p99_s }
        };
        let sides = |[prefill, decode]: [f64; 2]| Load { prefill, decode };
        TrafficOption {
            codec: coder.codec.to_string(),
            streamed,
            load,
            link_load: sides(traffic.map(|bytes| bytes / speed)),
            codec_load: sides(per_worker(&|it, side| it.coding_s[side])),
            overloaded: tail.is_none(),
            p50_s: tail.map(|it| it.p50),
            p99_s: tail.map(|it| it.p99),
            meets_budget: plan.budget_s.map(|budget| tail.is_some_and(|it| it.p99 <= budget)),
            smallest_link_gbit: smallest.map(nominal_gbit),
            curve: CURVE_LOADS.map(point).into(),
        }
    }

    /// A request arrives when its prefill ends. `pace` multiplies the rate.
    fn batches(&self, pace: f64) -> Vec<Batch> {
        let last = if self.streamed { 1.0 / self.layers as f64 } else { 1.0 };
        let early = if last < 1.0 { EARLY_BATCHES } else { 0 };
        let mut batches = Vec::with_capacity(self.requests.len() * (early + 1));
        for (request, Request { arrival, demand, prefill_s, .. }) in
            self.requests.iter().enumerate()
        {
            let batch = |done: f64, share: f64, state: f64| Batch {
                request,
                ready_s: arrival.at_s / pace - (1.0 - done) * prefill_s,
                workers: [
                    arrival.sender % self.plan.prefill.count,
                    arrival.receiver % self.plan.decode.count,
                ],
                wire_bytes: share * (demand.wire_bytes - demand.state_bytes) + state,
                coding_s: demand.coding_s.map(|whole| share * whole),
            };
            // Its layers leave one by one, so on average a batch is ready half way through them.
            let share = (1.0 - last) / EARLY_BATCHES as f64;
            batches.extend(
                (0..early)
                    .map(|index| batch((index as f64 + 0.5) * share + last / 2.0, share, 0.0)),
            );
            batches.push(batch(1.0, last, demand.state_bytes));
        }
        batches.sort_by(|a, b| a.ready_s.total_cmp(&b.ready_s));
        batches
    }

    fn tail(&self, batches: &[Batch], pace: f64, bytes_per_s: f64) -> Percentiles {
        let ends = ends(batches, self.requests.len(), bytes_per_s).into_iter().zip(&self.requests);
        Percentiles::of(
            ends.map(|(end_s, it)| (end_s - it.arrival.at_s / pace).max(0.0) + it.delay_s),
        )
    }
}

/// The least speed above `mean` that is `enough`, if any is.
fn least_speed(mean: f64, enough: impl Fn(f64) -> bool) -> Option<f64> {
    let (mut low, mut high) = (mean, mean * MOST_HEADROOM);
    enough(high).then(|| {
        while high > low * LINK_PRECISION {
            let middle = (low * high).sqrt();
            *(if enough(middle) { &mut high } else { &mut low }) = middle;
        }
        high
    })
}
