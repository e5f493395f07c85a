//! When one side's workers have computed the prompts, if each takes its own in turn.

use kvferry_model::Cache;
use kvferry_results::percentiles::Percentiles;

use super::Plan;
use crate::traffic::Arrival;

pub(super) struct Compute<'a> {
    requests: &'a [Arrival],
    side: usize,
    workers: usize,
    /// What each request takes once it has its worker.
    pub times_s: Vec<f64>,
    /// The share of its time for which a worker computes, on average.
    pub load: f64,
}

impl<'a> Compute<'a> {
    pub fn new(plan: &'a Plan, cache: &Cache, side: usize) -> Self {
        let (arrivals, workers) = (&plan.arrivals, plan.workers[side].count);
        let time_s = |request: &Arrival| plan.compute_s(cache, request, side);
        Self {
            requests: &arrivals.requests,
            side,
            workers: workers as usize,
            times_s: arrivals.requests.iter().map(time_s).collect(),
            load: arrivals.mean(time_s) * arrivals.rate / f64::from(workers),
        }
    }

    /// When each prompt is done, with the rate multiplied by `pace`. Workers that cannot keep up
    /// would shield the link from the traffic, so then prompts are done as they arrive.
    pub fn ends_s(&self, pace: f64) -> Vec<f64> {
        let mut free_s = vec![0.0; self.workers];
        let end_s = |(request, time_s): (&Arrival, &f64)| {
            let (at_s, free_s) =
                (request.at_s / pace, &mut free_s[request.workers[self.side] as usize]);
            *free_s = at_s.max(*free_s) + time_s;
            if self.load * pace < 1.0 { *free_s } else { at_s }
        };
        self.requests.iter().zip(&self.times_s).map(end_s).collect()
    }

    /// The time from each arrival until its prompt is done, and then `more_s` for the request with
    /// that index. `None` if the workers cannot keep up.
    pub fn since_arrival(&self, more_s: impl Fn(usize) -> f64) -> Option<Percentiles> {
        let ends = self.ends_s(1.0).into_iter().zip(self.requests).enumerate();
        let times = ends.map(|(index, (end_s, it))| (end_s - it.at_s + more_s(index)).max(0.0));
        (self.load < 1.0).then(|| Percentiles::of(times))
    }
}
