//! An estimate of a prefill's arithmetic, for any model whose cache is known.

use super::Span;

#[derive(Clone, Debug)]
pub(super) struct Work {
    /// Those that one token passes through, in all layers.
    pub weights: f64,
    /// The multiply-adds of one query and key, by which keys a query sees.
    pairs: Vec<(Span, f64)>,
}

impl Work {
    /// Before the mixers have added their own.
    pub fn new(weights: f64) -> Self {
        Self { weights, pairs: Vec::new() }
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
