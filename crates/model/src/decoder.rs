//! Continues from a prompt's cache, with all weights in memory.

use crate::blocks::{Angles, Head, Layer, Loader, Mixer, Scratch};
use crate::{Error, LayerCache, Model, Options, Result};

/// A whole model, LM head included, and the state of one sequence.
///
/// Call [`Self::restore`] once for each layer, in any order, then [`Self::forward`] as often as
/// needed. Restoring every layer again starts another sequence. The same calls with the same
/// options give the same bits on one kind of CPU, whatever the number of threads.
pub struct Decoder<'a> {
    model: &'a Model,
    chunk: usize,
    layers: Vec<Layer>,
    /// Whether each layer's state belongs to the current sequence.
    current: Vec<bool>,
    head: Head,
    scratch: Scratch,
    /// Tokens in the sequence. `None` from a restore until the next forward pass checks it.
    position: Option<usize>,
}

impl<'a> Decoder<'a> {
    /// Reads and packs every weight. Until something is restored, the sequence is empty.
    pub fn load(model: &'a Model, options: &Options) -> Result<Self> {
        // First, while little else is in memory beside its unpacked copy.
        let head = Head::load(model, options)?;
        let (loader, count) = (Loader::new(model, options), model.config.layers.len());
        Ok(Self {
            model,
            chunk: options.chunk.max(1),
            layers: (0..count).map(|index| Layer::load(&loader, index)).collect::<Result<_>>()?,
            current: vec![true; count],
            head,
            scratch: Scratch::default(),
            position: Some(0),
        })
    }

    /// Replaces one layer's state by what [`Model::prefill_cache`] gave for it.
    pub fn restore(&mut self, layer: usize, cache: &LayerCache) -> Result<()> {
        let (config, own) = (&self.model.config, self.layers.get_mut(layer));
        if !own.is_some_and(|it| it.mixer.restore(cache, config, self.chunk, &mut self.scratch)) {
            return Err(Error::Input(format!("the cache does not fit the model's layer {layer}")));
        }
        if self.position.take().is_some() {
            self.current.fill(false);
        }
        self.current[layer] = true;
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
                layer.mixer.forward(hidden, &angles, &mut self.scratch);
                layer.feed_forward.forward(hidden, &mut self.scratch);
            }
            self.head.forward(hidden, logits);
            position = end;
        }
        self.position = Some(position);
        Ok(logits)
    }

    fn restored_length(&self) -> Result<usize> {
        let mut length = None;
        for (index, layer) in self.layers.iter().enumerate() {
            if !self.current[index] {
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
