//! Why fidelity could not be measured.

use crate::profile::ProfileError;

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

pub(super) type Result<T> = std::result::Result<T, FidelityError>;
