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
/// Weights handled together: one for each bit of a mask.
const BATCH: usize = 64;
/// Pads the last batch.
const NO_BIN: i16 = -1;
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
    /// The bin of each weight, padded to whole batches.
    places: Vec<i16>,
    /// For each bin, everything heavier than it.
    above: Vec<Cut>,
    /// For each goal, the weights of its bin.
    members: Vec<Vec<f32>>,
}

impl Selector {
    /// The fewest of `weights`, which lie in `0..=1`, that reach each goal; all of them for a
    /// count beyond their number.
    pub(crate) fn select<const N: usize>(&mut self, weights: &[f32], goals: [Goal; N]) -> [Cut; N] {
        assert!(weights.len() <= MAX_KEYS, "a row of {} keys is too long", weights.len());
        self.places.clear();
        self.places.extend(weights.iter().map(|&weight| bin_of(weight)));
        self.places.resize(weights.len().next_multiple_of(BATCH), NO_BIN);
        self.accumulate(weights, &goals);
        let bins = goals
            .map(|goal| self.above.partition_point(|cut| !cut.reaches(goal)).saturating_sub(1));
        self.collect(weights, bins.map(|bin| bin as i16));
        std::array::from_fn(|i| {
            let first_alike = bins.iter().position(|&bin| bin == bins[i]).unwrap_or(i);
            finish(self.above[bins[i]], goals[i], &mut self.members[first_alike])
        })
    }

    /// Fills `above`, as far down as the goals need.
    fn accumulate(&mut self, weights: &[f32], goals: &[Goal]) {
        let mut bins = [0u64; LAST_BIN + 1];
        for (&place, weight) in self.places.iter().zip(weights) {
            bins[place as usize] += 1 << COUNT_SHIFT | u64::from(weight.to_bits() & FINE_MASK);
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

    /// Gives the first mention of each bin its `members`. They are few and scattered, so they are
    /// found through a bit mask: a branch for each weight would be mispredicted.
    fn collect<const N: usize>(&mut self, weights: &[f32], bins: [i16; N]) {
        self.members.resize_with(self.members.len().max(N), Vec::new);
        self.members.iter_mut().for_each(Vec::clear);
        for (places, weights) in
            self.places.as_chunks::<BATCH>().0.iter().zip(weights.chunks(BATCH))
        {
            let mut flags = [0u8; BATCH];
            for (flag, place) in flags.iter_mut().zip(places) {
                *flag = u8::from(bins.iter().fold(false, |wanted, bin| wanted | (bin == place)));
            }
            // The product gathers the low bits of eight bytes in its top byte.
            let pack = |bytes| u64::from_le_bytes(bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            let eights = flags.as_chunks::<8>().0.iter().rev();
            let mut mask = eights.fold(0, |mask, &bytes| mask << 8 | pack(bytes));
            while mask != 0 {
                let at = mask.trailing_zeros() as usize;
                let matches = bins.iter().map(|&bin| u32::from(bin == places[at]));
                let alike = matches.rev().fold(0, |all, bit| all << 1 | bit);
                self.members[alike.trailing_zeros() as usize].push(weights[at]);
                mask &= mask - 1;
            }
        }
    }
}

fn bin_of(weight: f32) -> i16 {
    (TOP_BIN as i16 - (weight.to_bits() as i32 >> FINE_BITS) as i16).min(LAST_BIN as i16)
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
            mass: cut.mass + crate::sum::total(heavy),
            lightest: heavy[middle],
        };
        (cut, members) = if with_heavy.reaches(goal) { (cut, heavy) } else { (with_heavy, light) };
    }
    rank(members);
    cut.extend_to(goal, members)
}
