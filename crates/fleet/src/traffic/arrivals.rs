//! Requests with their times, their workers and their prefix hits.

use super::prefix::Servers;

/// The index of the side that sends, in each pair of figures.
pub const PREFILL: usize = 0;
/// The index of the side that receives.
pub const DECODE: usize = 1;

/// One request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Arrival {
    /// Seconds from the start.
    pub at_s: f64,
    /// Tokens in its prompt.
    pub tokens: u64,
    /// How many of them each side holds already; never all.
    pub cached: [u64; 2],
    /// Its worker on each side.
    pub workers: [u32; 2],
}

impl Arrival {
    /// A prompt that nobody holds, at the start.
    pub fn of(tokens: u64) -> Self {
        Self { at_s: 0.0, tokens, cached: [0; 2], workers: [0; 2] }
    }
}

/// Where the times come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Timing {
    /// A Poisson process at the given rate.
    Random,
    /// A Poisson process at one request a second, since nothing gave a rate.
    AssumedRate,
    /// A log.
    Logged {
        /// How many times quicker than in the log they come.
        pace: f64,
        /// The log's requests, if these are only the busiest part of them.
        cut_from: Option<usize>,
    },
}

/// All requests of a plan or a load.
#[derive(Debug, Clone)]
pub struct Arrivals {
    /// In order of time. Never empty.
    pub requests: Vec<Arrival>,
    /// Requests a second, on average.
    pub rate: f64,
    /// What chose all that no log gave.
    pub seed: u64,
    /// Where their times come from.
    pub timing: Timing,
    /// Of the whole mix or log.
    pub mean_tokens: f64,
    /// The servers, if the prefix hits depend on them.
    pub servers: Option<Servers>,
    /// A typed mix with its shares, so that a rare length counts even if it was not drawn.
    pub(super) mix: Vec<(Arrival, f64)>,
}

impl Arrivals {
    pub(super) fn new(requests: Vec<Arrival>, rate: f64, seed: u64, timing: Timing) -> Self {
        Self { requests, rate, seed, timing, mean_tokens: 0.0, servers: None, mix: Vec::new() }
    }

    /// Each kind of request with its share.
    pub fn shares(&self) -> impl Iterator<Item = (Arrival, f64)> {
        let each = self.requests.iter().filter(|_| self.mix.is_empty());
        self.mix.iter().copied().chain(each.map(|&it| (it, 1.0 / self.requests.len() as f64)))
    }

    /// The mean of a figure that follows from a request's prompt and hits.
    pub fn mean(&self, figure: impl Fn(&Arrival) -> f64) -> f64 {
        self.shares().map(|(it, share)| share * figure(&it)).sum()
    }

    /// The share of all tokens that each side holds already.
    pub fn prefix_hits(&self) -> [f64; 2] {
        let tokens = self.mean(|it| it.tokens as f64);
        [PREFILL, DECODE].map(|side| self.mean(|it| it.cached[side] as f64) / tokens)
    }

    /// The tokens of the shortest and of the longest prompt.
    pub fn token_range(&self) -> (u64, u64) {
        let widen = |(low, high): (u64, u64), it: u64| (low.min(it), high.max(it));
        self.shares().map(|it| it.0.tokens).fold((u64::MAX, 0), widen)
    }
}
