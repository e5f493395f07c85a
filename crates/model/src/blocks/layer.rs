use half::slice::HalfFloatSliceExt;

use super::attention::Projected;
use super::{Angles, Attention, DeltaNet, FeedForward, LayerCache, Loader, Scratch};
use crate::{Config, LayerKind, Result};

/// All blocks of one layer, with its state for one sequence.
pub(crate) struct Layer {
    pub(crate) mixer: Mixer,
    pub(crate) feed_forward: FeedForward,
}

pub(crate) enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

impl Layer {
    pub(crate) fn load(model: &Loader<'_>, index: usize) -> Result<Self> {
        let weights = model.layer(index);
        let mixer = match model.config.layers[index] {
            LayerKind::Attention { window } => {
                Mixer::Attention(Attention::load(&weights, window)?.into())
            }
            LayerKind::DeltaNet => Mixer::DeltaNet(DeltaNet::load(&weights)?.into()),
        };
        Ok(Self { mixer, feed_forward: FeedForward::load(model, index)? })
    }
}

impl Mixer {
    /// Replaces its state, `chunk` tokens at a time. False if the cache does not fit it.
    pub(crate) fn restore(
        &mut self,
        cache: &LayerCache,
        config: &Config,
        chunk: usize,
        scratch: &mut Scratch,
    ) -> bool {
        let width = config.kv_width();
        match (self, cache) {
            (Self::Attention(block), LayerCache::Kv { keys, values })
                if keys.len() == values.len() && keys.len().is_multiple_of(width) =>
            {
                block.store.clear();
                let step = chunk.saturating_mul(width);
                for (keys, values) in keys.chunks(step).zip(values.chunks(step)) {
                    let [wide_keys, wide_values] = scratch.rows(keys.len() / width, [width; 2]);
                    keys.convert_to_f32_slice(wide_keys);
                    values.convert_to_f32_slice(wide_values);
                    block.store.append(wide_keys, wide_values);
                }
            }
            (Self::DeltaNet(block), LayerCache::Recurrent { state, convolution })
                if [state.len(), convolution.len()] == config.delta_net.state_lengths() =>
            {
                block.recurrence.set_state(state);
                block.convolution.set_history(convolution);
            }
            _ => return false,
        }
        true
    }

    /// Continues the sequence. Attention also returns what it projected.
    pub(crate) fn forward<'a>(
        &mut self,
        hidden: &mut [f32],
        angles: &Angles,
        scratch: &'a mut Scratch,
    ) -> Option<Projected<'a>> {
        match self {
            Self::Attention(block) => return Some(block.forward(hidden, angles, scratch)),
            Self::DeltaNet(block) => block.forward(hidden, scratch),
        }
        None
    }
}
