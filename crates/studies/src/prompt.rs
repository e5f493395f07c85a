//! From texts to prompts.

use kvferry_model::{ChatTemplate, Conversation};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::runner::{Runner, Tokenizer};
use crate::text::{Body, Contents, LEAST_CTX};
use crate::{Error, Event, Listener, TextOptions, TextSource};

/// What one forward pass reads.
pub(crate) struct Prompt {
    pub name: String,
    pub ids: Vec<u32>,
}

impl Prompt {
    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(&self.ids)
    }
}

/// SHA-256 of the ids as little-endian `u32`, in hexadecimal.
pub(crate) fn fingerprint(ids: &[u32]) -> String {
    let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// How a profile cuts its prompts.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub ctx: usize,
    pub passages: usize,
    /// Each text is one prompt, of at most `ctx` tokens.
    pub whole: bool,
}

/// Turns sources into a model's tokens.
pub(crate) struct Prompter<'a> {
    pub tokenizer: Box<dyn Tokenizer>,
    vocab_size: usize,
    options: &'a TextOptions,
    chat: Option<ChatTemplate>,
    listener: Listener<'a>,
}

impl<'a> Prompter<'a> {
    pub fn new(
        runner: &dyn Runner,
        options: &'a TextOptions,
        listener: Listener<'a>,
    ) -> Result<Self, Error> {
        let (tokenizer, files) = (runner.tokenizer()?, runner.source().filter(|_| options.chat));
        let chat = files.map(|it| it.chat_template()).transpose()?;
        if let Some(date) = chat.as_ref().and_then(ChatTemplate::fixed_date) {
            let note =
                format!("the chat template asks for today's date, and is told {date} on every run");
            listener(Event::Note(&note));
        }
        Ok(Self { tokenizer, vocab_size: runner.describe().vocab_size, options, chat, listener })
    }

    /// Like [`Self::first_tokens`], and begun as a server would. A chat template writes its own BOS.
    pub fn as_served(&self, source: &TextSource, count: usize) -> Result<Vec<u32>, Error> {
        let ids = self.first_tokens(source, count)?;
        if self.chat.is_some() || matches!(source, TextSource::Tokens(_)) {
            return Ok(ids);
        }
        Ok(with_start(&self.tokenizer.start_tokens()?, &ids, count))
    }

    /// Up to `count` tokens from the start of a source. Its records follow each other.
    pub fn first_tokens(&self, source: &TextSource, count: usize) -> Result<Vec<u32>, Error> {
        let (name, mut ids) = (source.name(), Vec::new());
        let (bodies, _) = self.bodies(&name, source.read(self.options, count, true)?);
        for (index, body) in bodies.into_iter().enumerate() {
            let gap = if index > 0 && self.chat.is_none() { "\n\n" } else { "" };
            ids.extend(self.encode(&name, gap, body, count - ids.len())?);
            if ids.len() == count {
                break;
            }
        }
        Ok(ids)
    }

    /// The prompts of one source. A short text is refused. Short records are passed over with a
    /// note, as most data sets have some, unless that leaves none.
    pub(crate) fn prompts(
        &self,
        source: &str,
        contents: Contents,
        cut: Cut,
    ) -> Result<Vec<Prompt>, Error> {
        let (bodies, are_records) = self.bodies(source, contents);
        let wanted = cut.ctx.saturating_mul(cut.passages);
        let least = if cut.whole { LEAST_CTX } else { wanted };
        let (total, mut short, mut long, mut longest) = (bodies.len(), 0, 0, 0);
        let mut prompts = Vec::new();
        for (number, body) in (1..).zip(bodies) {
            let name =
                if are_records { format!("{source}, record {number}") } else { source.into() };
            let ids = self.encode(&name, "", body, wanted + usize::from(cut.whole))?;
            longest = longest.max(ids.len());
            long += usize::from(ids.len() > wanted);
            if ids.len() < least {
                short += 1;
                continue;
            }
            let passage = |(number, ids): (usize, &[u32])| Prompt {
                name: if cut.passages > 1 {
                    format!("{name}, passage {number}")
                } else {
                    name.clone()
                },
                ids: ids.into(),
            };
            prompts.extend((1..=cut.passages).zip(ids.chunks(cut.ctx)).map(passage));
        }
        if prompts.is_empty() {
            let text =
                if total > 1 { format!("the longest record of {source}") } else { source.into() };
            let (ctx, passages) = (least / cut.passages, cut.passages);
            return Err(Error::ShortText { text, tokens: longest, ctx, passages });
        }
        if short > 0 {
            let remedy =
                if cut.whole { "" } else { "; --whole-records takes each at its own length" };
            self.note(format!("left out {short} of the {total} records of {source}: they have fewer than {least} tokens{remedy}"));
        }
        if long > 0 {
            self.note(format!(
                "cut {long} of the {total} texts of {source} to their first {wanted} tokens"
            ));
        }
        Ok(prompts)
    }

