//! From one group's keys and values to integers, and back. Each side makes two matrix products.

use half::f16;
use kvferry_kernels::{Context, Linear, Weights};

/// Below one half, more symbols are 0, which saves more bytes than the error costs.
const ROUND_UP_FROM: f32 = 0.58;
/// A token with a larger symbol, or one that is no number, travels exactly.
const LARGEST_SYMBOL: f32 = 30_000.0;
/// So does one with a larger coefficient, in the codebook's steps. A GPU keeps coefficients in f16,
/// which below this is never off by more than a step.
const LARGEST_COEFFICIENT: f32 = 4096.0;

/// One group's three affine maps, each a `[width, width]` matrix of outputs by inputs and a bias.
#[derive(Debug, Clone)]
pub struct Matrices {
    /// From keys and values to coefficients.
    pub analysis: (Vec<f16>, Vec<f32>),
    /// From the coefficients that the receiver has of the layer before, to a guess at these.
    pub prediction: (Vec<f16>, Vec<f32>),
    /// The inverse of the analysis.
    pub synthesis: (Vec<f16>, Vec<f32>),
}

pub(crate) struct Transform {
    analysis: Linear,
    prediction: Linear,
    synthesis: Linear,
}

impl Transform {
    pub fn new(context: Context, Matrices { analysis, prediction, synthesis }: &Matrices) -> Self {
        let pack = |(matrix, bias): &(Vec<f16>, Vec<f32>)| {
            Linear::new(context, &[Weights::F16(matrix)], bias.len()).with_bias(bias.clone())
        };
        Self { analysis: pack(analysis), prediction: pack(prediction), synthesis: pack(synthesis) }
    }

    /// The analysis, the prediction and the synthesis.
    pub fn maps(&self) -> [&Linear; 3] {
        [&self.analysis, &self.prediction, &self.synthesis]
    }

    pub fn width(&self) -> usize {
        self.analysis.outputs()
    }

    /// Without a layer before, the guess is the coefficients' mean, which is 0.
    pub fn predict(&self, before: Option<&[f32]>, tokens: usize) -> Vec<f32> {
        let mut guess = vec![0.0; tokens * self.width()];
        before.into_iter().for_each(|before| self.prediction.forward(before, &mut guess));
        guess
    }

    /// The symbols, and the tokens that they cannot hold, whose own are 0. A token with a step of
    /// 0 is not rounded, and one with an infinite step is of no interest.
    pub fn quantise(
        &self,
        joined: &[f32],
        guess: &[f32],
        step: f32,
        steps: &[f32],
    ) -> (Vec<i16>, Vec<usize>) {
        let (width, mut exact) = (self.width(), Vec::new());
        let (mut coefficients, mut symbols) = (vec![0.0; joined.len()], vec![0; joined.len()]);
        self.analysis.forward(joined, &mut coefficients);
        let rows =
            coefficients.chunks(width).zip(guess.chunks(width)).zip(symbols.chunks_mut(width));
        for (token, ((own, guess), symbols)) in
            rows.enumerate().filter(|it| steps[it.0].is_finite())
        {
            let (scale, mut fits) = (steps[token].recip(), true);
            for ((symbol, own), guess) in symbols.iter_mut().zip(own).zip(guess) {
                let size = (own - guess) * scale;
                fits &= (size.abs() < LARGEST_SYMBOL) & (own.abs() < LARGEST_COEFFICIENT * step);
                *symbol = round(size - (ROUND_UP_FROM - 0.5).copysign(size));
            }
            if !fits {
                symbols.fill(0);
                exact.push(token);
            }
        }
        (symbols, exact)
    }

    /// Turns the guess into the coefficients that the receiver has.
    pub fn correct(&self, guess: &mut [f32], symbols: &[i16], step: f32, steps: &[f32]) {
        let limit = LARGEST_COEFFICIENT * step;
        let rows = guess.chunks_mut(self.width()).zip(symbols.chunks(self.width()));
        for ((guess, symbols), step) in rows.zip(steps).filter(|it| it.1.is_finite()) {
            guess.iter_mut().zip(symbols).for_each(|(it, &symbol)| {
                *it = (*it + f32::from(symbol) * step).max(-limit).min(limit)
            });
        }
    }

    pub fn synthesise(&self, coefficients: &[f32]) -> Vec<f32> {
        let mut joined = vec![0.0; coefficients.len()];
        self.synthesis.forward(coefficients, &mut joined);
        joined
    }
}

/// The sum's last bits are the nearest integer. Unlike a cast, this is vectorised on every CPU.
fn round(value: f32) -> i16 {
    (value + 12_582_912.0).to_bits() as i16
}
