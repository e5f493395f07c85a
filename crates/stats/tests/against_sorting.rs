//! Every statistic against a plain reference that sorts, in `f64`.

use std::collections::BTreeSet;

use kvferry_kernels::{Context, Precision};
use kvferry_stats::{Analyzer, Demand, NotFinite, PAGE_TOKENS, PAGES_KEPT, Row, Spread};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The analyzer's weights are `f32`.
const ROUNDING: f64 = 2e-6;

fn analyzer() -> Analyzer {
    Analyzer::new(Context::new(Precision::F32).unwrap())
}

/// The mass of every key from the prompt's first.
fn masses(first_key: usize, scores: &[f32]) -> Vec<f64> {
    let largest = f64::from(scores.iter().copied().fold(f32::MIN, f32::max));
    let weights = scores.iter().map(|&score| (f64::from(score) - largest).exp());
    let total: f64 = weights.clone().sum();
    std::iter::repeat_n(0.0, first_key).chain(weights.map(|weight| weight / total)).collect()
}

fn by_page(masses: &[f64]) -> Vec<f64> {
    masses.chunks(PAGE_TOKENS).map(|page| page.iter().sum()).collect()
}

/// Indices from the heaviest down; the later first among equals.
fn ranking(masses: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..masses.len()).rev().collect();
    order.sort_by(|&a, &b| masses[b].total_cmp(&masses[a]));
    order
}

fn smallest_set(masses: &[f64], goal: f64) -> Vec<usize> {
    let mut held = 0.0;
    let short = |&index: &usize| {
        held += masses[index];
        held - masses[index] < goal
    };
    ranking(masses).into_iter().take_while(short).collect()
}

fn heaviest(masses: &[f64], count: usize) -> f64 {
    ranking(masses).iter().take(count).map(|&index| masses[index]).sum()
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= ROUNDING, "{actual} is not {expected}");
}

fn assert_spread(spread: &Spread, masses: &[f64]) {
    for (i, goal) in [0.9, 0.99].into_iter().enumerate() {
        let [least, most] = [-ROUNDING, ROUNDING].map(|by| smallest_set(masses, goal + by).len());
        assert!((least..=most).contains(&spread.fewest[i]), "{spread:?}: not {least}..={most}");
        assert_eq!(spread.share[i], spread.fewest[i] as f64 / masses.len() as f64);
    }
    for (top, count) in spread.top.into_iter().zip([1, 8, 64]) {
        assert_close(top, heaviest(masses, count));
    }
}

/// Rows from flat to one-hot, with and without ties.
fn scores() -> impl Strategy<Value = Vec<f32>> {
    let width = prop::sample::select(vec![0.0f32, 0.01, 1.0, 4.0, 12.0, 300.0, 3e38]);
    let len = prop_oneof![2..70usize, 70..900usize];
    let unit = len.prop_flat_map(|len| prop::collection::vec(-1.0f32..1.0, len));
    (unit, width, any::<bool>()).prop_map(|(unit, width, tied)| {
        unit.into_iter().map(|x| width * if tied { (x * 4.0).round() / 4.0 } else { x }).collect()
    })
}

fn first_key() -> impl Strategy<Value = usize> {
    prop_oneof![Just(0), 0..40usize]
}

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn row_metrics_match(rows in prop::collection::vec((first_key(), scores()), 3)) {
        let mut analyzer = analyzer();
        for (first_key, scores) in rows {
            let metrics = analyzer.metrics(Row { first_key, scores: &scores }).unwrap();
            let all = masses(first_key, &scores);
            assert_spread(&metrics.all, &all);
            assert_spread(&metrics.noself, &masses(first_key, &scores[..scores.len() - 1]));
            let local_start = all.len().saturating_sub(64);
            assert_close(metrics.self_mass, all[all.len() - 1]);
            assert_close(metrics.sink_mass, all.iter().take(4).sum());
            assert_close(metrics.local_mass, all[local_start..].iter().sum());
            assert_close(metrics.distant_mass, all[..local_start].iter().skip(4).sum());
            let entropy: f64 = all.iter().filter(|&&p| p > 0.0).map(|p| -p * p.log2()).sum();
            prop_assert!((metrics.entropy_bits - entropy).abs() < 1e-5);
        }
    }

    #[test]
    fn merged_demand_matches(
        rows in prop::collection::vec(
            (first_key(), prop::collection::vec(-6.0f32..6.0, 1..400)), 1..5),
    ) {
        let mut analyzer = analyzer();
        let (mut one, mut merged) = (Demand::default(), Demand::default());
        let mut unions: [BTreeSet<usize>; 4] = Default::default();
        let keys = rows.iter().map(|(first_key, scores)| first_key + scores.len()).max().unwrap();
        let mut pooled = vec![0.0; keys.div_ceil(PAGE_TOKENS)];
        for (first_key, scores) in &rows {
            let alone = analyzer.demand(Row { first_key: *first_key, scores }, &mut one).unwrap();
            prop_assert_eq!(alone, analyzer.concentration(&one));
            merged.merge(&one);
            let keys = masses(*first_key, scores);
            let pages = by_page(&keys);
            let goals = [(&keys, 0.9), (&keys, 0.99), (&pages, 0.9), (&pages, 0.99)];
            for (union, (masses, goal)) in unions.iter_mut().zip(goals) {
                union.extend(smallest_set(masses, goal));
            }
            pooled.iter_mut().zip(&pages).for_each(|(sum, mass)| *sum += mass / rows.len() as f64);
        }
        let concentration = analyzer.concentration(&merged);
        let sizes = [keys, keys, pooled.len(), pooled.len()];
        for ((share, union), size) in concentration.needed.into_iter().zip(unions).zip(sizes) {
            prop_assert_eq!(share, union.len() as f64 / size as f64);
        }
        for (kept, share) in concentration.mass_kept.into_iter().zip(PAGES_KEPT) {
            let pages = share * pooled.len() as f64;
            let [low, high] = [0, 1].map(|more| heaviest(&pooled, pages as usize + more));
            assert_close(kept, low + (high - low) * pages.fract());
        }
    }

    #[test]
    fn a_score_that_is_not_finite_is_an_error(
        mut scores in scores(),
        place in any::<prop::sample::Index>(),
        bad in prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
    ) {
        *place.get_mut(&mut scores) = bad;
        let (mut analyzer, row) = (analyzer(), Row { first_key: 0, scores: &scores });
        prop_assert_eq!(analyzer.metrics(row), Err(NotFinite));
        prop_assert_eq!(analyzer.demand(row, &mut Demand::default()), Err(NotFinite));
    }
}

#[test]
fn a_flat_row_needs_exactly_its_share_of_keys() {
    let row = Row { first_key: 0, scores: &vec![0.5; 100_000] };
    let mut analyzer = analyzer();
    assert_eq!(analyzer.metrics(row).unwrap().all.fewest, [90_000, 99_000]);
    assert_eq!(analyzer.demand(row, &mut Demand::default()).unwrap().needed[..2], [0.9, 0.99]);
}

#[test]
fn a_window_of_one_key_leaves_nothing_for_noself() {
    let metrics = analyzer().metrics(Row { first_key: 9, scores: &[3.0] }).unwrap();
    assert_eq!((metrics.all.share, metrics.self_mass, metrics.sink_mass), ([0.1; 2], 1.0, 0.0));
    assert_eq!(metrics.noself, Spread::default());
}
