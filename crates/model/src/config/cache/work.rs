//! An estimate of a prefill's arithmetic, for any model whose cache is known.

use super::{Layer, Span};
use crate::Result;
use crate::config::Fields;

#[derive(Clone, Debug)]
pub(super) struct Work {
    /// Those that one token passes through, in all layers.
    pub weights: f64,
    /// The multiply-adds of one query and key, by which keys a query sees.
    pairs: Vec<(Span, f64)>,
}

impl Work {
    pub fn of_feed_forward(fields: &mut Fields, layers: &[Layer]) -> Result<Self> {
        let hidden = fields.size("hidden_size")? as f64;
        // A field of another form is passed over, since it has no bearing on the cache.
        let mut size = |name| fields.optional_size(name).ok().flatten().map(|it| it as f64);
        // Where some layers are feed-forward blocks alone, the others have none.
        let apart = layers.iter().filter(|&&layer| layer == Layer::FeedForward).count();
        let (blocks, matrices) = if apart > 0 { (apart, 2.0) } else { (layers.len(), 3.0) };
        // Models that leave the size out have two matrices, four times as wide as the model.
        let dense = size("intermediate_size").map_or(8.0 * hidden, |width| matrices * width);
        let expert = size("moe_intermediate_size").map_or(dense, |width| matrices * width);
        let shared = size("n_shared_experts").unwrap_or(0.0) * expert
            + matrices * size("shared_expert_intermediate_size").unwrap_or(0.0);
        let sparse = size("num_experts_per_tok").map_or(dense, |chosen| chosen * expert + shared);
        let leading = size("first_k_dense_replace").unwrap_or(0.0).min(blocks as f64);
        let weights = hidden * (leading * dense + (blocks as f64 - leading) * sparse);
        Ok(Self { weights, pairs: Vec::new() })
    }

    pub fn attends(&mut self, span: Span, cost: f64) {
        match self.pairs.iter_mut().find(|it| it.0 == span) {
            Some((_, sum)) => *sum += cost,
            None => self.pairs.push((span, cost)),
        }
    }

    pub fn flops(&self, tokens: f64) -> f64 {
        let pairs = |span| match span {
            Span::Window(size) => {
                tokens.min(size as f64) * (tokens - tokens.min(size as f64) / 2.0)
            }
            Span::Chunk(size) => tokens * tokens.min(size as f64) / 2.0,
            Span::Every(ratio) => tokens * tokens / ratio as f64 / 2.0,
            Span::All | Span::Fixed => tokens * tokens / 2.0,
        };
        let attention: f64 = self.pairs.iter().map(|&(span, cost)| pairs(span) * cost).sum();
        2.0 * (tokens * self.weights + attention)
    }
}
