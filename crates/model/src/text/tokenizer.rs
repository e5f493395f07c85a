use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, ModelWrapper};

use crate::{Error, Result};

/// English takes a little over four bytes a token, so the first try is usually long enough.
const BYTES_PER_TOKEN: usize = 5;
const LEAST_BYTES: usize = 4096;

/// A model's `tokenizer.json`.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(crate) fn parse(json: &str, path: &Path, settings: &Map<String, Value>) -> Result<Self> {
        let malformed = |cause: tokenizers::Error| {
            Error::Malformed(format!("{} is not a valid tokenizer: {cause}", path.display()))
        };
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(malformed)?;
        // A tokenizer saved after training may still cut or pad to that run's length.
        inner.with_padding(None).with_truncation(None).map_err(malformed)?;
        // Likewise it may still drop merges at random.
        if let ModelWrapper::BPE(model) = inner.get_model()
            && model.dropout.is_some()
        {
            let mut model = model.clone();
            model.dropout = None;
            inner.with_model(model);
        }
        let known = inner.get_added_vocabulary().get_vocab();
        let mut missing = added_tokens(settings);
        missing.retain(|token| !known.contains_key(&token.content));
        inner.add_tokens(missing).map_err(malformed)?;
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

/// The tokens that `tokenizer_config.json` names, in the order in which `transformers` adds them.
fn added_tokens(settings: &Map<String, Value>) -> Vec<AddedToken> {
    let numbered =
        settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let mut numbered: Vec<_> = numbered.collect();
    numbered.sort_by_key(|(id, _)| id.parse::<u32>().ok());
    let roles = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
    let special = roles.iter().filter_map(|role| settings.get(&format!("{role}_token")));
    let lists = ["additional_special_tokens", "extra_special_tokens"];
    let more = lists.iter().filter_map(|name| settings.get(*name)?.as_array()).flatten();
    let token = |it: &Value| {
        let content = it.get("content").unwrap_or(it).as_str()?;
        let token = AddedToken::from(content, it["special"] != false);
        let token = token.lstrip(it["lstrip"] == true).rstrip(it["rstrip"] == true);
        Some(token.single_word(it["single_word"] == true).normalized(it["normalized"] == true))
    };
    let mut seen = std::collections::HashSet::new();
    let all = numbered.into_iter().map(|it| it.1).chain(special).chain(more).filter_map(token);
    all.filter(|token| seen.insert(token.content.clone())).collect()
}
