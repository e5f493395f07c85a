//! The two streams: results go to stdout; notes, errors and logs go to stderr.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use kvferry_report::printable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::Failure;

/// Writes a result to stdout, as it is.
///
/// A reader that has left (`| head`) is no failure: the command goes on to write its files.
pub(crate) fn print(result: impl Display) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    match out.write_all(result.to_string().as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(format_args!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes a message and a newline to stderr, with control characters made visible.
pub(crate) fn tell(message: impl Display) {
    let mut err = io::stderr().lock();
    for line in message.to_string().lines() {
        // If stderr is closed, there is nobody left to tell.
        let _ = writeln!(err, "{}", printable(line));
    }
}

/// Sends the libraries' logs to stderr: warnings, or what `RUST_LOG` asks for.
pub fn start_logging() {
    let warnings = || Targets::new().with_default(LevelFilter::WARN);
    let filter = match std::env::var("RUST_LOG") {
        Ok(wanted) if !wanted.is_empty() => wanted.parse().unwrap_or_else(|error| {
            tell(format_args!("note: ignoring RUST_LOG: {error}"));
            warnings()
        }),
        _ => warnings(),
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    // A host program, or an earlier call, may have set up logging already; that one stays.
    let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
}
