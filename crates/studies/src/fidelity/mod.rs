//! How far a model's output moves when its cache is changed or read in part.

mod logits;
mod retrieval;

pub(crate) use logits::{compare, likeliest};
pub(crate) use retrieval::Needles;

use crate::text::{FORCED_TOKENS, Prompter};
use crate::{Error, Result, TextSource};

/// A text to measure on.
pub(crate) struct Passage {
    pub name: String,
    /// The prompt, and the tokens that are forced after it.
    pub tokens: Vec<u32>,
    pub needles: Option<Needles>,
}

impl Passage {
    /// The model has `limit` positions.
    pub fn read(
        source: &TextSource,
        prompter: &Prompter<'_>,
        ctx: usize,
        limit: usize,
    ) -> Result<Self> {
        let wanted = ctx.saturating_add(FORCED_TOKENS);
        if wanted > limit {
            return Err(Error::NoRoomToDecode { ctx, limit });
        }
        let tokens = prompter.first_tokens(source, wanted)?;
        if tokens.len() < wanted {
            return Err(Error::NothingFollows { text: source.name(), tokens: tokens.len(), ctx });
        }
        let needles = Needles::hide(&tokens[..ctx], &prompter.tokenizer, limit - ctx)?;
        Ok(Self { name: source.name(), tokens, needles })
    }
}
