//! `kvferry completions`.

use clap_complete::Shell;

use crate::failure::Failure;
use crate::output;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  source <(kvferry completions bash)")]
pub(crate) struct Args {
    /// The shell that will load the script
    shell: Shell,
}

pub(crate) fn run(args: &Args, mut definition: clap::Command) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut definition, "kvferry", &mut script);
    output::print(String::from_utf8_lossy(&script))
}
