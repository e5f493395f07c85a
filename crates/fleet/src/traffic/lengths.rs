//! A mix of prompt lengths.

use std::collections::BTreeMap;
use std::str::FromStr;

/// Each length, shortest first, with its share of the requests. Never empty.
#[derive(Debug, Clone, PartialEq)]
pub struct Lengths(Vec<(u64, f64)>);

impl Lengths {
    /// `None` if no length has any weight.
    fn weighted(weights: impl IntoIterator<Item = (u32, f64)>) -> Option<Self> {
        let mut sums = BTreeMap::new();
        for (tokens, weight) in weights.into_iter().filter(|it| it.0 > 0 && it.1 > 0.0) {
            *sums.entry(u64::from(tokens)).or_insert(0.0) += weight;
        }
        let total: f64 = sums.values().sum();
        (total > 0.0).then(|| Self(sums.into_iter().map(|(it, sum)| (it, sum / total)).collect()))
    }

    /// Each length with its share.
    pub fn shares(&self) -> &[(u64, f64)] {
        &self.0
    }

    /// The longest prompt's tokens.
    fn longest(&self) -> u64 {
        self.0[self.0.len() - 1].0
    }

    /// `count` lengths at evenly spaced quantiles.
    pub(super) fn evenly(&self, count: usize) -> Vec<u64> {
        let (mut lengths, mut so_far) = (Vec::with_capacity(count), 0.0);
        for &(tokens, share) in &self.0 {
            so_far += share;
            lengths.resize((so_far * count as f64).round() as usize, tokens);
        }
        lengths.resize(count, self.longest());
        lengths
    }
}

impl FromStr for Lengths {
    type Err = String;

    /// `512`, `512,4096` or `512:0.7,4096:0.3`. Weights need not add up to anything.
    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (tokens, weight) = entry.split_once(':').unwrap_or((entry, "1"));
            // `8,000` is eight thousand to the person who typed it.
            let tokens = Some(tokens.trim()).filter(|digits| !digits.starts_with('0'))?;
            let weight = weight.trim().trim_end_matches('%').parse().ok();
            Some((tokens.parse().ok()?, weight.filter(|it| (0.0..=1e12).contains(it))?))
        };
        let entries: Option<Vec<_>> = text.split(',').map(entry).collect();
        let weights = text.matches(':').count();
        let all_or_none = |entries: &Vec<_>| weights == 0 || weights == entries.len();
        entries.filter(all_or_none).and_then(Self::weighted).ok_or(
            "expected tokens from 1 to 4294967295 without separators, as in 8192; or several, each \
             with its share or none, as in 512:0.7,8192:0.3"
                .into(),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn weights_are_shares_however_they_are_written() {
        for text in ["8:1,2:3", "2:0.75, 8:0.25", "2:75%,8:25%,9:0", "2,2,8,2"] {
            assert_eq!(text.parse(), Ok(Lengths(vec![(2, 0.75), (8, 0.25)])), "{text}");
        }
        for text in ["", "0", "8,000", "2:0,7,8:0,3", "2:1,8", "2:nan", "2:0", "-1", "4294967296"] {
            assert!(text.parse::<Lengths>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn each_length_comes_as_often_as_its_share_says(
            weights in prop::collection::vec((1u32..20, 0.001..9.0), 1..30),
            count in 0usize..500,
        ) {
            let lengths = Lengths::weighted(weights).unwrap();
            let drawn = lengths.evenly(count);
            prop_assert_eq!(drawn.len(), count);
            for &(tokens, share) in lengths.shares() {
                let seen = drawn.iter().filter(|&&it| it == tokens).count() as f64;
                prop_assert!((seen - share * count as f64).abs() <= 1.0);
            }
        }
    }
}
