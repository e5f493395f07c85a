//! One codec under the traffic, streamed or not: its loads, its tail, and the link that it needs.

use kvferry_model::Cache;
use kvferry_results::percentiles::Percentiles;
use kvferry_results::plan::{CurvePoint, Load, TrafficOption};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::Plan;
use super::codecs::Coder;
use super::compute::Compute;
use super::demand::Demand;
use super::link::nominal_gbit;
use super::simulation::{Batch, Transfer, ends};
use crate::traffic::{Arrival, DECODE, PREFILL};

/// A stream is simulated as this many batches and then its last layer, which decides the wait.
const EARLY_BATCHES: usize = 7;
const CURVE_LOADS: [f64; 9] = [0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95];
/// The smallest link is found to within this factor.
const LINK_PRECISION: f64 = 1.005;
/// No link is this many times faster than the traffic's mean.
const MOST_HEADROOM: f64 = 1e9;

pub(super) struct Scenario<'a> {
    plan: &'a Plan,
    prefill: &'a Compute<'a>,
    transfers: Vec<Transfer>,
    /// For each request the link's fixed cost, and a stall if it draws one.
    delays_s: Vec<f64>,
    /// The share of a cache that is ready only when its prefill ends.
    last_share: f64,
}

/// When things are ready to be sent, at one rate.
struct Timeline {
    batches: Vec<Batch>,
    prefill_ends_s: Vec<f64>,
}

impl<'a> Scenario<'a> {
    pub fn evaluate(
        plan: &'a Plan,
        cache: &Cache,
        coder: &Coder,
        prefill: &'a Compute<'a>,
        streamed: bool,
    ) -> TrafficOption {
        let (arrivals, link) = (&plan.arrivals, &plan.link);
        let mut rng = SmallRng::seed_from_u64(!arrivals.seed);
        let request = |it: &Arrival| {
            let Demand { raw_bytes, wire_bytes, state_bytes, coding_s } =
                plan.demand(cache, coder, it);
            let delay_s = link.delay_s(streamed) + link.draw_stall_s(raw_bytes, &mut rng);
            (Transfer { workers: it.workers, wire_bytes, state_bytes, coding_s }, delay_s)
        };
        let (transfers, delays_s) = arrivals.requests.iter().map(request).unzip();
        let last_share = if streamed { 1.0 / cache.layer_count as f64 } else { 1.0 };
        let this = Self { plan, prefill, transfers, delays_s, last_share };

        let mix = Vec::from_iter(
            arrivals.shares().map(|(it, share)| (plan.demand(cache, coder, &it), share)),
        );
        let per_worker = |work: &dyn Fn(&Demand, usize) -> f64| {
            [PREFILL, DECODE].map(|side| {
                let mean: f64 = mix.iter().map(|(it, share)| share * work(it, side)).sum();
                mean * arrivals.rate / f64::from(plan.workers[side].count)
            })
        };
        let busiest = |[a, b]: [f64; 2]| a.max(b);
        let mut traffic = per_worker(&|it, _| it.wire_bytes);
        if link.is_shared {
            traffic = [traffic[PREFILL] * f64::from(plan.workers[PREFILL].count); 2];
        }
        let load_at = |speed: f64| {
            let own = per_worker(&|it, side| it.coding_s[side].max(it.wire_bytes / speed));
            busiest(own).max(busiest(traffic) / speed)
        };
        let (speed, load) = (link.bytes_per_s, load_at(link.bytes_per_s));

        let timeline = this.timeline(1.0);
        let added_at = |speed| (load_at(speed) < 1.0).then(|| this.added_s(&timeline, speed));
        let added_s = added_at(speed);
        let tail = added_s.clone().map(Percentiles::of);
        let first_token = added_s.and_then(|added_s| prefill.since_arrival(|index| added_s[index]));
        let smallest = plan.budget_s.and_then(|budget| {
            let meets = |added_s: Vec<f64>| Percentiles::of(added_s).p99 <= budget;
            least_speed(busiest(traffic), |speed| added_at(speed).is_some_and(meets))
        });
        drop(timeline);
        let point = |target: f64| {
            let pace = target / load;
            let p99_s = Percentiles::of(this.added_s(&this.timeline(pace), speed)).p99;
            CurvePoint { requests_per_s: arrivals.rate * pace, load: target, p99_s }
        };
        let sides = |[prefill, decode]: [f64; 2]| Load { prefill, decode };
        TrafficOption {
            codec: coder.codec.to_string(),
            streamed,
            estimated: coder.is_estimate,
            load,
            link_load: sides(traffic.map(|bytes| bytes / speed)),
            codec_load: sides(per_worker(&|it, side| it.coding_s[side])),
            overloaded: tail.is_none(),
            p50_s: tail.map(|it| it.p50),
            p99_s: tail.map(|it| it.p99),
            ttft_p50_s: first_token.map(|it| it.p50),
            ttft_p99_s: first_token.map(|it| it.p99),
            meets_budget: plan.budget_s.map(|budget| tail.is_some_and(|it| it.p99 <= budget)),
            smallest_link_gbit: smallest.map(nominal_gbit),
            curve: CURVE_LOADS.map(point).into(),
        }
    }

    /// `pace` multiplies the rate.
    fn timeline(&self, pace: f64) -> Timeline {
        let (last, prefill_ends_s) = (self.last_share, self.prefill.ends_s(pace));
        let (early, share) =
            (if last < 1.0 { EARLY_BATCHES } else { 0 }, (1.0 - last) / EARLY_BATCHES as f64);
        let mut batches = Vec::with_capacity(prefill_ends_s.len() * (early + 1));
        for (request, (&end_s, prefill_s)) in
            (0..).zip(prefill_ends_s.iter().zip(&self.prefill.times_s))
        {
            // Its layers leave one by one, so on average a batch is ready half way through them.
            let done = |index| (index as f64 + 0.5) * share + last / 2.0;
            batches.extend((0..early).map(|index| {
                let ready_s = end_s - (1.0 - done(index)) * prefill_s;
                Batch { request, ready_s, share, is_last: false }
            }));
            batches.push(Batch { request, ready_s: end_s, share: last, is_last: true });
        }
        batches.sort_by(|a, b| a.ready_s.total_cmp(&b.ready_s));
        Timeline { batches, prefill_ends_s }
    }

    /// What each transfer adds after its prefill.
    fn added_s(&self, timeline: &Timeline, bytes_per_s: f64) -> Vec<f64> {
        let ends = ends(&self.transfers, &timeline.batches, bytes_per_s, self.plan.link.is_shared);
        let times = ends.into_iter().zip(&timeline.prefill_ends_s).zip(&self.delays_s);
        times.map(|((end_s, ready_s), delay_s)| (end_s - ready_s).max(0.0) + delay_s).collect()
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
