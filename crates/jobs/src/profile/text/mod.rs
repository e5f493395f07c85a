//! The texts to profile: plain or JSONL, from a file, stdin or the built-in sample.

mod decode;
mod jsonl;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use crate::host::MIB;

/// The largest JSONL input. Every record is profiled, so far less is already days of work.
const MAX_JSONL_BYTES: u64 = 256 * MIB;

/// Where text comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// An essay of about 3,000 tokens that ships with kvferry.
    BuiltIn,
    /// Standard input.
    Stdin,
    /// A file.
    File(PathBuf),
}

/// How to read a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextFormat {
    /// The whole source is one text.
    Plain,
    /// Each JSON record is one text.
    Jsonl,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    pub role: String,
    pub content: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Plain(String),
    Conversation(Vec<Turn>),
}

/// What a source held.
pub(super) enum Contents {
    Text(String),
    Records(Vec<Body>),
}

impl Contents {
    pub(super) fn is_json_read_as_text(&self) -> bool {
        matches!(self, Self::Text(text) if text.trim_start().starts_with("{\""))
    }
}

/// A source could not be read as text.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {name}: {problem}")]
pub struct TextError {
    name: String,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("{0}; --text takes a text or JSONL file, or - for stdin")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Encoding(#[from] kvferry_results::EncodingError),
    #[error("it holds binary data, not text; unpack or export it as UTF-8 text or JSONL")]
    Binary,
    #[error("JSONL is limited to {} MiB; keep the records you need", MAX_JSONL_BYTES / MIB)]
    TooLarge,
    #[error("{0}; mend the JSON, or pass --text-format plain to profile the file as it stands")]
    Json(#[from] serde_json::Error),
    #[error("record {record} {fault}; {}", jsonl::EXPECTED)]
    Record { record: usize, fault: &'static str },
}

impl TextSource {
    /// The name in results and messages. It leaves out the folder, which a shared result should
    /// not give away.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::BuiltIn => "the built-in text".into(),
            Self::Stdin => "stdin".into(),
            Self::File(path) => {
                path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
            }
        }
    }

    /// Reads all the records, or as much of a plain text as `tokens` tokens could span.
    pub(super) fn read(
        &self,
        format: Option<TextFormat>,
        tokens: usize,
    ) -> Result<Contents, TextError> {
        let (name, contents) = match self {
            Self::BuiltIn => return Ok(Contents::Text(include_str!("built_in.txt").into())),
            Self::Stdin => (self.name(), read(io::stdin().lock(), format, tokens)),
            Self::File(path) => {
                let named_jsonl = path.extension().is_some_and(|extension| {
                    ["jsonl", "ndjson"].iter().any(|known| extension.eq_ignore_ascii_case(known))
                });
                let format = format.or(named_jsonl.then_some(TextFormat::Jsonl));
                let file = File::open(path).map_err(Problem::Io);
                (path.display().to_string(), file.and_then(|file| read(file, format, tokens)))
            }
        };
        contents.map_err(|problem| TextError { name, problem })
    }
}

fn read(
    mut input: impl Read,
    format: Option<TextFormat>,
    tokens: usize,
) -> Result<Contents, Problem> {
    // Ordinary text takes about 4 bytes a token.
    const MOST_BYTES_PER_TOKEN: u64 = 64;
    let mut bytes = Vec::new();
    let mut read_up_to = |bytes: &mut Vec<u8>, limit: u64| -> io::Result<bool> {
        input.by_ref().take(limit.saturating_sub(bytes.len() as u64)).read_to_end(bytes)?;
        Ok((bytes.len() as u64) < limit)
    };
    let enough = (tokens as u64).saturating_mul(MOST_BYTES_PER_TOKEN).saturating_add(2 * MIB);
    let whole = read_up_to(&mut bytes, enough)?;
    let mut text = decode::decode(&bytes, whole)?;
    let looks_like_jsonl = || jsonl::starts_with_record(&text, whole);
    if !format.map_or_else(looks_like_jsonl, |given| given == TextFormat::Jsonl) {
        return Ok(Contents::Text(text));
    }
    if !whole {
        if !read_up_to(&mut bytes, MAX_JSONL_BYTES + 1)? {
            return Err(Problem::TooLarge);
        }
        text = decode::decode(&bytes, true)?;
    }
    jsonl::records(&text).map(Contents::Records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_text_is_read_only_as_far_as_needed() {
        let Ok(Contents::Text(text)) = read(io::repeat(b'a'), None, 100) else { panic!() };
        assert!((6_400..3 << 20).contains(&text.len()));
    }

    #[test]
    fn records_are_recognised_unless_the_format_says_plain() {
        let input = br#"{"text": "a"}"#.as_slice();
        assert!(matches!(read(input, None, 8), Ok(Contents::Records(_))));
        assert!(matches!(read(input, Some(TextFormat::Plain), 8), Ok(Contents::Text(_))));
    }

    #[test]
    fn records_longer_than_the_first_read_arrive() {
        let input = format!("{{\"text\": \"{}\"}}\n", "é".repeat(1_500_000)).repeat(2);
        let Ok(Contents::Records(records)) = read(input.as_bytes(), None, 8) else { panic!() };
        assert_eq!(records.len(), 2);
    }
}
