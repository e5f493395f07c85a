//! Continues from a prompt's cache, with all weights in memory.

use half::slice::HalfFloatSliceExt;
use kvferry_kernels::Linear;

use crate::blocks::{Angles, Attention, DeltaNet, FeedForward, Loader, Norm, Scratch};
use crate::{Error, LayerCache, LayerKind, Model, Options, Result};

/// A whole model, LM head included, and the state of one sequence.
///
/// Call [`Self::restore`] once for each layer, in any order, then [`Self::forward`] as often as
/// needed. Restoring every layer again starts another sequence. The same calls with the same
/// options give the same bits on one kind of CPU, whatever the number of threads.
pub struct Decoder<'a> {
    model: &'a Model,
    chunk: usize,
    layers: Vec<Layer>,
    final_norm: Norm,
    head: Linear,
    scratch: Scratch,
    /// Tokens in the sequence. `None` from a restore until the next forward pass checks it.
    position: Option<usize>,
}

struct Layer {
    mixer: Mixer,
    feed_forward: FeedForward,
    /// Whether the mixer's state belongs to the current sequence.
    current: bool,
}

enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

impl<'a> Decoder<'a> {
    /// Reads and packs every weight. Until something is restored, the sequence is empty.
    pub fn load(model: &'a Model, options: &Options) -> Result<Self> {
        let (config, checkpoint) = (&model.config, &model.checkpoint);
        let tied = config.tied_embeddings && !checkpoint.contains("lm_head.weight");
        let head = if tied { "embed_tokens" } else { "lm_head" };
        checkpoint.expect(&format!("{head}.weight"), &[config.vocab_size, config.hidden_size])?;
        checkpoint.expect("norm.weight", &[config.hidden_size])?;
        if checkpoint.contains(&format!("{head}.bias")) {
            return Err(Error::Unsupported(format!("`{head}.bias` is not supported")));
        }

        let loader = Loader::new(model, options);
        // First, while little else is in memory beside its unpacked copy.
        let head = loader.without_nf4().linear(head)?;
        let layer = |(index, kind): (usize, &LayerKind)| {
            let weights = loader.layer(index);
            let mixer = match *kind {
                LayerKind::Attention { window } => {
                    Mixer::Attention(Attention::load(&weights, window)?.into())
                }
                LayerKind::DeltaNet => Mixer::DeltaNet(DeltaNet::load(&weights)?.into()),
            };
            Ok(Layer { mixer, feed_forward: FeedForward::load(&loader, index)?, current: true })
        };
        Ok(Self {
            model,
            chunk: options.chunk.max(1),
            layers: config.layers.iter().enumerate().map(layer).collect::<Result<_>>()?,
            final_norm: loader.norm("norm")?,
            head,
            scratch: Scratch::default(),
            position: Some(0),
        })
    }

    /// Replaces one layer's state by what [`Model::prefill_cache`] gave for it.
    pub fn restore(&mut self, layer: usize, cache: &LayerCache) -> Result<()> {
        let (width, shape) = (self.model.config.kv_width(), self.model.config.delta_net);
        match (self.layers.get_mut(layer).map(|layer| &mut layer.mixer), cache) {
            (Some(Mixer::Attention(block)), LayerCache::Kv { keys, values })
                if keys.len() == values.len() && keys.len().is_multiple_of(width) =>
            {
                block.store.clear();
                let step = self.chunk.saturating_mul(width);
                for (keys, values) in keys.chunks(step).zip(values.chunks(step)) {
                    let [wide_keys, wide_values] =
                        self.scratch.rows(keys.len() / width, [width; 2]);
                    keys.convert_to_f32_slice(wide_keys);
                    values.convert_to_f32_slice(wide_values);
                    block.store.append(wide_keys, wide_values);
                }
            }
            (Some(Mixer::DeltaNet(block)), LayerCache::Recurrent { state, convolution })
                if [state.len(), convolution.len()] == shape.state_lengths() =>
            {
                block.recurrence.set_state(state);
                block.convolution.set_history(convolution);
            }
            _ => {
                return Err(Error::Input(format!(
                    "the cache does not fit the model's layer {layer}"
                )));
            }
        }
        if self.position.take().is_some() {
            self.layers.iter_mut().for_each(|layer| layer.current = false);
        }
        self.layers[layer].current = true;
        Ok(())
    }

    /// Appends `tokens` to the sequence and returns the logits after each, `[tokens, vocab_size]`.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let config = &self.model.config;
        let mut position = self.position.map_or_else(|| self.restored_length(), Ok)?;
        let mut hidden = self.model.checkpoint.embed(tokens)?;
        let mut logits = vec![0.0; tokens.len() * config.vocab_size];

        let chunk = self.chunk.min(tokens.len().max(1));
        let outputs = logits.chunks_mut(chunk * config.vocab_size);
        for (hidden, logits) in hidden.chunks_mut(chunk * config.hidden_size).zip(outputs) {
            let end = position + hidden.len() / config.hidden_size;
            let angles = Angles::new(&config.rope, position..end);
            for layer in &mut self.layers {
                match &mut layer.mixer {
                    Mixer::Attention(block) => {
                        _ = block.forward(hidden, &angles, &mut self.scratch)
                    }
                    Mixer::DeltaNet(block) => block.forward(hidden, &mut self.scratch),
                }
                layer.feed_forward.forward(hidden, &mut self.scratch);
            }
            self.final_norm.in_place(hidden);
            self.head.forward(hidden, logits);
            position = end;
        }
        self.position = Some(position);
        Ok(logits)
    }

    fn restored_length(&self) -> Result<usize> {
        let mut length = None;
        for (index, layer) in self.layers.iter().enumerate() {
            if !layer.current {
                return Err(Error::Input(format!("the cache of layer {index} was not restored")));
            }
            if let Mixer::Attention(block) = &layer.mixer
                && *length.get_or_insert(block.store.len()) != block.store.len()
            {
                return Err(Error::Input(format!("the cache of layer {index} has another length")));
            }
        }
        Ok(length.unwrap_or(0))
    }
}
