//! Which requests are of like size.

use std::collections::BTreeMap;

/// Sizes are pooled beyond this many, as in a log of real traffic.
const MAX_SIZES: usize = 40;
/// They are pooled beyond this many, too, if most of them occur only once.
const MAX_LONE_SIZES: usize = 12;
/// A pool spans a factor of two. Where that gives fewer than this many pools, it is cut into as
/// many parts at most.
const FEW_POOLS: f64 = 6.0;

/// Numbers the groups of like sizes from 0, smallest first, and gives each of `bytes` its group.
pub fn like_sizes(bytes: impl Iterator<Item = u64> + Clone) -> Vec<usize> {
    let mut sizes = BTreeMap::new();
    bytes.clone().for_each(|size| *sizes.entry(size).or_insert(0) += 1);
    let lone = sizes.values().filter(|&&count| count == 1).count();
    let pooled = sizes.len() > if 2 * lone > sizes.len() { MAX_LONE_SIZES } else { MAX_SIZES };

    let smallest = sizes.keys().find(|&&size| size > 0).map_or(1.0, |&size| size as f64);
    let octaves = |size: u64| (size as f64 / smallest).log2();
    let span = sizes.keys().next_back().map_or(0.0, |&size| octaves(size));
    let parts = (FEW_POOLS / span).round().clamp(1.0, FEW_POOLS);
    let (mut groups, mut last_pool) = (0, None);
    for (&size, group) in &mut sizes {
        let pool = Some((octaves(size) * parts).floor());
        groups += usize::from(!pooled || pool != last_pool);
        (*group, last_pool) = (groups - 1, pool);
    }
    bytes.map(|size| sizes[&size]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(bytes: impl Iterator<Item = u64> + Clone) -> usize {
        like_sizes(bytes).into_iter().max().unwrap() + 1
    }

    #[test]
    fn a_sweep_keeps_its_sizes_and_traffic_is_pooled() {
        assert_eq!(like_sizes([9, 0, 8, 9].into_iter()), [2, 0, 1, 2]);
        assert_eq!(groups((0..60).map(|at| 100 + at % 30)), 30);
        assert_eq!(groups(100..6400), 6);
        assert_eq!(groups((0..20).map(|at| at * 1000)), 6);
        assert_eq!(groups(4100..8000), 6);
    }
}
