//! The flags that turn a sweep into a load.

use std::path::PathBuf;

use kvferry_fleet::bench::Load;
use kvferry_fleet::traffic::{Lengths, Traffic};

use crate::failure::Failure;

/// The sizes of a load that names none.
const DEFAULT_MIX: &str = "16,512,2048";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Load")]
pub(super) struct LoadArgs {
    /// Let requests arrive at random at this mean rate, without waiting for each other
    #[arg(long, value_name = "PER_SECOND", conflicts_with_all = ["repeat", "gap", "beside"])]
    rate: Option<f64>,
    /// How many arrive
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "rate")]
    requests: usize,
    /// Processes of this host, or links to the listeners [default: 1, or one for each address]
    #[arg(long, value_name = "N", requires = "rate")]
    senders: Option<usize>,
    /// Take the mix of sizes from a request log, in JSON, JSON Lines or CSV
    #[arg(long, value_name = "FILE", requires = "rate", conflicts_with = "tokens")]
    pub trace: Option<PathBuf>,
    /// Chooses the arrivals; `plan` draws the same ones
    #[arg(long, value_name = "N", default_value_t = 0, requires = "rate")]
    seed: u64,
}

impl LoadArgs {
    /// `None` without a rate. `addresses` counts the listeners or the prefill servers.
    pub fn load(&self, tokens: &[String], addresses: usize) -> Result<Option<Load>, Failure> {
        let Self { rate: Some(rate), requests, seed, .. } = *self else { return Ok(None) };
        let mix = if tokens.is_empty() { DEFAULT_MIX.into() } else { tokens.join(",") };
        let lengths = match &self.trace {
            Some(path) => Lengths::read(path)?,
            None => mix.parse().map_err(|why| Failure::usage(format_args!("--tokens: {why}")))?,
        };
        let traffic = Traffic { lengths, rate, requests, seed, prefix_hits: 0.0 };
        Ok(Some(Load { senders: self.senders.unwrap_or(addresses.max(1)), traffic }))
    }
}
