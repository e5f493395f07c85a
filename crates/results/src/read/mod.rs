//! Opens result files as people have them, and names the place and the cause when it cannot.

mod profile;
mod transfer;
mod warnings;

use std::path::Path;

use kvferry_files::{Json, decode_text, read_text};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::handoff::{HANDOFF_FORMAT_VERSION, HandoffResult};
use crate::handoff_set::HandoffSet;
use crate::profile::{AttentionProfile, PROFILE_FORMAT_VERSION};
use crate::sparse::{SPARSE_FORMAT_VERSION, SparseResult};
use crate::transfer::{TRANSFER_FORMAT_VERSION, TransferResult};
use warnings::warn_once;

/// The largest file that is opened: about five million transfer rows.
const MAX_FILE_MIB: u64 = 2048;
/// The memory that a report takes for each transfer row, and for each size, as measured.
const BYTES_PER_ROW: u64 = 450;
const BYTES_PER_SIZE: u64 = 700;

/// A result, with the name under which reports show it.
#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    /// Usually the file's path.
    pub name: String,
    /// The result.
    pub content: Content,
    /// What is odd about the file, though it could be read.
    pub warnings: Vec<String>,
}

/// The kinds of result.
#[derive(Debug, Clone, PartialEq)]
pub enum Content {
    /// An attention profile.
    Profile(Box<AttentionProfile>),
    /// Transfer timings.
    Transfer(TransferResult),
    /// A handoff.
    Handoff(Box<HandoffResult>),
    /// Handoffs of several codecs or texts.
    HandoffSet(HandoffSet),
    /// A study of sparse attention.
    Sparse(Box<SparseResult>),
}

/// A file could not be read as a result.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {problem}")]
pub struct ReadError {
    name: String,
    problem: String,
}

impl Document {
    /// Names a result that is already in memory.
    pub fn new(name: impl Into<String>, content: Content) -> Self {
        Self { name: name.into(), content, warnings: Vec::new() }
    }

    /// Reads a result file of any kind.
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        Self::read_within(path, &mut { u64::MAX })
    }

    /// As [`Document::read`], if the file and its report fit into `memory` bytes. Takes their share
    /// from `memory`.
    pub fn read_within(path: &Path, memory: &mut u64) -> Result<Self, ReadError> {
        let document = Self::from_text(path.display().to_string(), text_within(path, *memory))?;
        if let Content::Transfer(TransferResult { rows, summary, .. }) = &document.content {
            let kept = rows.len() as u64 * BYTES_PER_ROW + summary.len() as u64 * BYTES_PER_SIZE;
            let name = document.name.clone();
            check_memory(kept, *memory).map_err(|problem| ReadError { name, problem })?;
            *memory -= kept;
        }
        Ok(document)
    }

    /// Reads the bytes of a result file of any kind.
    pub fn parse(name: impl Into<String>, bytes: Vec<u8>) -> Result<Self, ReadError> {
        Self::from_text(name.into(), decode_text(&bytes).map_err(|cause| cause.to_string()))
    }

    fn from_text(name: String, text: Result<String, String>) -> Result<Self, ReadError> {
        let mut warnings = Vec::new();
        match text.and_then(|text| parse_content(&text, &mut warnings)) {
            Ok(content) => Ok(Self { name, content, warnings }),
            Err(problem) => Err(ReadError { name, problem }),
        }
    }
}

fn check_memory(needed: u64, available: u64) -> Result<(), String> {
    if needed <= available {
        return Ok(());
    }
    Err(format!(
        "it needs about {} MiB of memory and {} MiB is available; split its rows into several files \
         and open fewer at once, or free some memory",
        needed >> 20,
        available >> 20
    ))
}

