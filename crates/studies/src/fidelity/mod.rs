//! How far a model's output moves when its cache is changed or read in part.

mod logits;
mod retrieval;

pub(crate) use logits::{Fidelity, compare, likeliest};
pub(crate) use retrieval::Needles;

use crate::prompt::Prompter;
use crate::runner::Passage;
use crate::text::FORCED_TOKENS;
use crate::{Error, Result, TextSource};

/// A text to measure on.
pub(crate) struct Sample {
    pub name: String,
    pub passage: Passage,
    pub needles: Option<Needles>,
}

impl Sample {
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
        let mut prompt = prompter.as_served(source, wanted)?;
        if prompt.len() < wanted {
            return Err(Error::NothingFollows { text: source.name(), tokens: prompt.len(), ctx });
        }
        let following = prompt.split_off(ctx);
        let needles = match source {
            TextSource::Tokens(_) => None,
            _ => Needles::hide(&prompt, &*prompter.tokenizer, limit - ctx)?,
        };
        Ok(Self { name: source.name(), passage: Passage { prompt, following }, needles })
    }
}
