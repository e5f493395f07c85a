//! The flags that describe traffic. `plan` and `bench` make the same arrivals from them.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use kvferry_fleet::traffic::{Lengths, Log, LogOptions, Prompts, Servers, TimeUnit, Traffic};

use crate::failure::Failure;
use crate::output;
use crate::share::parse_share;

#[derive(Debug, clap::Args)]
pub(crate) struct TrafficArgs {
    /// Replay a request log in JSON, JSON Lines or CSV, with its times and its prefix hits
    #[arg(long, value_name = "FILE", conflicts_with = "tokens")]
    pub trace: Option<PathBuf>,
    /// Requests a second, in all. They arrive at random, or in a log's bursts [default: the log's]
    #[arg(long, value_name = "PER_SECOND", value_parser = positive)]
    pub rate: Option<f64>,
    /// How many arrive. A log gives its first so many, and is repeated if it has fewer
    #[arg(long, value_name = "N", value_parser = requests)]
    requests: Option<usize>,
    /// Chooses the workers, and the times that no log gives
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The share of each prompt that both sides hold already, as in 30% [default: the log's, or 0]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    prefix_hits: Option<f64>,
    /// The tokens that a prefill worker's prefix cache holds
    #[arg(long, value_name = "N", default_value_t = Servers::USUAL_CACHE_TOKENS, conflicts_with = "tokens", requires = "trace")]
    prefill_cache_tokens: u64,
    /// The tokens that a decode worker's prefix cache holds
    #[arg(long, value_name = "N", default_value_t = Servers::USUAL_CACHE_TOKENS, conflicts_with = "tokens", requires = "trace")]
    decode_cache_tokens: u64,
    /// Which workers a conversation's turns go to
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "sticky",
        conflicts_with = "tokens",
        requires = "trace"
    )]
    routing: Routing,
    /// The unit of the log's times, where they do not tell
    #[arg(long, value_name = "s|ms|us|ns", conflicts_with = "tokens", requires = "trace")]
    time_unit: Option<TimeUnit>,
    /// Let the log's requests arrive at random
    #[arg(long, conflicts_with_all = ["time_unit", "tokens"], requires = "trace")]
    ignore_times: bool,
    /// The tokens that one of the log's hash_ids stands for [default: what fits the prompts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), conflicts_with = "tokens", requires = "trace")]
    block_tokens: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Routing {
    /// Those of its turn before
    Sticky,
    /// Any
    Random,
}

impl TrafficArgs {
    /// `mix` serves if there is no log. `workers` are those of each side, at least one.
    pub fn traffic(&self, mix: Option<Lengths>, workers: [u32; 2]) -> Result<Traffic, Failure> {
        let Self {
            rate, requests, seed, prefix_hits, time_unit, ignore_times, block_tokens, ..
        } = *self;
        let prompts = match &self.trace {
            Some(path) => {
                let options =
                    LogOptions { ignore_times, time_unit, is_scaled: rate.is_some(), block_tokens };
                let log = Log::read(path, options)?;
                log.notes.iter().for_each(|note| output::tell(format_args!("note: {note}")));
                Prompts::Log(log.into())
            }
            None => Prompts::Mix(mix.ok_or(Failure::usage("give --tokens or --trace"))?),
        };
        let cache_tokens = [self.prefill_cache_tokens, self.decode_cache_tokens];
        let servers = Servers { workers, cache_tokens, sticky: self.routing == Routing::Sticky };
        Ok(Traffic { prompts, rate, requests, seed, prefix_hits, servers })
    }
}

fn requests(text: &str) -> Result<usize, &'static str> {
    let count = text.trim().parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.ok_or("expected 1 to 1000000 requests")
}

pub(crate) fn share(text: &str) -> Result<f64, &'static str> {
    let share = parse_share(text);
    share.filter(|it| (0.0..1.0).contains(it)).ok_or("expected a share below 1, such as 0.3 or 30%")
}

pub(crate) fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-6..=1e9).contains(number));
    number.ok_or("expected a number above 0, from 0.000001 to a billion")
}
