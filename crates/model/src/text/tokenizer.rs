use std::path::Path;

use crate::{Error, Result};

/// English takes a little over four bytes a token, so the first try is usually long enough.
const BYTES_PER_TOKEN: usize = 5;
const LEAST_BYTES: usize = 4096;

/// A model's `tokenizer.json`.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(crate) fn parse(json: &str, path: &Path) -> Result<Self> {
        let malformed = |cause: tokenizers::Error| {
            Error::Malformed(format!("{} is not a valid tokenizer: {cause}", path.display()))
        };
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(malformed)?;
        // A tokenizer saved after training may still cut or pad to that run's length.
        inner.with_padding(None).with_truncation(None).map_err(malformed)?;
        Ok(Self(inner))
    }

    /// The first `count` ids of the whole `text`, or all if it has fewer. Adds no special tokens.
    ///
    /// Tokenises only a prefix. A cut can change the tokens near it, so the prefix grows until a
    /// longer one confirms all `count` ids.
    pub fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let mut bytes = count.saturating_mul(BYTES_PER_TOKEN).max(LEAST_BYTES);
        let mut previous = Vec::new();
        loop {
            let prefix = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.0.encode_fast(prefix, false).map_err(|cause| {
                Error::Input(format!("the model's tokenizer cannot encode the text: {cause}"))
            })?;
            let ids = &encoding.get_ids()[..count.min(encoding.len())];
            if prefix.len() == text.len() || (ids.len() == count && ids == previous) {
                return Ok(ids.to_vec());
            }
            previous = ids.to_vec();
            bytes = bytes.saturating_add(bytes / 2);
        }
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids, false).map_err(|cause| {
            Error::Input(format!("the model's tokenizer cannot decode the tokens: {cause}"))
        })
    }
}
