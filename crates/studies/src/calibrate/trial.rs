//! The held-out passages: each is really coded, at one step or several.

use kvferry_codecs::calibrated::{Chain, Layer, Rows};
use kvferry_stats::mean;
use rayon::prelude::*;

use super::shape::Shape;
use crate::{Error, Result};

/// The transforms are scaled so that a step near 1 is chosen.
pub(super) const STEPS: [f32; 5] = [0.0625, 0.25, 0.5, 1.0, 2.0];

/// One passage at some steps.
pub(super) struct Trial {
    /// The step, the sender, the receiver and the bytes between them.
    by_step: Vec<(f32, Chain, Chain, usize)>,
    raw_bytes: usize,
}

impl Trial {
    pub fn new(steps: &[f32]) -> Self {
        let start = |&step| (step, Chain::default(), Chain::default(), 0);
        Self { by_step: steps.iter().map(start).collect(), raw_bytes: 0 }
    }

    /// What lands of the next layer at each step.
    pub fn send(&mut self, shape: Shape, layer: &Layer, rows: &Rows) -> Vec<Rows> {
        self.raw_bytes += 4 * rows.keys.len();
        let tokens = rows.keys.len() / shape.kv_heads / shape.head_dim;
        let send = |(step, sender, receiver, bytes): &mut (f32, Chain, Chain, usize)| {
            let (block, mut coded) = (shape.block(tokens, *step), Vec::new());
            sender.encode(layer, &block, rows, &mut coded);
            *bytes += coded.len();
            receiver.decode(layer, &block, &coded).expect("it was just encoded")
        };
        self.by_step.par_iter_mut().map(send).collect()
    }
}

/// What some passages gave.
pub(super) struct Outcome {
    raw_bytes: usize,
    int4_kls: Vec<f64>,
    /// The step, the bytes, and each passage's KL.
    by_step: Vec<(f32, usize, Vec<f64>)>,
}

/// What a step gives.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Point {
    pub step: f32,
    pub ratio: f64,
    pub mean_kl: f64,
}

/// How passages differ in their mean KL.
#[derive(Debug, Clone, Copy)]
pub struct KlSpread {
    /// The standard deviation; `None` for a single passage.
    pub deviation: Option<f64>,
    /// The highest.
    pub worst: f64,
}

impl Outcome {
    pub fn new(steps: &[f32]) -> Self {
        let by_step = steps.iter().map(|&step| (step, 0, Vec::new())).collect();
        Self { raw_bytes: 0, int4_kls: Vec::new(), by_step }
    }

    /// `kls` has one for each step.
    pub fn add(&mut self, trial: &Trial, int4_kl: f64, kls: &[f64]) {
        self.raw_bytes += trial.raw_bytes;
        self.int4_kls.push(int4_kl);
        for (((_, bytes, all), own), &kl) in self.by_step.iter_mut().zip(&trial.by_step).zip(kls) {
            *bytes += own.3;
            all.push(kl);
        }
    }

    pub fn int4_kl(&self) -> f64 {
        mean(self.int4_kls.iter().copied())
    }

    /// Of the step with this number.
    pub fn point(&self, number: usize) -> Point {
        let (step, bytes, ref kls) = self.by_step[number];
        Point {
            step,
            ratio: self.raw_bytes as f64 / bytes as f64,
            mean_kl: mean(kls.iter().copied()),
        }
    }

    pub fn spread(&self, number: usize) -> KlSpread {
        let (kls, centre) = (&self.by_step[number].2, self.point(number).mean_kl);
        let squares: f64 = kls.iter().map(|kl| (kl - centre).powi(2)).sum();
        let deviation = (kls.len() > 1).then(|| (squares / (kls.len() - 1) as f64).sqrt());
        KlSpread { deviation, worst: kls.iter().copied().fold(0.0, f64::max) }
    }

    pub fn choose(&self, max_kl: f64) -> Result<f32> {
        choose(&Vec::from_iter((0..self.by_step.len()).map(|it| self.point(it))), max_kl)
    }
}

/// The coarsest step up to which the KL stays within the limit. Between two steps that were tried,
/// the KL is taken to follow a power law.
fn choose(points: &[Point], max_kl: f64) -> Result<f32> {
    let within = points.iter().take_while(|point| point.mean_kl <= max_kl).count();
    let good = points[within.checked_sub(1).ok_or(Error::TooStrict(points[0].mean_kl))?];
    let Some(bad) = points.get(within).filter(|_| good.mean_kl > 0.0) else { return Ok(good.step) };
    let share = (max_kl / good.mean_kl).ln() / (bad.mean_kl / good.mean_kl).ln();
    Ok(good.step * (bad.step / good.step).powf(share as f32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_step_lies_between_the_last_within_the_limit_and_the_first_beyond_it() {
        let tried = [(1.0, 4.0, 0.01), (4.0, 9.0, 0.16), (8.0, 20.0, 0.03)];
        let points = tried.map(|(step, ratio, mean_kl)| Point { step, ratio, mean_kl });
        assert!((choose(&points, 0.04).unwrap() - 2.0).abs() < 1e-6);
        assert_eq!(choose(&points, 1.0).unwrap(), 8.0);
        assert!(matches!(choose(&points, 0.001), Err(Error::TooStrict(0.01))));
    }
}
