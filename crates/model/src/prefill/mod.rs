//! A prompt goes through one block at a time, so only that block's weights and KV are in memory.

mod cached;
mod observed;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use observed::{AttentionInputs, Observer, Resume};

use crate::blocks::{Angles, Attention, DeltaNet, FeedForward, Loader, Scratch};
use crate::{Config, Error, Model, Options, Result};

/// Where a prefill's wall time went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// Reading, converting and packing weights.
    pub load: Duration,
    /// Everything else, the callbacks included.
    pub compute: Duration,
}

/// The residual stream of a whole prompt. Each method takes it through one block, chunk by chunk,
/// and tells `done` the FLOPs of each chunk.
struct Stream<'a> {
    config: &'a Config,
    loader: Loader<'a>,
    hidden: Vec<f32>,
    chunks: Vec<(Range<usize>, Angles)>,
    scratch: Scratch,
    started: Instant,
    loading: Duration,
}

impl<'a> Stream<'a> {
    /// Starts from `hidden`, or else from the tokens' embeddings.
    fn new(
        model: &'a Model,
        tokens: &[u32],
        hidden: Option<Vec<f32>>,
        options: &Options,
    ) -> Result<Self> {
        if tokens.is_empty() || options.chunk == 0 {
            return Err(Error::Input("a prompt and a chunk need at least one token".to_owned()));
        }
        let (config, started) = (&model.config, Instant::now());
        let hidden = hidden.map_or_else(|| model.checkpoint.embed(tokens), Ok)?;
        let chunk = |first: usize| {
            let positions = first..tokens.len().min(first.saturating_add(options.chunk));
            (positions.clone(), Angles::new(&config.rope, positions))
        };
        Ok(Self {
            config,
            loader: Loader::new(model, options),
            hidden,
            chunks: (0..tokens.len()).step_by(options.chunk).map(chunk).collect(),
            scratch: Scratch::default(),
            started,
            loading: Duration::ZERO,
        })
    }

    fn load_attention(&mut self, layer: usize, window: Option<usize>) -> Result<Attention> {
        self.load(|model| Attention::load(&model.layer(layer), window))
    }

    fn delta_net<E: From<Error>>(
        &mut self,
        layer: usize,
        mut done: impl FnMut(f64) -> Result<(), E>,
    ) -> Result<DeltaNet, E> {
        let (config, mut block) =
            (self.config, self.load(|model| DeltaNet::load(&model.layer(layer)))?);
        self.for_each_chunk(|positions, hidden, _, scratch| {
            block.forward(hidden, scratch);
            done(config.mixer_flops(layer, positions))
        })?;
        Ok(block)
    }

    fn feed_forward<E: From<Error>>(
        &mut self,
        layer: usize,
        mut done: impl FnMut(f64) -> Result<(), E>,
    ) -> Result<(), E> {
        let (config, block) = (self.config, self.load(|model| FeedForward::load(model, layer))?);
        self.for_each_chunk(|positions, hidden, _, scratch| {
            block.forward(hidden, scratch);
            done(config.feed_forward_flops(layer, positions.len()))
        })
    }

    fn for_each_chunk<E>(
        &mut self,
        mut step: impl FnMut(Range<usize>, &mut [f32], &Angles, &mut Scratch) -> Result<(), E>,
    ) -> Result<(), E> {
        let width = self.config.hidden_size;
        self.chunks.iter().try_for_each(|(positions, angles)| {
            let hidden = &mut self.hidden[positions.start * width..positions.end * width];
            step(positions.clone(), hidden, angles, &mut self.scratch)
        })
    }

    fn load<T>(&mut self, load: impl FnOnce(&Loader<'_>) -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let block = load(&self.loader);
        self.loading += started.elapsed();
        block
    }

    fn timing(&self) -> Timing {
        Timing { load: self.loading, compute: self.started.elapsed().saturating_sub(self.loading) }
    }
}
