//! The subcommands: one file each, with its flags and its `run`.

mod bench;
mod completions;
mod profile;
mod report;

use clap::Subcommand;

use crate::failure::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Measure which keys a model's attention uses, by layer, head and position
    Profile(profile::Args),
    /// Time KV cache transfers between two processes or two hosts
    Bench(Box<bench::Args>),
    /// Explain, plot and compare result files
    Report(report::Args),
    /// Print a completion script for your shell
    Completions(completions::Args),
}

impl Command {
    pub(crate) fn run(self) -> Result<(), Failure> {
        match self {
            Self::Profile(args) => profile::run(&args),
            Self::Bench(args) => bench::run(&args),
            Self::Report(args) => report::run(&args),
            Self::Completions(args) => completions::run(&args),
        }
    }
}
