//! The held-out passages: each is really coded, at several steps.

use kvferry_codecs::calibrated::{Chain, Layer, Rows};
use rayon::prelude::*;

use super::Shape;
use crate::{Error, Result};

pub(super) const STEPS: [f32; 9] = [0.0625, 0.125, 0.25, 0.35, 0.5, 0.71, 1.0, 1.41, 2.0];

/// One passage at every step.
#[derive(Default)]
pub(super) struct Trial {
    /// The sender, the receiver and the bytes between them.
    by_step: [(Chain, Chain, usize); STEPS.len()],
    raw_bytes: usize,
}

impl Trial {
    /// What lands of the next layer at each step.
    pub fn send(&mut self, shape: Shape, layer: &Layer, rows: &Rows) -> Vec<Rows> {
        self.raw_bytes += 4 * rows.keys.len();
        let tokens = rows.keys.len() / shape.kv_heads / shape.head_dim;
        let send = |((sender, receiver, bytes), step): (&mut (Chain, Chain, usize), f32)| {
            let (block, mut coded) = (shape.block(tokens, step), Vec::new());
            sender.encode(layer, &block, rows, &mut coded);
            *bytes += coded.len();
            receiver.decode(layer, &block, &coded).expect("it was just encoded")
        };
        self.by_step.par_iter_mut().zip(STEPS).map(send).collect()
    }
}

/// Sums over the passages.
#[derive(Default)]
pub(super) struct Outcome {
    passages: f64,
    raw_bytes: usize,
    int4_kl: f64,
    /// The bytes and the KL.
    by_step: [(usize, f64); STEPS.len()],
}

/// What a step gives.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Point {
    pub step: f64,
    pub ratio: f64,
    pub mean_kl: f64,
}

impl Outcome {
    /// `kls` has one for each step.
    pub fn add(&mut self, trial: &Trial, int4_kl: f64, kls: &[f64]) {
        self.passages += 1.0;
        self.raw_bytes += trial.raw_bytes;
        self.int4_kl += int4_kl;
        for ((sums, own), kl) in self.by_step.iter_mut().zip(&trial.by_step).zip(kls) {
            *sums = (sums.0 + own.2, sums.1 + kl);
        }
    }

    pub fn int4_kl(&self) -> f64 {
        self.int4_kl / self.passages
    }

    pub fn choose(&self, max_kl: f64) -> Result<Point> {
        let point = |(step, (bytes, kl)): (f32, (usize, f64))| Point {
            step: step.into(),
            ratio: self.raw_bytes as f64 / bytes as f64,
            mean_kl: kl / self.passages,
        };
        choose(&Vec::from_iter(STEPS.into_iter().zip(self.by_step).map(point)), max_kl)
    }
}

/// The coarsest step up to which the KL stays within the limit. Between two steps that were tried,
/// all three figures are taken to follow a power law.
fn choose(points: &[Point], max_kl: f64) -> Result<Point> {
    let within = points.iter().take_while(|point| point.mean_kl <= max_kl).count();
    let good = points[within.checked_sub(1).ok_or(Error::TooStrict(points[0].mean_kl))?];
    let Some(bad) = points.get(within).filter(|_| good.mean_kl > 0.0) else { return Ok(good) };
    let share = (max_kl / good.mean_kl).ln() / (bad.mean_kl / good.mean_kl).ln();
    let between = |good: f64, bad: f64| good * (bad / good).powf(share);
    Ok(Point {
        step: between(good.step, bad.step),
        ratio: between(good.ratio, bad.ratio),
        mean_kl: max_kl,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_step_lies_between_the_last_within_the_limit_and_the_first_beyond_it() {
        let tried = [(1.0, 4.0, 0.01), (4.0, 9.0, 0.16), (8.0, 20.0, 0.03)];
        let points = tried.map(|(step, ratio, mean_kl)| Point { step, ratio, mean_kl });
        let Point { step, ratio, .. } = choose(&points, 0.04).unwrap();
        assert!((step - 2.0).abs() < 1e-9 && (ratio - 6.0).abs() < 1e-9);
        assert_eq!(choose(&points, 1.0).unwrap(), points[2]);
        assert!(matches!(choose(&points, 0.001), Err(Error::TooStrict(0.01))));
    }
}
