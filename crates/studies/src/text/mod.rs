//! The texts to study: plain or as records, from a file, stdin or the built-in sample.

mod error;
mod records;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

pub use error::TextError;
use error::{MAX_JSONL_BYTES, Problem};
use kvferry_host::{self as host, MIB, MemoryError};
pub(crate) use records::Body;

/// The shortest prompt in which every sampled query has a key besides its own, with a margin.
pub(crate) const LEAST_CTX: usize = 8;

/// The tokens after the prompt on which fidelity is measured.
pub(crate) const FORCED_TOKENS: usize = 64;

/// Where text comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// An essay of about 3,000 tokens that ships with kvferry.
    BuiltIn,
    /// Standard input.
    Stdin,
    /// A file.
    File(PathBuf),
    /// A plain text that the caller has read.
    Given(String),
    /// Token ids, which are taken as they are.
    Tokens(Vec<u32>),
}

/// How to read a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextFormat {
    /// The whole source is one text.
    Plain,
    /// Each JSON record is one text.
    Jsonl,
}

/// How to read the texts. Every command that takes text has these.
#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// `None` goes by name and content.
    pub format: Option<TextFormat>,
    /// The field, or the column of CSV, that holds each record's text.
    pub field: Option<String>,
    /// Whether texts go through the model's chat template.
    pub chat: bool,
}

/// What a source held.
pub(super) enum Contents {
    Text(String),
    /// Read as plain text, though it has records with these fields.
    Structured(String, Vec<String>),
    Records(Vec<Body>),
    Tokens(Vec<u32>),
}

impl Contents {
    /// The length of the longest plain text.
    pub fn longest_bytes(&self) -> usize {
        let bytes = |body: &Body| if let Body::Plain(text) = body { text.len() } else { 0 };
        match self {
            Self::Text(text) | Self::Structured(text, _) => text.len(),
            Self::Records(bodies) => bodies.iter().map(bytes).max().unwrap_or(0),
            Self::Tokens(ids) => ids.len(),
        }
    }
}

impl TextSource {
    /// The name in results and messages. It leaves out the folder, which a shared result should
    /// not give away.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::BuiltIn => "the built-in text".into(),
            Self::Stdin => "stdin".into(),
            Self::Given(_) => "the text".into(),
            Self::Tokens(_) => "the list of ids".into(),
            Self::File(path) => {
                path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
            }
        }
    }

    /// Refuses a file that is not there, which is worth knowing before a model is loaded.
    pub fn check(&self) -> Result<(), TextError> {
        let Self::File(path) = self else { return Ok(()) };
        let refuse =
            |cause| TextError { name: path.display().to_string(), problem: Problem::Io(cause) };
        path.metadata().map(drop).map_err(refuse)
    }

    /// Reads all the records, or as much of a plain text as `tokens` tokens could span. With
    /// `lenient`, records that no flag asked for are read as plain text unless they can be used.
    pub(super) fn read(
        &self,
        options: &TextOptions,
        tokens: usize,
        lenient: bool,
    ) -> Result<Contents, TextError> {
        let mut reading = Reading { options, tokens, lenient, extension: String::new() };
        let (name, contents) = match self {
            Self::BuiltIn => return Ok(Contents::Text(include_str!("built_in.txt").into())),
            Self::Tokens(ids) => return Ok(Contents::Tokens(ids.clone())),
            Self::Given(text) => {
                let options = &TextOptions { format: Some(TextFormat::Plain), ..options.clone() };
                (self.name(), Reading { options, ..reading }.read(text.as_bytes()))
            }
            Self::Stdin => (self.name(), reading.read(io::stdin().lock())),
            Self::File(path) => {
                reading.extension =
                    path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
                let file = File::open(path).map_err(Problem::Io);
                (path.display().to_string(), file.and_then(|file| reading.read(file)))
            }
        };
        contents.map_err(|problem| TextError { name, problem })
    }
}

struct Reading<'a> {
    options: &'a TextOptions,
    tokens: usize,
    lenient: bool,
    extension: String,
}

