//! How far a model's output moves when its cache is changed or read in part.

mod logits;
mod retrieval;

pub(crate) use logits::{compare, likeliest};
pub(crate) use retrieval::Needles;

use crate::profile::{ProfileError, Prompter, TextSource};

/// The tokens after the prompt on which fidelity is measured.
pub(crate) const FORCED_TOKENS: usize = 64;

/// Why fidelity cannot be measured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum FidelityError {
    #[error(transparent)]
    Input(#[from] ProfileError),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(
        "{text} has {tokens} tokens, too short for --ctx {ctx} and the {FORCED_TOKENS} that are \
         decoded after it; use a longer text or a lower --ctx"
    )]
    ShortText { text: String, tokens: usize, ctx: usize },
    #[error(
        "--ctx {ctx} and the {FORCED_TOKENS} tokens after it are beyond the {limit} positions of \
         this model; lower --ctx"
    )]
    BeyondModel { ctx: usize, limit: usize },
    #[error("the logits hold NaN or infinity; the weights are probably damaged")]
    NotFinite,
}

type Result<T> = std::result::Result<T, FidelityError>;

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
            return Err(FidelityError::BeyondModel { ctx, limit });
        }
        let tokens = prompter.first_tokens(source, wanted)?;
        if tokens.len() < wanted {
            return Err(FidelityError::ShortText {
                text: source.name(),
                tokens: tokens.len(),
                ctx,
            });
        }
        let needles = Needles::hide(&tokens[..ctx], &prompter.tokenizer, limit - ctx)?;
        Ok(Self { name: source.name(), tokens, needles })
    }
}
