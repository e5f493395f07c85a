//! Predicts what is left of a token from what is left of a similar one.
//!
//! A word that recurs departs from the layer before in much the same way each time. So each token
//! names another in its block, and only its difference from that one's residual is rounded.

use bytemuck::{Pod, Zeroable};
use kvferry_kernels::Context;

/// A token's wave is its place in the block modulo this. It refers only to earlier waves, so a GPU
/// can take a whole wave at once.
const WAVES: usize = 16;
/// It refers only within its own stretch of so many tokens.
const WINDOW: usize = 1024;
/// Tokens are compared by their first coefficients, which vary most.
const COMPARED: usize = 256;
const FULL_GAIN: f32 = 15.0;

/// A token's place in the window in 10 bits, and above them the factor on its residual, in
/// fifteenths. The default refers to nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Reference(pub(super) u16);

impl Reference {
    pub(super) const BITS: u32 = 14;

    fn new(place: usize, factor: f32) -> Self {
        // NaN becomes 0.
        match (factor * FULL_GAIN + 0.5).clamp(0.0, FULL_GAIN) as usize {
            0 => Self::default(),
            gain => Self((gain * WINDOW + place) as u16),
        }
    }

    fn factor(self) -> f32 {
        (usize::from(self.0) / WINDOW) as f32 / FULL_GAIN
    }

    /// The token that it names, if it is the reference of `token`.
    fn target(self, token: usize) -> usize {
        token / WINDOW * WINDOW + usize::from(self.0) % WINDOW
    }

    pub(super) fn is_valid(self, token: usize, tokens: usize) -> bool {
        let target = self.target(token);
        self == Self::default() || (target < tokens && target % WAVES < token % WAVES)
    }
}

/// One for each row. The most similar token is the one whose signs agree most often, which is both
/// quicker and better than the one at the least distance.
pub(super) fn choose(context: Context, residuals: &[f32], width: usize) -> Vec<Reference> {
    let mut references = vec![Reference::default(); residuals.len() / width];
    for (window, references) in residuals.chunks(WINDOW * width).zip(references.chunks_mut(WINDOW))
    {
        let row = |token: usize| &window[token * width..][..width.min(COMPARED)];
        let order = Vec::from_iter(by_wave(references.len()));
        let signs = Vec::from_iter(order.iter().map(|&token| signs_of(row(token))));
        for (&token, &own) in order.iter().zip(&signs) {
            let earlier = order.partition_point(|other| other % WAVES < token % WAVES);
            if let Some(nearest) = context.nearest_bits(own, &signs[..earlier]) {
                let factor = context.least_squares_factor(row(order[nearest]), row(token));
                references[token] = Reference::new(order[nearest], factor);
            }
        }
    }
    references
}

/// Visits each row after the one that it refers to, with its token and with what is expected of it
/// from that row as the visit there has left it.
pub(super) fn follow(
    references: &[Reference],
    residuals: &mut [f32],
    width: usize,
    mut visit: impl FnMut(usize, &mut [f32], &[f32]),
) {
    let mut expected = vec![0.0; width];
    for token in by_wave(references.len()) {
        let (target, factor) = (references[token].target(token), references[token].factor());
        expected
            .iter_mut()
            .zip(&residuals[target * width..])
            .for_each(|(it, of)| *it = factor * of);
        visit(token, &mut residuals[token * width..][..width], &expected);
    }
}

fn by_wave(tokens: usize) -> impl Iterator<Item = usize> {
    (0..WAVES).flat_map(move |wave| (wave..tokens).step_by(WAVES))
}

fn signs_of(row: &[f32]) -> [u64; 4] {
    let mut signs = [0; 4];
    for (word, part) in signs.iter_mut().zip(row.chunks(64)) {
        *word = part.iter().fold(0, |bits, it| bits << 1 | u64::from(it.to_bits() >> 31));
    }
    signs
}
