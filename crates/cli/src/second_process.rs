//! How to start this program again, for the jobs that need two processes.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

/// An interpreter and its script, where this is no executable of its own.
pub(crate) static LAUNCHER: OnceLock<[OsString; 2]> = OnceLock::new();

/// The command that runs `subcommand` as the second process of this one's job.
pub(crate) fn command(subcommand: &str) -> io::Result<Command> {
    let mut command = match LAUNCHER.get() {
        None => Command::new(std::env::current_exe()?),
        Some([interpreter, script]) => {
            let mut command = Command::new(interpreter);
            command.arg(script);
            command
        }
    };
    command.args([subcommand, "--serve-parent"]);
    Ok(command)
}
