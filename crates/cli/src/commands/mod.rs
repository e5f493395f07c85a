//! The subcommands: one file each, with its flags and its `run`.

mod completions;

use clap::Subcommand;

use crate::failure::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Print a completion script for your shell
    Completions(completions::Args),
}

impl Command {
    pub(crate) fn run(self) -> Result<(), Failure> {
        match self {
            Self::Completions(args) => completions::run(&args),
        }
    }
}
