//! A model's small text files.

use std::path::Path;

use kvferry_files::{Json, read_text};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Several times the largest tokenizer known.
const LARGEST_FILE_MIB: u64 = 256;

pub(super) fn read(path: &Path) -> Result<String> {
    let text = read_text(path, LARGEST_FILE_MIB, "check that it is the right file");
    Ok(text.map_err(Error::io("read", path))?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub(super) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    Json(&read(path)?).whole().map_err(|cause| {
        Error::Malformed(format!("{} is not a JSON object: {cause}", path.display()))
    })
}
