//! A made-up cache that a codebook shrinks as it does its model's own, for timing without the model.

use std::ops::Range;

use super::{Block, Chain, Codebook, Layer, Quantised, Reference, Rows, SINK_TOKENS};

/// What is left after prediction is drawn this much finer than the codec rounds it.
const FINENESS: f32 = 16.0;
/// Calibration measures its ratio on prompts of this length, whose ends cost more than their middle.
const PROMPT_TOKENS: u32 = 1024;
/// The last so many tokens stand for the end, and as many before them for the middle.
const SAMPLE_TOKENS: u32 = 64;
/// The spread is fitted within these bounds, in so many halvings.
const SPREADS: [f32; 2] = [0.01, 2.0];
const HALVINGS: usize = 8;

/// The same codebook and spread give the same cache on any host, up to rounding.
#[derive(Debug, Clone, Copy)]
pub struct Synthetic<'a> {
    /// Its transforms shape the cache.
    pub codebook: &'a Codebook,
    /// How far the last coefficients stray from their prediction, in steps. The first stray further.
    pub spread: f32,
}

impl<'a> Synthetic<'a> {
    /// With the spread at which the codec makes a prompt of 1,024 tokens `ratio` times smaller than
    /// bf16, or the nearest.
    pub fn fitted(codebook: &'a Codebook, ratio: f64) -> Self {
        let [mut low, mut high] = SPREADS;
        for _ in 0..HALVINGS {
            let spread = (low * high).sqrt();
            *if (Self { codebook, spread }).ratio() > ratio { &mut low } else { &mut high } =
                spread;
        }
        Self { codebook, spread: (low * high).sqrt() }
    }

    fn ratio(self) -> f64 {
        let share = |first: u32| {
            let (mut chain, mut coded, mut raw) = (Chain::default(), Vec::new(), 0);
            let tokens = first..first + SAMPLE_TOKENS;
            let block = Block { prompt_tokens: PROMPT_TOKENS, ..self.block(tokens.clone(), 1.0) };
            for (index, rows) in self.layers(tokens) {
                chain.encode(self.layer(index), &block, &rows, &mut coded);
                raw += 4 * rows.keys.len();
            }
            coded.len() as f64 / raw as f64
        };
        let end = PROMPT_TOKENS - SAMPLE_TOKENS;
        let middle = f64::from(end - SINK_TOKENS) * share(end - SAMPLE_TOKENS);
        let ends = f64::from(SINK_TOKENS) + f64::from(SAMPLE_TOKENS) * share(end);
        f64::from(PROMPT_TOKENS) / (middle + ends)
    }

    /// Each layer's index, and its keys and values for fewer than 65,536 tokens.
    pub fn layers(self, tokens: Range<u32>) -> impl Iterator<Item = (u32, Rows)> {
        let (block, mut chain) = (self.block(tokens, FINENESS), Chain::default());
        let facts = self.codebook.facts();
        facts.layers.iter().map(move |own| {
            let (layer, groups) = (self.layer(own.index), facts.kv_heads / facts.group_heads);
            let width = layer.width();
            // As in a fitted basis, the first coefficients carry most.
            let scales = (0..width).map(|at| (width as f32 / (at + 8) as f32).powf(0.6));
            let scales = Vec::from_iter(scales.map(|it| it * self.spread * FINENESS));
            let mut symbols = Vec::with_capacity(groups * block.tokens.len() * width);
            for group in 0..groups as u64 {
                for token in block.tokens.clone() {
                    let row = mix(u64::from(own.index) << 48 | group << 32 | u64::from(token));
                    let draws = (0..).zip(&scales).map(|(at, scale)| scale * bell(mix(row ^ at)));
                    symbols.extend(draws.map(|it| it as i16));
                }
            }
            let references = vec![Reference::default(); groups * block.tokens.len()];
            let quantised = Quantised { symbols, references, exact: Vec::new() };
            (own.index, chain.reconstruct(layer, &block, &quantised))
        })
    }

    /// Whether `landed` is as close to `sent` as the codec keeps every token of this layer.
    pub fn is_close(self, index: u32, tokens: Range<u32>, sent: &Rows, landed: &Rows) -> bool {
        // Rounding leaves about 0.3 steps in a token's root mean square; a wrong page far more.
        const TOLERANCE: f32 = 0.5;
        let (layer, block) = (self.layer(index), self.block(tokens, 1.0));
        let [sent, landed] =
            [sent, landed].map(|it| Chain::default().analyse(layer, &block, it).concat());
        let most = (TOLERANCE * block.step).powi(2) * layer.width() as f32;
        let mut rows = sent.chunks(layer.width()).zip(landed.chunks(layer.width()));
        rows.all(|(a, b)| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() <= most)
    }

    fn block(self, tokens: Range<u32>, fineness: f32) -> Block {
        let facts = self.codebook.facts();
        let (heads, step) = (0..facts.kv_heads as u32, facts.step / fineness);
        Block { tokens, heads, prompt_tokens: u32::MAX, written: u32::MAX, step }
    }

    fn layer(self, index: u32) -> &'a Layer {
        self.codebook.layer(index).expect("only the codebook's own layers are asked for")
    }
}

fn mix(seed: u64) -> u64 {
    crate::splitmix64(seed.wrapping_add(0x9e37_79b9_7f4a_7c15))
}

/// Nearly normal, with a deviation of 1: the sum of four uniform numbers.
fn bell(bits: u64) -> f32 {
    let sum: u64 = (0..4).map(|part| bits >> (16 * part) & 0xffff).sum();
    (sum as f32 / 65_535.0 - 2.0) * 3f32.sqrt()
}
