//! Why a study was refused or failed.

use crate::codec::CodecError;
use crate::text::{FORCED_TOKENS, LEAST_CTX, TextError};

/// The result of any study.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The options make no sense, whatever the model and the text.
    #[error("{0}")]
    Options(String),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    /// A runner outside this crate failed.
    #[error(transparent)]
    Runner(Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "{0}. It needs `transformers`, which only the `kvferry` command of the Python package can run: in kvferry's folder, run `pip install '.[transformers]'`"
    )]
    NeedsPython(String),
    #[error(transparent)]
    Isa(#[from] kvferry_kernels::IsaError),
    #[error(transparent)]
    Text(#[from] TextError),
    #[error("{}", short_text(text, *tokens, *ctx, *passages))]
    ShortText { text: String, tokens: usize, ctx: usize, passages: usize },
    #[error(
        "the token id {id} is outside the model's vocabulary of {vocab_size}; use the model's own tokenizer"
    )]
    UnknownToken { id: u32, vocab_size: usize },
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
    ScoresNotFinite { layer: usize },
    #[error("the model gave NaN or infinity; its weights are probably damaged")]
    NotFinite,
    #[error(
        "{text} has {tokens} tokens, too short for --ctx {ctx} and the {FORCED_TOKENS} that are \
         decoded after it; use a longer text or a lower --ctx"
    )]
    NothingFollows { text: String, tokens: usize, ctx: usize },
    #[error(
        "--ctx {ctx} and the {FORCED_TOKENS} tokens after it are beyond the {limit} positions of \
         this model; lower --ctx"
    )]
    NoRoomToDecode { ctx: usize, limit: usize },
    #[error("--dense-layers names layer {0}, and this model's attention layers are {1:?}")]
    NoSuchLayer(usize, Vec<usize>),
    #[error(transparent)]
    Engine(#[from] kvferry_transfer::Error),
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error(transparent)]
    Codebook(#[from] kvferry_transfer::CodebookError),
    #[error("the prefill process failed: {0}")]
    Prefill(#[from] std::io::Error),
    #[error(
        "the texts have {tokens} tokens, and calibration needs at least {needed}; give more text, \
         or none to use the built-in mix"
    )]
    ShortCalibrationText { tokens: usize, needed: usize },
    #[error("this model cannot be calibrated: {0}")]
    Unsuited(&'static str),
    #[error(
        "--tensor-parallel {degree} does not divide the model's {kv_heads} KV heads; choose one that does"
    )]
    Degree { degree: usize, kv_heads: usize },
    #[error(
        "the finest step that was tried still gives a KL of {0:.2e}; raise --max-kl, or use the lossless codec"
    )]
    TooStrict(f64),
}

fn short_text(text: &str, tokens: usize, ctx: usize, passages: usize) -> String {
    let asked = match passages {
        1 => format!("--ctx {ctx}"),
        _ => format!("{passages} passages of --ctx {ctx}"),
    };
    let fix = match tokens / passages {
        fits if fits >= LEAST_CTX => {
            format!("use a longer text, or --ctx {fits} or less")
        }
        _ => "use a longer text".into(),
    };
    format!("{text} has {tokens} tokens, too short for {asked}; {fix}")
}
