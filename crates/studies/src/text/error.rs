//! Why a source could not be read as text.

use std::io;

use kvferry_host::{MIB, MemoryError};

pub(super) const EXPECTED: &str = "a record needs a \"text\", \"prompt\", \"content\" or \"context\" \
    string, or \"messages\" or \"conversations\" with their roles; --text-field names another field";

/// The largest JSONL input. Every record is profiled, so far less is already days of work.
pub(super) const MAX_JSONL_BYTES: u64 = 256 * MIB;

/// A source could not be read as text.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {name}: {problem}")]
pub struct TextError {
    pub(super) name: String,
    pub(super) problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("{0}; --text takes a text or JSONL file, or - for stdin")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Encoding(#[from] kvferry_files::EncodingError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error("JSONL is limited to {} MiB; keep the records you need", MAX_JSONL_BYTES / MIB)]
    TooLarge,
    #[error("{0}; correct the JSON, or pass --text-format plain to profile the file as it stands")]
    Json(#[from] kvferry_files::JsonError),
    #[error("row {0} does not have as many cells as the header; put texts in double quotes")]
    RaggedRow(usize),
    #[error("record {record} {fault} among its fields {fields:.40?}; {}", EXPECTED)]
    Record { record: usize, fault: &'static str, fields: Vec<String> },
}
