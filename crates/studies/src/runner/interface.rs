//! What the studies ask of a model.

use std::path::PathBuf;

use kvferry_codecs::calibrated::Rope;
use kvferry_model::{LayerCache, Observer, Projections, Resume, Source, Timing};

use super::{Attention, CachePart, Description};
use crate::{Error, Listener, Result};

/// Takes each of something in turn. An error ends the pass.
pub type Sink<'a, T> = &'a mut (dyn FnMut(T) -> Result<()> + Send);
/// Follows a profile's pass.
pub type ProfileObserver<'a> = &'a mut (dyn Observer<Error = Error> + Send);
/// Names the branches in which a layer has another cache of the prompt, each with that cache.
pub type Treatment<'a> = &'a mut (dyn FnMut(&Observed) -> Vec<(usize, LayerCache)> + Send);
/// Takes the place of attention in the branch with this number. It is given the layer, the keys and
/// the values of the prompt and what follows the prompt, and returns the mixed values.
pub type Attend<'a> =
    &'a mut (dyn FnMut(usize, &Attention, [&[f32]; 2], &Projections) -> Vec<f32> + Send);

/// A prompt, and the tokens that are forced after it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Passage {
    pub prompt: Vec<u32>,
    pub following: Vec<u32>,
}

/// What one layer that caches keys and values had of a passage.
#[derive(Clone, Debug)]
pub struct Observed {
    /// The model's own index.
    pub layer: usize,
    /// Of the prompt.
    pub cache: LayerCache,
    /// Of what follows it.
    pub following: Projections,
}

/// The kinds of pass, by the memory that they need.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Of a prompt with so many tokens.
    Prefill(usize),
    /// A [`Decoder`] whose sequence grows to so many.
    Decode(usize),
    /// A survey, or branches: a prompt's tokens, and all other tokens that are under way.
    Branches(usize, usize),
}

/// Runs a model. [`Runner::load`] comes before any pass, and passes do not overlap.
///
/// Tensors have a row for each token, and a prompt's cache is rounded to bf16. Logits are
/// `[tokens, vocab_size]`.
pub trait Runner: Send + Sync {
    /// The model's shape.
    fn describe(&self) -> &Description;

    /// All that it keeps of a prompt, in the order of the layers.
    fn cache_parts(&self) -> Result<Vec<CachePart>>;

    /// Its files, unless it was handed over as an object.
    fn source(&self) -> Option<&Source>;

    /// Its tokenizer.
    fn tokenizer(&self) -> Result<Box<dyn Tokenizer>>;

    /// The bytes of the host's memory that such a pass would take, as far as they are known.
    fn memory(&self, work: Work) -> u64;

    /// On a GPU: the most bytes that were allocated there, and the most that were reserved.
    fn device_peaks(&self) -> Result<Option<[u64; 2]>>;

    /// Fetches the weights if need be. Returns their files, if those are known.
    fn load(&self, listener: Listener<'_>) -> Result<Vec<PathBuf>>;

    /// All that a [`Resume`] depends on besides the tokens; `None` if it cannot resume.
    fn identity(&self) -> Option<String>;

    /// Shows each attention layer's keys, and its queries at `positions`.
    fn observe(
        &self,
        tokens: &[u32],
        positions: &[usize],
        resume: Option<Resume>,
        observer: ProfileObserver<'_>,
    ) -> Result<Timing>;

    /// Gives away each part of the cache with its number, in order, as soon as it is final.
    fn prefill(&self, prompt: &[u32], ready: Sink<'_, (usize, LayerCache)>) -> Result<()>;

    /// Goes on from the cache of a prompt that is as long as the latest prefill's.
    fn decoder(&self) -> Result<Box<dyn Decoder + '_>>;

    /// For each layer that caches keys and values, shows what it had of each passage.
    fn survey(&self, passages: &[Passage], visit: Sink<'_, Vec<Observed>>) -> Result<()>;

    /// Gives the logits of what follows the prompt: with the exact cache, and then in each branch.
    fn vary_cache(
        &self,
        passage: &Passage,
        branches: usize,
        treat: Treatment<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()>;

    /// Prefills the prompt densely, and gives each branch's logits of what follows it.
    fn vary_attention(
        &self,
        passage: &Passage,
        branches: usize,
        attend: Attend<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()>;

    /// How the layer with this index rotates its keys; `None` if that cannot be told.
    fn rope(&self, layer: usize) -> Result<Option<Rope>>;

    /// Its attention's last projection, `[outputs, heads * value_dim]`.
    fn attention_output(&self, layer: usize) -> Result<Vec<f32>>;
}

/// The state of one sequence. Restoring every part again starts another.
pub trait Decoder: Send {
    /// Takes the part of the cache with this number.
    fn restore(&mut self, part: usize, cache: &LayerCache) -> Result<()>;

    /// Appends the tokens, and returns the logits after each.
    fn forward(&mut self, tokens: &[u32]) -> Result<Vec<f32>>;
}

/// Between text and a model's tokens.
pub trait Tokenizer {
    /// The first `count` ids of the text, or all if it has fewer. Adds no special tokens.
    fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>>;

    /// What a server puts before every text: the BOS, if this tokenizer adds one.
    fn start_tokens(&self) -> Result<Vec<u32>>;
}
