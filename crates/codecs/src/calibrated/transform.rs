//! From one group's keys and values to integers, and back. Each side makes two matrix products.

use half::f16;
use kvferry_kernels::{Context, Linear, Weights};

use super::{Reference, references};

/// Below one half, more symbols are 0, which saves more bytes than the error costs.
const ROUND_UP_FROM: f32 = 0.58;
/// A token that is further from its guess, in the codebook's steps, or that is no number, travels
/// exactly. The difference of two such residuals fits into a symbol even at the finest step.
const LARGEST_RESIDUAL: f32 = 2000.0;
/// So does one with a larger coefficient. A GPU keeps coefficients in f16, which below this is never
/// off by more than a step.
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
    context: Context,
    analysis: Linear,
    prediction: Linear,
    synthesis: Linear,
}

impl Transform {
    pub fn new(context: Context, Matrices { analysis, prediction, synthesis }: &Matrices) -> Self {
        let pack = |(matrix, bias): &(Vec<f16>, Vec<f32>)| {
            Linear::new(context, &[Weights::F16(matrix)], bias.len()).with_bias(bias.clone())
        };
        let [analysis, prediction, synthesis] = [analysis, prediction, synthesis].map(pack);
        Self { context, analysis, prediction, synthesis }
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

    pub fn analyse(&self, joined: &[f32]) -> Vec<f32> {
        let mut coefficients = vec![0.0; joined.len()];
        self.analysis.forward(joined, &mut coefficients);
        coefficients
    }

    /// Fills `symbols`, which are all 0, and turns the guess into the coefficients that the receiver
    /// has. Returns the references, and the tokens that must travel exactly. A token with a step of 0
    /// is among those, and one with an infinite step is of no interest.
    pub fn quantise(
        &self,
        coefficients: Vec<f32>,
        guess: &mut [f32],
        (step, steps): (f32, &[f32]),
        symbols: &mut [i16],
    ) -> (Vec<Reference>, Vec<usize>) {
        let (width, mut residuals, mut exact) = (self.width(), coefficients, Vec::new());
        for (token, (row, guess)) in
            residuals.chunks_mut(width).zip(guess.chunks(width)).enumerate()
        {
            let mut fits = steps[token].is_normal();
            for (it, guess) in row.iter_mut().zip(guess) {
                fits &= it.abs() < LARGEST_COEFFICIENT * step;
                *it -= guess;
                fits &= it.abs() < LARGEST_RESIDUAL * step;
            }
            if !fits {
                row.fill(0.0);
                exact.extend(steps[token].is_finite().then_some(token));
            }
        }
        let references = references::choose(self.context, &residuals, width);
        references::follow(&references, &mut residuals, width, |token, row, expected| {
            let Some(&step) = steps.get(token).filter(|it| it.is_normal()) else { return };
            let (scale, symbols) = (step.recip(), &mut symbols[token * width..]);
            for ((it, expected), symbol) in row.iter_mut().zip(expected).zip(symbols) {
                let size = (*it - expected) * scale;
                *symbol = round(size - (ROUND_UP_FROM - 0.5).copysign(size));
                *it = expected + f32::from(*symbol) * step;
            }
        });
        add_within_limit(guess, &residuals, step);
        (references, exact)
    }

    /// Turns the guess into the coefficients that the receiver has.
    pub fn correct(
        &self,
        guess: &mut [f32],
        (step, steps): (f32, &[f32]),
        symbols: &[i16],
        references: &[Reference],
    ) {
        let (width, mut residuals) = (self.width(), vec![0.0; guess.len()]);
        references::follow(references, &mut residuals, width, |token, row, expected| {
            let Some(&step) = steps.get(token).filter(|it| it.is_normal()) else { return };
            for ((it, expected), &symbol) in
                row.iter_mut().zip(expected).zip(&symbols[token * width..])
            {
                *it = expected + f32::from(symbol) * step;
            }
        });
        add_within_limit(guess, &residuals, step);
    }

    pub fn synthesise(&self, coefficients: &[f32]) -> Vec<f32> {
        let mut joined = vec![0.0; coefficients.len()];
        self.synthesis.forward(coefficients, &mut joined);
        joined
    }
}

fn add_within_limit(guess: &mut [f32], residuals: &[f32], step: f32) {
    let limit = LARGEST_COEFFICIENT * step;
    guess
        .iter_mut()
        .zip(residuals)
        .for_each(|(it, more)| *it = (*it + more).max(-limit).min(limit));
}

/// The sum's last bits are the nearest integer. Unlike a cast, this is vectorised on every CPU.
fn round(value: f32) -> i16 {
    (value + 12_582_912.0).to_bits() as i16
}