impl Reading<'_> {
    fn read(&self, mut input: impl Read) -> Result<Contents, Problem> {
        // Ordinary text takes about 4 bytes a token.
        const MOST_BYTES_PER_TOKEN: u64 = 64;
        let TextOptions { format, field, chat } = self.options;
        let enough =
            (self.tokens as u64).saturating_mul(MOST_BYTES_PER_TOKEN).saturating_add(2 * MIB);
        let mut bytes = Vec::new();
        let whole = read_up_to(&mut input, &mut bytes, enough)?;
        let start = decode(&bytes, whole)?;
        if *format == Some(TextFormat::Plain) {
            return Ok(Contents::Text(start));
        }
        let asked = format.is_some() || field.is_some();
        let named = ["jsonl", "ndjson"].contains(&&*self.extension);
        if !asked && !named && !records::starts_with_record(&start, whole) {
            return Ok(self.as_plain(start));
        }
        let bodies = self.records(input, bytes, whole);
        let needs_template =
            |it: &Body| matches!(it, Body::Conversation { is_share_gpt: false, .. });
        let usable = bodies.as_ref().is_ok_and(|all| *chat || !all.iter().any(needs_template));
        if usable || asked || *chat || !self.lenient {
            return bodies.map(Contents::Records);
        }
        Ok(self.as_plain(start))
    }

    fn records(
        &self,
        input: impl Read,
        mut bytes: Vec<u8>,
        whole: bool,
    ) -> Result<Vec<Body>, Problem> {
        if !whole && !read_up_to(input, &mut bytes, MAX_JSONL_BYTES + 1)? {
            return Err(Problem::TooLarge);
        }
        let text = decode(&bytes, true)?;
        let is_table = self.options.format.is_none() && !text.trim_start().starts_with(['{', '[']);
        match self.options.field.as_deref() {
            Some(name) if is_table => records::column(&text, name),
            name => records::records(&text, name),
        }
    }

    fn as_plain(&self, text: String) -> Contents {
        let is_table = ["csv", "tsv"].contains(&&*self.extension);
        match is_table.then(|| records::column_names(&text)).or_else(|| records::field_names(&text))
        {
            Some(fields) => Contents::Structured(text, fields),
            None => Contents::Text(text),
        }
    }
}

/// Text with `\n` line ends.
fn decode(bytes: &[u8], whole: bool) -> Result<String, Problem> {
    let text = kvferry_files::decode_prefix(bytes, whole)?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Whether the input ended before the limit.
fn read_up_to(mut input: impl Read, bytes: &mut Vec<u8>, limit: u64) -> Result<bool, Problem> {
    // In doubling steps, since a pipe does not tell its length.
    while (bytes.len() as u64) < limit {
        let step = (bytes.len() as u64).max(4 * MIB).min(limit - bytes.len() as u64);
        if (input.by_ref().take(step).read_to_end(bytes)? as u64) < step {
            break;
        }
        check_copies(bytes)?;
    }
    check_copies(bytes)?;
    Ok((bytes.len() as u64) < limit)
}

/// The bytes become text, and then records.
fn check_copies(bytes: &[u8]) -> Result<(), MemoryError> {
    host::check_memory(3 * bytes.len() as u64, "give a part of the file")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(
        input: impl Read,
        format: Option<TextFormat>,
        tokens: usize,
    ) -> Result<Contents, Problem> {
        let options = &TextOptions { format, ..Default::default() };
        Reading { options, tokens, lenient: false, extension: String::new() }.read(input)
    }

    #[test]
    fn an_endless_text_is_read_only_as_far_as_needed() {
        let Ok(Contents::Text(text)) = read(io::repeat(b'a'), None, 100) else { panic!() };
        assert!((6_400..3 << 20).contains(&text.len()));
    }

    #[test]
    fn every_line_end_becomes_a_line_feed() {
        assert_eq!(decode(b"a\r\nb\rc\n", true).unwrap(), "a\nb\nc\n");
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
