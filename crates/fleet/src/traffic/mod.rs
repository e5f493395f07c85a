//! Seeded arrivals, which `plan` simulates and `bench` sends.

mod lengths;
mod log;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

pub use lengths::Lengths;
pub use log::LogError;

/// Requests that arrive independently of each other.
#[derive(Debug, Clone)]
pub struct Traffic {
    /// How long their prompts are.
    pub lengths: Lengths,
    /// Requests a second.
    pub rate: f64,
    /// How many there are.
    pub requests: usize,
    /// Chooses their times, order and workers.
    pub seed: u64,
    /// The share of each prompt that the decode worker already holds, below 1.
    pub prefix_hits: f64,
}

/// One request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Arrival {
    /// Seconds from the start.
    pub at_s: f64,
    /// Tokens in its prompt.
    pub tokens: u64,
    /// The first so many need not be sent.
    pub cached: u64,
    /// Random: its prefill worker is this modulo their number.
    pub sender: u32,
    /// Likewise for its decode worker.
    pub receiver: u32,
}

impl Traffic {
    /// A Poisson process in order of time. The rate and the mix are met exactly, and not only on
    /// average, because near a full link a percent more load moves the tail by a tenth.
    pub fn arrivals(&self) -> Vec<Arrival> {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let mut lengths = self.lengths.evenly(self.requests);
        lengths.shuffle(&mut rng);
        let span_s = self.requests as f64 / self.rate;
        let arrival = |tokens| Arrival {
            at_s: span_s * rng.random::<f64>(),
            tokens,
            cached: self.cached(tokens),
            sender: rng.random(),
            receiver: rng.random(),
        };
        let mut arrivals: Vec<_> = lengths.into_iter().map(arrival).collect();
        arrivals.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
        arrivals
    }

    /// The tokens of a prompt that the decode worker already holds.
    pub fn cached(&self, tokens: u64) -> u64 {
        (tokens as f64 * self.prefix_hits) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_keep_the_mix_and_the_rate_with_exponential_gaps() {
        let lengths = "512:0.7,4096:0.3".parse().unwrap();
        let traffic = Traffic { lengths, rate: 50.0, requests: 10_000, seed: 1, prefix_hits: 0.25 };
        let arrivals = traffic.arrivals();
        assert_eq!(arrivals, traffic.arrivals());
        assert_ne!(arrivals, Traffic { seed: 2, ..traffic }.arrivals());
        assert_eq!(arrivals.iter().filter(|it| (it.tokens, it.cached) == (512, 128)).count(), 7000);
        assert!((199.0..200.0).contains(&arrivals[9999].at_s));
        // A gap is above its mean once in e times.
        let long = arrivals.windows(2).filter(|pair| pair[1].at_s - pair[0].at_s > 0.02).count();
        assert!((3550..3800).contains(&long), "{long}");
    }
}
