//! The two streams: results go to stdout; notes, errors and logs go to stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use kvferry_files::{WriteError, write_atomically};
use kvferry_report::printable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::Failure;

/// Writes a result to stdout, as it is.
///
/// A reader that has left (`| head`) is no failure: the command goes on to write its files.
pub(crate) fn print(result: impl Display) -> Result<(), Failure> {
    print_with(|out| write!(out, "{result}"))
}

/// As [`print`], for a result that is too large to build in memory.
pub(crate) fn print_with(
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    match fill(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(format_args!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints a result's tables, whether or not its file was `saved`.
pub(crate) fn print_after(
    saved: Result<(), WriteError>,
    tables: impl Display,
) -> Result<(), Failure> {
    Failure::unless_all([saved.map_err(Into::into), print(tables)])
}

/// Writes a file that was asked for besides the result, and says so.
pub(crate) fn save(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), WriteError> {
    write_atomically(path, fill).inspect(|()| tell(format_args!("wrote {}", path.display())))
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
    let wanted = std::env::var_os("RUST_LOG").unwrap_or_default();
    let filter = log_filter(wanted.to_string_lossy().trim()).unwrap_or_else(|| {
        tell(format_args!(
            "note: ignoring RUST_LOG={wanted:?}; give a level such as debug, or TARGET=LEVEL"
        ));
        Targets::new().with_default(LevelFilter::WARN)
    });
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(io::stderr);
    // A host program, or an earlier call, may have set up logging already; that one stays.
    let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
}

fn log_filter(wanted: &str) -> Option<Targets> {
    // A misspelt level would be taken for a target, and turn the warnings off.
    let is_clear = |part: &str| {
        part.contains('=') || part.starts_with("kvferry") || part.parse::<LevelFilter>().is_ok()
    };
    // The hub's client logs errors that the command explains itself, or that the cache makes good.
    let wanted = if wanted.is_empty() { "warn,hf_hub=off" } else { wanted };
    wanted.parse().ok().filter(|_| wanted.split(',').all(is_clear))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_log_level_is_not_taken_for_a_target() {
        for wanted in ["", "DEBUG", "warn,kvferry_transfer=trace", "kvferry_transfer"] {
            assert!(log_filter(wanted).is_some(), "{wanted}");
        }
        for wanted in ["dbug", "info,verbose", "kvferry=loud"] {
            assert!(log_filter(wanted).is_none(), "{wanted}");
        }
    }
}
