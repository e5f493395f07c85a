//! The prefill of a handoff: it gives away each layer's cache as soon as that is final.

use half::bf16;

use super::{Stream, Timing};
use crate::{Error, LayerCache, LayerKind, Model, Options, Result};

impl Model {
    /// Runs `tokens` and gives `ready` each layer's index and cache, in order, before the layer's
    /// feed-forward block starts. An error from `ready` ends the prefill.
    pub fn prefill_cache<E: From<Error>>(
        &self,
        tokens: &[u32],
        options: &Options,
        mut ready: impl FnMut(usize, LayerCache) -> Result<(), E>,
    ) -> Result<Timing, E> {
        let mut stream = Stream::new(self, tokens, None, options)?;
        for (layer, kind) in self.config.layers.iter().enumerate() {
            let last = layer + 1 == self.config.layers.len();
            let cache = match *kind {
                LayerKind::Attention { window } => kv_cache(&mut stream, layer, window, last)?,
                LayerKind::DeltaNet => {
                    let block = stream.delta_net(layer, |_| Ok::<_, Error>(()))?;
                    let convolution = block.convolution.history().to_vec();
                    LayerCache::Recurrent { state: block.recurrence.state(), convolution }
                }
            };
            ready(layer, cache)?;
            if !last {
                stream.feed_forward(layer, |_| Ok::<_, Error>(()))?;
            }
        }
        Ok(stream.timing())
    }
}

fn kv_cache(
    stream: &mut Stream<'_>,
    layer: usize,
    window: Option<usize>,
    last: bool,
) -> Result<LayerCache> {
    let mut block = stream.load_attention(layer, window)?;
    let length = stream.hidden.len() / stream.config.hidden_size * stream.config.kv_width();
    let (mut keys, mut values) = (Vec::with_capacity(length), Vec::with_capacity(length));
    stream.for_each_chunk(|_, hidden, angles, scratch| {
        let projected = match last {
            true => block.keys(hidden, angles, true, scratch),
            false => block.forward(hidden, angles, scratch),
        };
        keys.extend(projected.keys.iter().copied().map(bf16::from_f32));
        values.extend(projected.values.iter().copied().map(bf16::from_f32));
        Ok::<_, Error>(())
    })?;
    Ok(LayerCache::Kv { keys, values })
}