    fn note(&self, note: String) {
        (self.listener)(Event::Note(&note));
    }

    /// And whether they are records. Says what of them the model will not see.
    fn bodies(&self, source: &str, contents: Contents) -> (Vec<Body>, bool) {
        let records = match contents {
            Contents::Records(records) => records,
            Contents::Tokens(ids) => return (vec![Body::Tokens(ids)], false),
            Contents::Text(text) => return (vec![Body::Plain(text)], false),
            Contents::Structured(text, mut fields) => {
                fields.truncate(20);
                self.note(format!(
                    "{source} starts like JSON or CSV with the fields {fields:.40?}, but is read as \
                     plain text; choose one with --text-field NAME, and add --chat for messages"
                ));
                return (vec![Body::Plain(text)], false);
            }
        };
        let messages = || {
            records.iter().flat_map(|body| match body {
                Body::Conversation { conversation, .. } => &conversation.messages[..],
                Body::Plain(_) | Body::Tokens(_) => &[],
            })
        };
        if self.chat.is_none()
            && records.iter().any(|it| matches!(it, Body::Conversation { is_share_gpt: true, .. }))
        {
            self.note(format!("the turns of {source} are joined without their roles; --chat puts them through the chat template"));
        }
        let mut parts = messages().filter_map(|it| it.get("content")?.as_array()).flatten();
        if let Some(kind) =
            parts.find_map(|part| part["type"].as_str().filter(|&kind| kind != "text"))
        {
            self.note(format!("{source} has content of the type {kind:.40?}, of which only what the template writes is read"));
        }
        (records, true)
    }

    /// Up to `count` tokens of `gap` and the body.
    fn encode(&self, name: &str, gap: &str, body: Body, count: usize) -> Result<Vec<u32>, Error> {
        let tokens =
            |text: String| self.known(self.tokenizer.first_tokens(&format!("{gap}{text}"), count)?);
        let (chat, conversation) = match (&self.chat, body) {
            (_, Body::Tokens(ids)) => return self.known(ids.into_iter().take(count).collect()),
            (None, Body::Plain(text)) => return tokens(text),
            (None, Body::Conversation { conversation, is_share_gpt: true }) => {
                let turns =
                    conversation.messages.iter().filter_map(|it| it.get("content")?.as_str());
                return tokens(turns.collect::<Vec<_>>().join("\n\n"));
            }
            (None, Body::Conversation { .. }) => return Err(Error::NeedsChat(name.into())),
            (Some(chat), Body::Plain(content)) => {
                let message =
                    [("role".into(), "user".into()), ("content".into(), Value::from(content))];
                (
                    chat,
                    Conversation { messages: vec![Map::from_iter(message)], variables: Map::new() },
                )
            }
            (Some(chat), Body::Conversation { conversation, .. }) => (chat, conversation),
        };
        let awaits_answer =
            conversation.messages.last().is_some_and(|it| it["role"] != "assistant");
        let text = chat.render(&conversation, awaits_answer);
        tokens(text.map_err(|cause| Error::Template { text: name.into(), cause })?)
    }

    fn known(&self, ids: Vec<u32>) -> Result<Vec<u32>, Error> {
        match ids.iter().find(|&&id| id as usize >= self.vocab_size) {
            Some(&id) => Err(Error::UnknownToken { id, vocab_size: self.vocab_size }),
            None => Ok(ids),
        }
    }
}

/// Up to `count` tokens of `start` and `ids`. A text that spells out its own start gets no second.
pub(crate) fn with_start(start: &[u32], ids: &[u32], count: usize) -> Vec<u32> {
    start.iter().chain(ids.strip_prefix(start).unwrap_or(ids)).copied().take(count).collect()
}
