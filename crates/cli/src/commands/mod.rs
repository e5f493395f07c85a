//! The subcommands: one file each, with its flags and its `run`.

mod bench;
mod calibrate;
mod completions;
mod doctor;
mod handoff;
mod measure;
mod plan;
mod profile;
mod report;
pub(crate) mod runner;
mod sparse;
mod text;

use clap::Subcommand;

use crate::failure::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Profile a model's attention, time transfers of its KV cache, and report both
    Measure(measure::Args),
    /// Measure which keys a model's attention uses, by layer, head and position
    Profile(profile::Args),
    /// Measure what attending to only some keys does to a model's output
    Sparse(sparse::Args),
    /// Time KV cache transfers between two processes, two hosts or two servers of vLLM or SGLang
    Bench(Box<bench::Args>),
    /// Prefill in one process and decode in another: what a codec saves and what it costs
    Handoff(handoff::Args),
    /// Fit the calibrated codec to a model, and write its codebook
    Calibrate(calibrate::Args),
    /// Choose a link and a codec for a model and its traffic, from the model's config
    Plan(plan::Args),
    /// Show the NICs, RDMA devices, GPUs and limits, and which transports would be chosen; or check a running pair
    Doctor(doctor::Args),
    /// Explain, plot and compare result files
    Report(report::Args),
    /// Print a completion script for your shell
    Completions(completions::Args),
}

impl Command {
    pub(crate) fn run(self, definition: fn() -> clap::Command) -> Result<(), Failure> {
        match self {
            Self::Measure(args) => measure::run(&args),
            Self::Profile(args) => profile::run(&args),
            Self::Sparse(args) => sparse::run(&args),
            Self::Bench(args) => bench::run(&args),
            Self::Handoff(args) => handoff::run(&args),
            Self::Calibrate(args) => calibrate::run(&args),
            Self::Plan(args) => plan::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Report(args) => report::run(&args),
            Self::Completions(args) => completions::run(&args, definition()),
        }
    }
}
