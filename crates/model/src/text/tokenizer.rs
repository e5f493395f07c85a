use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, ModelWrapper};

use crate::{Error, Result};

/// English takes a little over four bytes a token, so the first window is usually long enough.
const BYTES_PER_TOKEN: usize = 5;
const MOST_WINDOW: usize = 256 << 10;
/// Bytes beyond which a cut is taken not to matter, once two windows agree on as many.
const MARGIN: usize = 1024;

#[derive(PartialEq)]
struct Token {
    id: u32,
    /// Where it starts in the text.
    at: usize,
}

fn within(tokens: &[Token], start: usize, end: usize) -> &[Token] {
    let tokens = &tokens[..tokens.partition_point(|token| token.at < end)];
    &tokens[tokens.partition_point(|token| token.at < start)..]
}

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
    /// Tokenises overlapping windows, since the tokenizer takes about 100 times its input's memory.
    /// A cut can change the tokens near it, so two windows are joined only where they agree, away
    /// from both cuts.
    pub fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let step = count.saturating_mul(BYTES_PER_TOKEN).clamp(MARGIN, MOST_WINDOW);
        let (mut start, mut end) = (0, step + 3 * MARGIN);
        let (mut ids, mut taken_to, mut window) = (Vec::new(), 0, self.encode(text, 0, end)?);
        while end < text.len() && ids.len() < count {
            let (seam, seam_end) = (end - 2 * MARGIN, end - MARGIN);
            let earlier = within(&window, taken_to, seam - MARGIN);
            let next_start = earlier.last().map_or(start, |token| token.at);
            // If this window has enough, the next only confirms it.
            let further = if ids.len() + earlier.len() >= count { MARGIN } else { step };
            let mut next = self.encode(text, next_start, end + further)?;
            let shared = within(&window, seam, seam_end);
            if !shared.is_empty() && shared == within(&next, seam, seam_end) {
                ids.extend(within(&window, taken_to, seam).iter().map(|token| token.id));
                (start, taken_to, end) = (next_start, seam, end + further);
            } else {
                end += (end - start) / 2;
                next = self.encode(text, start, end)?;
            }
            window = next;
        }
        ids.extend(within(&window, taken_to, usize::MAX).iter().map(|token| token.id));
        ids.truncate(count);
        Ok(ids)
    }

    fn encode(&self, text: &str, start: usize, end: usize) -> Result<Vec<Token>> {
        let [start, end] = [start, end].map(|at| text.floor_char_boundary(at));
        let encoding = self.0.encode(&text[start..end], false).map_err(|cause| {
            Error::Input(format!("the model's tokenizer cannot encode the text: {cause}"))
        })?;
        // Trimming spaces from offsets can put them out of order.
        let mut at = start;
        let token = |(&id, &(offset, _)): (&u32, &(usize, usize))| {
            at = at.max(start + offset);
            Token { id, at }
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
    }

    /// What the tokenizer puts before every text: its BOS, if it adds one.
    pub fn start_tokens(&self) -> Result<Vec<u32>> {
        let text = tokenizers::Encoding::from_tokens(
            vec![tokenizers::Token::new(u32::MAX, String::new(), (0, 0))],
            0,
        );
        let framed = self.0.post_process(text, None, true).map_err(|cause| {
            Error::Malformed(format!(
                "the model's tokenizer cannot add its special tokens: {cause}"
            ))
        })?;
        Ok(framed.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect())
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
