//! The `kvferry` command line, as a function that the binary and the Python package both call.

mod allocator;
mod commands;
mod destinations;
mod failure;
mod output;
mod progress;
mod second_process;
mod share;
mod traffic;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use kvferry_studies::runner::Loader;

use crate::failure::Failure;
#[doc(hidden)]
pub use crate::output::start_logging;

/// Shows what a model's KV cache holds and moves it at wire speed.
#[derive(Debug, Parser)]
#[command(name = "kvferry", bin_name = "kvferry", version, max_term_width = 100)]
#[command(after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

const AFTER_HELP: &str = "\
Start with:
  kvferry measure --out results

Results go to stdout, progress and notes to stderr. RUST_LOG=debug adds detail.
The exit status is 0 for success, 2 for a usage error and 1 for any other failure.";

/// Runs the command line. `args` starts with the program's name, as `std::env::args_os` does.
///
/// Returns the exit status: 0 for success, 2 for a usage error and 1 for any other failure.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let cli = match Cli::try_parse_from(args.into_iter().map(Into::<OsString>::into)) {
        Ok(cli) => cli,
        Err(help_or_mistake) => {
            // If the stream is closed, there is nobody left to tell.
            let _ = help_or_mistake.print();
            return if help_or_mistake.use_stderr() { Failure::USAGE_STATUS } else { 0 };
        }
    };
    output::start_logging();
    kvferry_files::finish_writes_before_exit();
    kvferry_host::exit_cleanly_when_out_of_memory();
    let Err(Failure { message, status }) = cli.command.run(Cli::command) else { return 0 };
    output::tell(format_args!("error: {message}"));
    status
}

/// Like [`run`], inside an interpreter. `launcher` is it and the script that calls this.
#[doc(hidden)]
pub fn run_hosted(launcher: [OsString; 2], transformers: Loader, args: Vec<OsString>) -> u8 {
    commands::runner::TRANSFORMERS.get_or_init(|| transformers);
    second_process::LAUNCHER.get_or_init(|| launcher);
    run(args)
}
