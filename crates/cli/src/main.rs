//! The `kvferry` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(kvferry::run(std::env::args_os()))
}
