//! The held-out passages: each is really coded, at one step or several.

use kvferry_codecs::calibrated::{Chain, Layer, Rows};
use kvferry_stats::mean;
use rayon::prelude::*;

use super::passages::ENOUGH_HELD_OUT;
use super::shape::Shape;
use crate::{Error, Result};

/// The transforms are scaled so that a step near 1 is chosen.
pub(super) const STEPS: [f32; 5] = [0.0625, 0.25, 0.5, 1.0, 2.0];
/// Without a limit of the user's, the KL may be this share of `int4`'s. The rest is a margin for
/// chance, and for text that is less like the fitted passages than the held-out ones are.
const SHARE_OF_INT4: f64 = 1.0 / 3.0;
/// Wide models shrink less. Where there are enough passages to leave less to chance, the step grows
/// towards this ratio, as far as this share allows.
const WANTED_RATIO: f64 = 10.0;
const MOST_SHARE_OF_INT4: f64 = 0.6;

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

    pub fn step_within(&self, max_kl: f64) -> Result<f32> {
        self.coarsest_step(|it| it.mean_kl, max_kl).ok_or(Error::TooStrict(self.point(0).mean_kl))
    }

    pub fn default_step(&self) -> Result<f32> {
        let usual = self.step_within(SHARE_OF_INT4 * self.int4_kl())?;
        if self.int4_kls.len() < ENOUGH_HELD_OUT {
            return Ok(usual);
        }
        let wanted = self.coarsest_step(|it| it.ratio, WANTED_RATIO).unwrap_or(usual);
        Ok(wanted.max(usual).min(self.step_within(MOST_SHARE_OF_INT4 * self.int4_kl())?))
    }

    /// Up to which a figure stays within the limit. Between two steps that were tried, the figure is
    /// taken to follow a power law.
    fn coarsest_step(&self, figure: fn(Point) -> f64, limit: f64) -> Option<f32> {
        let points = Vec::from_iter((0..self.by_step.len()).map(|it| self.point(it)));
        let within = points.iter().take_while(|&&point| figure(point) <= limit).count();
        let good = points[within.checked_sub(1)?];
        let Some(&bad) = points.get(within).filter(|_| figure(good) > 0.0) else {
            return Some(good.step);
        };
        let share = (limit / figure(good)).ln() / (figure(bad) / figure(good)).ln();
        Some(good.step * (bad.step / good.step).powf(share as f32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step comes with its ratio and its KL, which all passages share.
    fn outcome(passages: usize, int4_kl: f64, tried: &[(f32, f64, f64)]) -> Outcome {
        let by_step = tried
            .iter()
            .map(|&(step, ratio, kl)| (step, (1e9 / ratio) as usize, vec![kl; passages]));
        Outcome {
            raw_bytes: 1_000_000_000,
            int4_kls: vec![int4_kl; passages],
            by_step: by_step.collect(),
        }
    }

    #[test]
    fn the_step_lies_between_the_last_within_the_limit_and_the_first_beyond_it() {
        let tried = outcome(1, 1.0, &[(1.0, 4.0, 0.01), (4.0, 9.0, 0.16), (8.0, 20.0, 0.03)]);
        assert!((tried.step_within(0.04).unwrap() - 2.0).abs() < 1e-6);
        assert_eq!(tried.step_within(1.0).unwrap(), 8.0);
        assert!(matches!(tried.step_within(0.001), Err(Error::TooStrict(0.01))));
    }

    #[test]
    fn the_default_leaves_a_third_of_int4s_kl_only_for_a_ratio_under_ten_and_with_enough_passages()
    {
        // The KL is the step's square, and the ratio is in proportion to the step.
        for (passages, ratio_at_1, expected) in
            [(4, 30.0, 1.0), (4, 12.0, 1.0), (4, 8.0, 1.25), (4, 5.0, 1.8f32.sqrt()), (3, 5.0, 1.0)]
        {
            let tried = [(0.5, 0.5 * ratio_at_1, 0.25), (2.0, 2.0 * ratio_at_1, 4.0)];
            let step = outcome(passages, 3.0, &tried).default_step().unwrap();
            assert!((step - expected).abs() < 1e-4, "{passages}, {ratio_at_1}: {step}");
        }
    }
}
