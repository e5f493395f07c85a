//! Takes many sequences through one layer at a time, so only that layer's weights are in memory.

use std::sync::Arc;

use half::bf16;

use crate::blocks::{Angles, Head, Layer, Loader, Mixer, Scratch};
use crate::{Config, LayerCache, Model, Options, Result};

/// Some tokens on their way through the layers.
#[derive(Clone)]
pub struct Sequence {
    hidden: Vec<f32>,
    angles: Arc<Angles>,
    tokens: usize,
}

/// What attention projected from a sequence. Each has a row for each token.
#[derive(Debug, Clone)]
pub struct Projections {
    /// After their norm and RoPE, and not yet scaled.
    pub queries: Vec<f32>,
    /// Likewise.
    pub keys: Vec<f32>,
    /// As long as the keys.
    pub values: Vec<f32>,
}

/// One layer's weights.
pub struct LoadedLayer<'a> {
    config: &'a Config,
    layer: Layer,
    scratch: Scratch,
}

impl Model {
    /// The embeddings of `tokens`, the first of which lies at position `first`.
    pub fn sequence(&self, tokens: &[u32], first: usize) -> Result<Sequence> {
        let angles = Arc::new(Angles::new(&self.config.rope, first..first + tokens.len()));
        Ok(Sequence { hidden: self.checkpoint.embed(tokens)?, angles, tokens: tokens.len() })
    }

    /// Reads and packs one layer.
    pub fn load_layer(&self, index: usize, options: &Options) -> Result<LoadedLayer<'_>> {
        let layer = Layer::load(&Loader::new(self, options), index)?;
        Ok(LoadedLayer { config: &self.config, layer, scratch: Scratch::default() })
    }

    /// An attention layer's last projection, `[hidden_size, heads * head_dim]`.
    pub fn attention_output(&self, layer: usize) -> Result<Vec<f32>> {
        self.checkpoint.read(&format!("layers.{layer}.self_attn.o_proj.weight"), false)
    }

    /// `[tokens, vocab_size]`, for a sequence that has passed every layer.
    pub fn logits(&self, head: &Head, mut sequence: Sequence) -> Vec<f32> {
        let mut logits = vec![0.0; sequence.tokens * self.config.vocab_size];
        head.forward(&mut sequence.hidden, &mut logits);
        logits
    }
}

impl LoadedLayer<'_> {
    /// Runs a prompt, and returns what the layer keeps of it.
    pub fn prefill(&mut self, prompt: &mut Sequence) -> LayerCache {
        let nothing = match self.layer.mixer {
            Mixer::Attention(_) => LayerCache::Kv { keys: Vec::new(), values: Vec::new() },
            Mixer::DeltaNet(_) => {
                let [state, convolution] =
                    self.config.delta_net.state_lengths().map(|len| vec![0.0; len]);
                LayerCache::Recurrent { state, convolution }
            }
        };
        match (self.resume(&nothing, prompt), &self.layer.mixer) {
            (_, Mixer::DeltaNet(block)) => LayerCache::Recurrent {
                state: block.recurrence.state(),
                convolution: block.convolution.history().to_vec(),
            },
            (projected, _) => {
                let Projections { keys, values, .. } = projected.expect("attention projects");
                let [keys, values] =
                    [keys, values].map(|it| it.into_iter().map(bf16::from_f32).collect());
                LayerCache::Kv { keys, values }
            }
        }
    }

    /// Runs an attention layer in which `attend` takes the place of attention itself. It writes
    /// the mixed values, which have the queries' shape.
    pub fn resume_with(
        &mut self,
        sequence: &mut Sequence,
        attend: impl FnOnce(&Projections, &mut [f32]),
    ) {
        let Self { layer, scratch, .. } = self;
        let Mixer::Attention(block) = &mut layer.mixer else { panic!("it is no attention layer") };
        block.forward_with(&mut sequence.hidden, &sequence.angles, scratch, |_, it, mixed| {
            let (queries, keys, values) = (it.queries.into(), it.keys.into(), it.values.into());
            attend(&Projections { queries, keys, values }, mixed);
        });
        layer.feed_forward.forward(&mut sequence.hidden, scratch);
    }

    /// Runs what follows a prompt, given this layer's cache of that prompt.
    pub fn resume(&mut self, cache: &LayerCache, sequence: &mut Sequence) -> Option<Projections> {
        let Self { config, layer, scratch } = self;
        assert!(layer.mixer.restore(cache, config, usize::MAX, scratch), "another layer's cache");
        let projected = layer.mixer.forward(&mut sequence.hidden, &sequence.angles, scratch);
        let projected = projected.map(|it| Projections {
            queries: it.queries.into(),
            keys: it.keys.into(),
            values: it.values.into(),
        });
        layer.feed_forward.forward(&mut sequence.hidden, scratch);
        projected
    }
}