fn text_within(path: &Path, memory: u64) -> Result<String, String> {
    if path.is_dir() {
        return Err("it is a folder; name the result files in it".into());
    }
    // The bytes, and the text that is decoded from them.
    let length = path.metadata().map_or(0, |it| it.len());
    check_memory(if length > MAX_FILE_MIB << 20 { 0 } else { 2 * length }, memory)?;
    let text = read_text(path, MAX_FILE_MIB, "split its rows into several files")
        .map_err(|cause| format!("cannot read it: {cause}"))?;
    let rows = text.matches("\"rx_total_s\"").count() as u64;
    check_memory(rows * BYTES_PER_ROW + text.len() as u64, memory)?;
    Ok(text)
}

/// The keys of a file's first object that tell its kind.
#[derive(Deserialize)]
struct KindKeys {
    format_version: Option<u64>,
    overall: Option<IgnoredAny>,
    top1_agreement: Option<IgnoredAny>,
    runs: Option<IgnoredAny>,
    rows: Option<IgnoredAny>,
    results: Option<IgnoredAny>,
    summary: Option<IgnoredAny>,
    input_tokens_est: Option<IgnoredAny>,
    total_bytes: Option<IgnoredAny>,
}

fn parse_content(text: &str, warnings: &mut Vec<String>) -> Result<Content, String> {
    const EXPECTED: &str =
        "a result is the JSON that `kvferry profile`, `bench`, `handoff` or `sparse` writes";
    let json = Json(text);
    match text.trim_ascii_start().chars().next() {
        Some('{') => {}
        Some('[') => return transfer::from_rows(json.whole()?, warnings).map(Content::Transfer),
        Some(_) => {
            return Err(format!(
                "it is not JSON, as it does not start with `{{` or `[`; {EXPECTED}"
            ));
        }
        None => return Err(format!("it is empty; {EXPECTED}")),
    }
    let keys: KindKeys = json.first()?;
    let known_version = |newest: u32| match keys.format_version {
        Some(version) if version > newest.into() => Err(format!(
            "its format_version is {version}, and this kvferry reads up to {newest}; upgrade kvferry"
        )),
        _ => Ok(()),
    };
    if keys.overall.is_some() {
        known_version(PROFILE_FORMAT_VERSION)?;
        profile::checked(json.whole()?, warnings).map(Content::Profile)
    } else if keys.top1_agreement.is_some() {
        known_version(HANDOFF_FORMAT_VERSION)?;
        let result: Box<HandoffResult> = json.whole()?;
        match result.fault() {
            Some(fault) => Err(format!("{fault}; run the handoff again, or correct the file")),
            None => Ok(Content::Handoff(result)),
        }
    } else if keys.rows.is_some() {
        known_version(TRANSFER_FORMAT_VERSION)?;
        transfer::from_file(json.whole()?, warnings).map(Content::Transfer)
    } else if keys.runs.is_some() {
        known_version(HANDOFF_FORMAT_VERSION)?;
        let HandoffSet { runs, max_kl, .. } = json.whole()?;
        match runs
            .iter()
            .find_map(HandoffResult::fault)
            .or(runs.is_empty().then_some("it has no runs"))
        {
            Some(fault) => Err(format!("{fault}; run the handoff again, or correct the file")),
            None => Ok(Content::HandoffSet(HandoffSet::new(runs, max_kl))),
        }
    } else if keys.input_tokens_est.is_some() || keys.total_bytes.is_some() {
        known_version(TRANSFER_FORMAT_VERSION)?;
        transfer::from_rows(json.each()?, warnings).map(Content::Transfer)
    } else if keys.results.is_some() {
        known_version(SPARSE_FORMAT_VERSION)?;
        let result: SparseResult = json.whole()?;
        match result.fault() {
            Some(fault) => Err(format!("{fault}; run the study again, or correct the file")),
            None => Ok(Content::Sparse(result.with_advice().into())),
        }
    } else if keys.summary.is_some() {
        Err("it has a `summary` but no `rows`, from which every figure is computed".into())
    } else {
        Err(format!("it has neither `overall` (a profile) nor `rows` (transfers); {EXPECTED}"))
    }
}
