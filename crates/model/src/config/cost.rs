//! What a prefill costs in arithmetic and in memory, from the config alone.

use std::ops::Range;

use crate::{Config, LayerKind, Options};

/// The program, its threads' stacks and the kernels' own tiles.
const FIXED_BYTES: f64 = (48 << 20) as f64;
const F32: f64 = size_of::<f32>() as f64;

impl Config {
    /// FLOPs that [`crate::Model::prefill`] spends on each layer. It ends at the keys of the last
    /// attention layer, so the list does too.
    pub fn prefill_flops(&self, tokens: usize) -> Vec<f64> {
        let last = self.last_kv_layer();
        let whole =
            |layer| self.mixer_flops(layer, 0..tokens) + self.feed_forward_flops(layer, tokens);
        (0..last).map(whole).chain([self.key_flops(tokens)]).collect()
    }

    /// An estimate, on the high side, of the resident bytes that [`crate::Model::prefill`] needs.
    pub fn prefill_memory(&self, tokens: usize, options: &Options) -> u64 {
        let packed = options.context.element_bytes() as f64;
        let (hidden, kv) = (self.hidden_size as f64, self.kv_width() as f64);
        let angles = 2.0 * self.rope.frequencies.len() as f64;
        let per_token = F32 * (hidden + angles + kv) + packed * 2.2 * kv;

        let layers = 0..self.layers.len();
        let block = |layer| self.mixer_weights(layer).max(self.feed_forward_weights(layer, false));
        let weights = layers.map(block).fold(0.0, f64::max);
        // A matrix is read as f32 before it is packed; gate and up are read together.
        let widest =
            [2 * self.intermediate_size, 2 * self.query_width(), self.delta_net.channels()];
        let widest = widest.into_iter().max().unwrap_or(0) as f64;
        let scratch = tokens.min(options.chunk) as f64 * 3.0 * (hidden + widest);

        (FIXED_BYTES
            + tokens as f64 * per_token
            + packed * weights
            + F32 * (widest * hidden + scratch)) as u64
    }

    /// Likewise for a [`crate::Decoder`] whose sequence grows to `tokens`.
    pub fn decoder_memory(&self, tokens: usize, options: &Options) -> u64 {
        let packed = options.context.element_bytes() as f64;
        let head = self.vocab_size as f64 * self.hidden_size as f64;
        let layer = |layer| self.mixer_weights(layer) + self.feed_forward_weights(layer, false);
        let cache = 2.2 * tokens as f64 * self.kv_layers().len() as f64 * self.kv_width() as f64;
        let rest = packed * (cache + (0..self.layers.len()).map(layer).sum::<f64>());
        let reading_a_block = self.prefill_memory(0, options) as f64;
        (reading_a_block + packed * head + rest.max(F32 * head)) as u64
    }

    pub(crate) fn last_kv_layer(&self) -> usize {
        self.kv_layers().pop().unwrap_or(0)
    }

    pub(crate) fn key_flops(&self, tokens: usize) -> f64 {
        2.0 * tokens as f64 * self.hidden_size as f64 * self.kv_width() as f64
    }

    pub(crate) fn mixer_flops(&self, layer: usize, positions: Range<usize>) -> f64 {
        let tokens = positions.len() as f64;
        let mixing = match self.layers[layer] {
            LayerKind::Attention { window } => {
                let pairs_before = |end: usize| {
                    let growing = end.min(window.unwrap_or(end)) as f64;
                    growing * (growing + 1.0) / 2.0 + (end as f64 - growing) * growing
                };
                let pairs = pairs_before(positions.end) - pairs_before(positions.start);
                4.0 * pairs * self.query_width() as f64
            }
            LayerKind::DeltaNet => {
                7.0 * tokens * self.delta_net.key_dim as f64 * self.delta_net.value_width() as f64
            }
        };
        2.0 * tokens * self.mixer_weights(layer) + mixing
    }

    pub(crate) fn feed_forward_flops(&self, layer: usize, tokens: usize) -> f64 {
        2.0 * tokens as f64 * self.feed_forward_weights(layer, true)
    }

    fn mixer_weights(&self, layer: usize) -> f64 {
        let rows = match self.layers[layer] {
            LayerKind::Attention { .. } => {
                (2 + usize::from(self.attention_gate)) * self.query_width() + 2 * self.kv_width()
            }
            LayerKind::DeltaNet => {
                let shape = self.delta_net;
                shape.channels() + 2 * shape.value_width() + 2 * shape.value_heads
            }
        };
        rows as f64 * self.hidden_size as f64
    }

    /// With `per_token`, only the experts that one token uses count.
    fn feed_forward_weights(&self, layer: usize, per_token: bool) -> f64 {
        let rows = self.experts_of(layer).map_or(3 * self.intermediate_size, |experts| {
            let used = if per_token { experts.per_token } else { experts.count };
            3 * used * experts.intermediate_size + experts.count
        });
        rows as f64 * self.hidden_size as f64
    }
}
