//! Finds the heaviest keys of a row in linear time, with the result that sorting would give.
//!
//! One pass bins the weights by their leading bits. The bins' counts and sums show in which bin
//! each goal is reached, and only those bins' members are then collected and ordered.

use std::cmp::Reverse;

/// Sixteen bins to each power of two.
const FINE_BITS: u32 = 19;
const FINE_MASK: u32 = (1 << FINE_BITS) - 1;
/// The first bin holds the weight 1.
const TOP_BIN: u32 = 1.0f32.to_bits() >> FINE_BITS;
/// The last bin takes every weight below 2^-48. Together they are under the rounding error of
/// the largest weight, so no goal for mass falls there.
const LAST_BIN: usize = 48 * 16;
/// A bin holds its count above this bit and the sum of its members' fine bits below, which makes
/// one integer addition record a weight exactly.
const COUNT_SHIFT: u32 = 41;
/// Sorting beats partitioning on this few.
const FEW: usize = 20;

/// The longest row: any more could overflow a bin.
pub const MAX_KEYS: usize = 1 << (COUNT_SHIFT - FINE_BITS);

/// Where to stop taking keys, heaviest first.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Goal {
    Mass(f64),
    Count(usize),
}

/// The heaviest `count` weights.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cut {
    pub count: usize,
    pub mass: f64,
    /// The last weight taken.
    pub lightest: f32,
}

impl Cut {
    fn reaches(&self, goal: Goal) -> bool {
        match goal {
            Goal::Mass(mass) => self.mass >= mass,
            Goal::Count(count) => self.count >= count,
        }
    }

    /// Takes weights, which are in falling order, until the goal is reached or they run out.
    pub(crate) fn extend_to(mut self, goal: Goal, ranked: &[f32]) -> Self {
        for &weight in ranked {
            if self.reaches(goal) {
                break;
            }
            self.count += 1;
            self.mass += f64::from(weight);
            self.lightest = weight;
        }
        self
    }
}

/// Orders weights from the heaviest down. Non-negative floats order as their bits do.
pub(crate) fn rank(weights: &mut [f32]) {
    weights.sort_unstable_by_key(|weight| Reverse(weight.to_bits()));
}

#[derive(Default)]
pub(crate) struct Selector {
    /// For each bin, everything heavier than it.
    above: Vec<Cut>,
    candidates: Vec<f32>,
    members: Vec<f32>,
}

impl Selector {
    /// The fewest of `weights`, which lie in `0..=1`, that reach each goal; all of them for a
    /// count beyond their number.
    pub(crate) fn select<const N: usize>(&mut self, weights: &[f32], goals: [Goal; N]) -> [Cut; N] {
        assert!(weights.len() <= MAX_KEYS, "a row of {} keys is too long", weights.len());
        self.accumulate(weights, &goals);
        let bins = goals
            .map(|goal| self.above.partition_point(|cut| !cut.reaches(goal)).saturating_sub(1));

        let mut wanted = [false; LAST_BIN + 1];
        bins.iter().for_each(|&bin| wanted[bin] = true);
        let found = collect(weights, &mut self.candidates, |bin| wanted[bin]);

        std::array::from_fn(|i| {
            let count = collect(&self.candidates[..found], &mut self.members, |bin| bin == bins[i]);
            finish(self.above[bins[i]], goals[i], &mut self.members[..count])
        })
    }

    /// Fills `above`, as far down as the goals need.
    fn accumulate(&mut self, weights: &[f32], goals: &[Goal]) {
        let mut bins = [0u64; LAST_BIN + 1];
        for &weight in weights {
            bins[bin_of(weight)] += 1 << COUNT_SHIFT | u64::from(weight.to_bits() & FINE_MASK);
        }
        let (count, mass) = goals.iter().fold((0, 0.0f64), |(count, mass), goal| match *goal {
            Goal::Count(goal) => (count.max(goal), mass),
            Goal::Mass(goal) => (count, mass.max(goal)),
        });
        let mut above = Cut::default();
        self.above.clear();
        self.above.push(above);
        for (bin, &packed) in (0u32..).zip(&bins[..LAST_BIN]) {
            if above.count >= count && above.mass >= mass {
                break;
            }
            let floor_bits = (TOP_BIN - bin) << FINE_BITS;
            let floor = f32::from_bits(floor_bits);
            let step = f32::from_bits(floor_bits + 1) - floor;
            let members = (packed >> COUNT_SHIFT) as u32;
            let fine = (packed & ((1 << COUNT_SHIFT) - 1)) as i64;
            above.count += members as usize;
            above.mass += f64::from(members) * f64::from(floor) + fine as f64 * f64::from(step);
            self.above.push(above);
        }
    }
}

fn bin_of(weight: f32) -> usize {
    (TOP_BIN.wrapping_sub(weight.to_bits() >> FINE_BITS) as usize).min(LAST_BIN)
}

/// Copies the weights of the wanted bins to the front of `out`, without a branch to mispredict,
/// and returns their number.
fn collect(weights: &[f32], out: &mut Vec<f32>, wanted: impl Fn(usize) -> bool) -> usize {
    if out.len() < weights.len() {
        out.resize(weights.len(), 0.0);
    }
    let out = out.as_mut_slice();
    let mut count = 0;
    for &weight in weights {
        out[count] = weight;
        count += usize::from(wanted(bin_of(weight)));
    }
    count
}

/// Extends `cut` to the goal with the unordered `members` of the next bin. Halving keeps this
/// linear for a flat row, which falls into one bin.
fn finish(mut cut: Cut, goal: Goal, mut members: &mut [f32]) -> Cut {
    while members.len() > FEW {
        let middle = members.len() / 2;
        members.select_nth_unstable_by_key(middle, |weight| Reverse(weight.to_bits()));
        let (heavy, light) = members.split_at_mut(middle + 1);
        let with_heavy = Cut {
            count: cut.count + heavy.len(),
            mass: cut.mass + crate::row::total(heavy),
            lightest: heavy[middle],
        };
        (cut, members) = if with_heavy.reaches(goal) { (cut, heavy) } else { (with_heavy, light) };
    }
    rank(members);
    cut.extend_to(goal, members)
}
