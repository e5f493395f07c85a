//! The flags that turn a sweep into a load.

use clap::ArgGroup;
use kvferry_fleet::bench::{Load, MAX_SENDERS};
use kvferry_fleet::traffic::Timing;

use crate::failure::Failure;
use crate::output;
use crate::traffic::TrafficArgs;

/// The sizes of a load that names none.
const DEFAULT_MIX: &str = "16,512,2048";
/// The requests of a load, unless a flag or a log with times gives them.
const DEFAULT_REQUESTS: usize = 1000;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Load, in which requests do not wait for each other")]
#[command(group = ArgGroup::new("load").args(["rate", "trace"]).multiple(true).conflicts_with_all(["repeat", "gap", "beside", "listen"]))]
#[command(group = ArgGroup::new("of_a_load").args(["requests", "senders", "seed", "prefix_hits"]).multiple(true).requires("load"))]
pub(super) struct LoadArgs {
    #[command(flatten)]
    pub traffic: TrafficArgs,
    /// Processes of this host, or links to the listeners [default: 1, or one for each address]
    #[arg(long, value_name = "N")]
    senders: Option<usize>,
}

impl LoadArgs {
    /// `None` without a rate or a log. `addresses` counts the listeners or the prefill servers.
    pub fn load(&self, tokens: &[String], addresses: usize) -> Result<Option<Load>, Failure> {
        if self.traffic.rate.is_none() && self.traffic.trace.is_none() {
            return Ok(None);
        }
        let mix = if tokens.is_empty() { DEFAULT_MIX.into() } else { tokens.join(",") };
        let mix = mix.parse().map_err(|why| Failure::usage(format_args!("--tokens: {why}")))?;
        let senders = self.senders.unwrap_or(addresses.max(1));
        // Any other number of senders is refused later.
        let workers = [senders.clamp(1, MAX_SENDERS) as u32, 1];
        let arrivals = self.traffic.traffic(Some(mix), workers)?.arrivals(DEFAULT_REQUESTS);
        match arrivals.timing {
            Timing::AssumedRate => {
                return Err(Failure::usage("the log gives no times to replay; give --rate"));
            }
            Timing::Logged { cut_from, .. } => {
                let (count, part) =
                    (arrivals.requests.len(), if cut_from.is_some() { "its busiest " } else { "" });
                let span_s = count as f64 / arrivals.rate;
                output::tell(format_args!(
                    "note: Replaying {part}{count} requests takes {span_s:.0} s."
                ));
            }
            Timing::Random => {}
        }
        Ok(Some(Load { senders, arrivals }))
    }
}
