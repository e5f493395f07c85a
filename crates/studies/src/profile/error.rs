//! Why a profile was refused or failed.

use super::text::TextError;

/// Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ProfileError {
    /// The options make no sense, whatever the model and the text.
    #[error("{0}")]
    Options(String),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(transparent)]
    Isa(#[from] kvferry_kernels::IsaError),
    #[error(transparent)]
    Text(#[from] TextError),
    #[error("{}", short_text(text, *tokens, *ctx, *passages))]
    ShortText { text: String, tokens: usize, ctx: usize, passages: usize },
    #[error("{0} is a conversation; pass --chat to put it through the model's chat template")]
    NeedsChat(String),
    #[error("{text}: {cause}")]
    Template { text: String, cause: kvferry_model::Error },
    #[error(
        "--ctx {ctx} and --generate {generate} are beyond the {limit} positions of this model; lower one"
    )]
    NoRoomToGenerate { ctx: usize, generate: usize, limit: usize },
    #[error("--ctx {ctx} is beyond the {limit} positions of this model; use {limit} or less")]
    BeyondModel { ctx: usize, limit: usize },
    #[error(transparent)]
    Memory(#[from] kvferry_host::MemoryError),
    #[error("cannot start {threads} threads: {cause}; lower --threads")]
    Threads { threads: usize, cause: String },
    #[error(
        "an attention score of layer {layer} is NaN or infinite; the weights are probably damaged"
    )]
    NotFinite { layer: usize },
}

fn short_text(text: &str, tokens: usize, ctx: usize, passages: usize) -> String {
    let asked = match passages {
        1 => format!("--ctx {ctx}"),
        _ => format!("{passages} passages of --ctx {ctx}"),
    };
    let fix = match tokens / passages {
        fits if fits >= super::sampling::LEAST_CTX => {
            format!("use a longer text, or --ctx {fits} or less")
        }
        _ => "use a longer text".into(),
    };
    format!("{text} has {tokens} tokens, too short for {asked}; {fix}")
}
