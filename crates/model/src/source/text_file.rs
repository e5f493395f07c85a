//! A model's small text files, however an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Several times the largest tokenizer known.
const LARGEST_FILE: u64 = 256 << 20;

pub(super) fn read(path: &Path) -> Result<String> {
    let mut file = File::open(path).map_err(Error::io("open", path))?;
    let malformed = |problem: &str| Error::Malformed(format!("{} {problem}", path.display()));
    if file.metadata().map_err(Error::io("read", path))?.len() > LARGEST_FILE {
        return Err(malformed(&format!("is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    let text = decode(bytes).ok_or_else(|| malformed("is not Unicode text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub(super) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    parse(&read(path)?, path)
}

/// Python writes numbers that JSON lacks. They become lists, which no size can be mistaken for.
pub(super) fn read_config(path: &Path) -> Result<Map<String, Value>> {
    let words = ["-Infinity", "Infinity", "NaN"];
    parse(&words.iter().fold(read(path)?, |text, word| text.replace(word, "[0]")), path)
}

fn parse(text: &str, path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(text).map_err(|cause| {
        Error::Malformed(format!("{} is not a JSON object: {cause}", path.display()))
    })
}

/// These files start with an ASCII character, which tells UTF-16 even without a byte-order mark.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, _, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(|c| c.ok()).collect()
}
