//! Requests that arrive on a schedule, and what can be said of them as a whole.

use std::time::Duration;

use kvferry_results::transfer;

use super::error::{Result, require};
use super::limits::{MAX_SENDERS, MAX_TOKENS};
use crate::traffic::{Arrivals, DECODE, PREFILL, Timing};

/// The longest schedule.
pub(super) const MAX_SPAN: Duration = Duration::from_secs(24 * 3600);
/// Fewer requests than this overlap by chance, and show no overload.
const FEWEST_TO_JUDGE: usize = 10;
/// The share of the schedule's length by which an overloaded run outlasts it.
const OVERRUN: f64 = 0.05;

/// Requests from several senders, which do not wait for each other.
#[derive(Debug, Clone)]
pub struct Load {
    /// How many senders share them.
    pub senders: usize,
    /// When they arrive, and from whom. Each moves the tokens that decode lacks.
    pub arrivals: Arrivals,
}

/// One request of a load.
#[derive(Debug, Clone, Copy)]
pub(super) struct ScheduledRequest {
    pub at: Duration,
    pub tokens: u32,
    pub sender: usize,
}

impl Load {
    /// Checks the limits.
    pub(super) fn schedule(&self) -> Result<Vec<ScheduledRequest>> {
        let Arrivals { rate, requests, .. } = &self.arrivals;
        let longest = self.arrivals.token_range().1;
        require(
            (1..=MAX_SENDERS).contains(&self.senders),
            format_args!("a load has 1 to {MAX_SENDERS} senders"),
        )?;
        require(
            requests.len() as f64 / rate <= MAX_SPAN.as_secs_f64(),
            "a load lasts at most a day; raise the rate or ask for fewer requests",
        )?;
        require(
            longest <= MAX_TOKENS.into(),
            format_args!("a request has 1 to {MAX_TOKENS} tokens, not {longest}"),
        )?;
        let due = requests.iter().map(|it| ScheduledRequest {
            at: Duration::from_secs_f64(it.at_s),
            tokens: (it.tokens - it.cached[DECODE]) as u32,
            sender: it.workers[PREFILL] as usize % self.senders,
        });
        Ok(due.collect())
    }

    /// The result's entry and its notes, given the seconds that each request took.
    pub(super) fn describe(
        &self,
        schedule: &[ScheduledRequest],
        took: &[f64],
    ) -> (transfer::Load, Vec<String>) {
        let Self { senders, arrivals: Arrivals { rate, seed, timing, .. } } = *self;
        let requests = schedule.len();
        let first = schedule[0].at.as_secs_f64();
        // `end` is that of all requests so far, and `idle` the last one that found none open.
        let (mut end, mut idle, mut last) = (0.0, 0, 0.0);
        for (index, (due, took)) in schedule.iter().zip(took).enumerate() {
            last = due.at.as_secs_f64() - first;
            idle = if end <= last { index } else { idle };
            end = f64::max(end, last + took);
        }
        let served_rate = requests as f64 / end;
        let overloaded =
            requests >= FEWEST_TO_JUDGE && idle < requests / 2 && end > (1.0 + OVERRUN) * last;
        let pace = match timing {
            Timing::Logged { .. } => format!("in a log's bursts, at {rate:.3}"),
            Timing::Random | Timing::AssumedRate => format!("at {rate}"),
        };
        let mut notes = vec![format!(
            "{requests} requests arrived {pace} a second (seed {seed}), from {senders} sender{}. \
             Each one's time counts from its arrival.",
            if senders == 1 { "" } else { "s" }
        )];
        let hits = 100.0 * self.arrivals.prefix_hits()[DECODE];
        notes.extend(
            (hits > 0.0).then(|| format!("Prefix hits left {hits:.1}% of their tokens out.")),
        );
        notes.extend(overloaded.then(|| {
            format!(
                "Overloaded: only {served_rate:.1} requests were served a second, so the times \
                 grow with the number of requests. Lower the rate to measure a steady state."
            )
        }));
        (transfer::Load { senders: senders as u64, rate, seed, served_rate, overloaded }, notes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Traffic;

    /// Through one server that is busy for this share of the time.
    fn judged(utilisation: f64) -> transfer::Load {
        let arrivals = Traffic::of_mix("16".parse().unwrap(), 100.0).arrivals(2000);
        let load = Load { senders: 1, arrivals };
        let schedule = load.schedule().unwrap();
        let took = schedule.iter().map(|due| due.at.as_secs_f64()).scan(0.0, |free, at| {
            *free = at.max(*free) + utilisation / 100.0;
            Some(*free - at)
        });
        load.describe(&schedule, &Vec::from_iter(took)).0
    }

    #[test]
    fn only_a_queue_that_keeps_growing_is_an_overload() {
        for utilisation in [0.3, 0.85, 0.95, 1.1, 4.0] {
            let load = judged(utilisation);
            assert_eq!(load.overloaded, utilisation > 1.0, "{utilisation}");
            let expected = 100.0 / utilisation.max(1.0);
            assert!((load.served_rate / expected - 1.0).abs() < 0.03, "{load:?}");
        }
    }
}
