//! From texts to prompts of exactly `ctx` tokens.

use kvferry_model::{ChatTemplate, Tokenizer};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::text::{Body, Contents, Turn};
use super::{Event, Listener, ProfileError, TextFormat, TextSource};

/// What one forward pass reads.
pub(super) struct Prompt {
    pub name: String,
    pub ids: Vec<u32>,
}

impl Prompt {
    /// SHA-256 of the ids as little-endian `u32`, in hexadecimal.
    pub(super) fn fingerprint(&self) -> String {
        let bytes: Vec<u8> = self.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// Up to `count` tokens from the start of a source, read as plain text.
pub(crate) fn first_tokens(
    text: &TextSource,
    tokenizer: &Tokenizer,
    count: usize,
) -> Result<Vec<u32>, ProfileError> {
    let Contents::Text(text) = text.read(Some(TextFormat::Plain), count)? else {
        unreachable!("plain text has no records");
    };
    Ok(tokenizer.first_tokens(&text, count)?)
}

pub(super) struct Prompter<'a> {
    pub tokenizer: Tokenizer,
    pub chat: Option<ChatTemplate>,
    pub ctx: usize,
    pub passages: usize,
    pub listener: Listener<'a>,
}

impl Prompter<'_> {
    /// The prompts of one source. A short text is refused. Short records are passed over with a
    /// note, as most data sets have some, unless that leaves none.
    pub(super) fn prompts(
        &self,
        source: &str,
        contents: Contents,
    ) -> Result<Vec<Prompt>, ProfileError> {
        let (bodies, are_records) = match contents {
            Contents::Text(text) => (vec![Body::Plain(text)], false),
            Contents::Records(records) => (records, true),
        };
        let wanted = self.ctx.saturating_mul(self.passages);
        let (total, mut short, mut longest) = (bodies.len(), 0, 0);
        let mut prompts = Vec::new();
        for (number, body) in (1..).zip(bodies) {
            let name =
                if are_records { format!("{source}, record {number}") } else { source.into() };
            let ids = self.tokenizer.first_tokens(&self.render(&name, body)?, wanted)?;
            longest = longest.max(ids.len());
            if ids.len() < wanted {
                short += 1;
            } else {
                prompts.extend(self.cut(&name, &ids));
            }
        }
        if prompts.is_empty() {
            let text =
                if total > 1 { format!("the longest record of {source}") } else { source.into() };
            return Err(ProfileError::ShortText {
                text,
                tokens: longest,
                ctx: self.ctx,
                passages: self.passages,
            });
        }
        if short > 0 {
            (self.listener)(Event::Note(&format!(
                "left out {short} of the {total} records of {source}: they have fewer than \
                 {wanted} tokens"
            )));
        }
        Ok(prompts)
    }

    fn render(&self, name: &str, body: Body) -> Result<String, ProfileError> {
        let (chat, turns) = match (&self.chat, body) {
            (None, Body::Plain(text)) => return Ok(text),
            (None, Body::Conversation(_)) => return Err(ProfileError::NeedsChat(name.into())),
            (Some(chat), Body::Plain(content)) => {
                (chat, vec![Turn { role: "user".into(), content }])
            }
            (Some(chat), Body::Conversation(turns)) => (chat, turns),
        };
        let awaits_answer = turns.last().is_some_and(|turn| turn.role != "assistant");
        let messages: Vec<_> =
            turns.iter().map(|turn| json!({"role": turn.role, "content": turn.content})).collect();
        Ok(chat.render(&messages, awaits_answer)?)
    }

    fn cut(&self, name: &str, ids: &[u32]) -> Vec<Prompt> {
        let passage = |(number, ids): (usize, &[u32])| Prompt {
            name: if self.passages > 1 { format!("{name}, passage {number}") } else { name.into() },
            ids: ids.into(),
        };
        (1..).zip(ids.chunks(self.ctx)).map(passage).collect()
    }
}
