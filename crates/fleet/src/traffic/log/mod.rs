//! Request logs: JSON, JSON Lines or CSV, as servers, benchmarks and public traces have them.
//!
//! `json` and `table` turn a file into records as it is read, `names` says what a field means, and
//! `builder` keeps the few numbers of each record that matter.

mod builder;
mod json;
mod names;
mod options;
mod record;
mod requests;
mod table;
mod time;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use self::{builder::Builder, record::unreadable};
pub use options::LogOptions;
pub use requests::Log;
pub(super) use requests::Request;
pub use time::TimeUnit;

/// A table's header must end within so many bytes.
const HEAD_BYTES: u64 = 1 << 20;

/// A file could not be read as a request log.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {problem}")]
pub struct LogError {
    name: String,
    problem: String,
}

impl Log {
    /// The requests in a log, or in kvferry's own timings.
    pub fn read(path: &Path, options: LogOptions) -> Result<Self, LogError> {
        let log = File::open(path).map_err(unreadable).and_then(|it| Self::parse(it, options));
        log.map_err(|problem| LogError { name: path.display().to_string(), problem })
    }

    pub(super) fn parse(file: impl Read, options: LogOptions) -> Result<Self, String> {
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let mut head = Vec::new();
        text.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(unreadable)?;
        let mut builder = Builder::new(options);
        match head.trim_ascii_start().first() {
            None => Err("it is empty".into()),
            _ if head.contains(&0) => Err("it is not text; unpack it, or save it as UTF-8".into()),
            Some(b'{' | b'[') => json::read(BufReader::new(head.chain(text)), &mut builder),
            Some(_) => table::read(&head, text, &mut builder),
        }?;
        builder.finish()
    }
}

#[cfg(test)]
mod tests;
