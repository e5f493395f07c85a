//! The ways to choose the keys that a query attends to.

use std::fmt;
use std::str::FromStr;

/// A way to choose keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// For each query head, the keys with the largest scores.
    TopK,
    /// For each KV head, the pages with the most mass over its query heads.
    TopPages,
    /// For each KV head, the newest page, and those whose bound on the score is highest.
    Quest,
    /// The first four keys, and the latest.
    Window,
    /// For each KV head, the newest page and others at random.
    Random,
}

impl Policy {
    /// Every policy.
    pub const ALL: [Self; 5] =
        [Self::TopK, Self::TopPages, Self::Quest, Self::Window, Self::Random];

    pub(super) fn has_pages(self) -> bool {
        !matches!(self, Self::TopK | Self::Window)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(["top-k", "top-pages", "quest", "window", "random"][*self as usize])
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let name = name.trim().to_lowercase().replace('_', "-");
        let policy = Self::ALL.into_iter().find(|it| it.to_string() == name);
        policy.ok_or("expected top-k, top-pages, quest, window or random")
    }
}

/// One policy at one share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Variant {
    pub policy: Policy,
    pub keep: f64,
    /// 1 for a policy that chooses single keys.
    pub page_tokens: usize,
}

impl Variant {
    pub const DENSE: Self = Self { policy: Policy::Window, keep: 1.0, page_tokens: 1 };

    /// The keys, or pages, that a query may keep.
    pub fn budget(self, position: usize) -> usize {
        (self.keep * (position / self.page_tokens + 1) as f64).ceil() as usize
    }
}

/// Sets `kept` to the `count` highest of `ranks`, the later ones among equals.
pub(super) fn keep_highest(
    ranks: &[f32],
    count: usize,
    kept: &mut Vec<bool>,
    scratch: &mut Vec<f32>,
) {
    kept.clear();
    if count >= ranks.len() {
        return kept.resize(ranks.len(), true);
    }
    scratch.clear();
    scratch.extend_from_slice(ranks);
    let least = *scratch.select_nth_unstable_by(ranks.len() - count, f32::total_cmp).1;
    kept.extend(ranks.iter().map(|&rank| rank >= least));
    let surplus = kept.iter().filter(|&&it| it).count().saturating_sub(count);
    let ties = kept.iter_mut().zip(ranks).filter(|it| *it.1 == least);
    ties.take(surplus).for_each(|(kept, _)| *kept = false);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn the_highest_are_those_of_a_stable_sort(ranks in prop::collection::vec(1..9u8, 1..60), count in 1..70usize) {
            let (mut kept, mut order) = (Vec::new(), Vec::from_iter(0..ranks.len()));
            keep_highest(&Vec::from_iter(ranks.iter().map(|&it| f32::from(it))), count, &mut kept, &mut Vec::new());
            order.sort_by_key(|&at| ranks[at]);
            let expected: Vec<_> = order.into_iter().rev().take(count).collect();
            prop_assert!(kept.iter().enumerate().all(|(at, &kept)| kept == expected.contains(&at)));
        }
    }
}
