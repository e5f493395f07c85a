//! Every kernel, on every instruction set and in both arithmetics, against plain `f64` loops.

mod attention;
mod elementwise;
mod linear;
mod recurrent;
mod similarity;

use kvferry_kernels::{Context, Precision};
use proptest::test_runner::{Config, RngSeed};
use rand::Rng;
use rand::rngs::SmallRng;

fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    }
}

fn contexts() -> Vec<Context> {
    [Precision::F32, Precision::Bf16].into_iter().flat_map(Context::available).collect()
}

/// The error allowed, relative to the size of the operands.
fn tolerance(ctx: Context, float: f64, integer: f64) -> f64 {
    if ctx.arithmetic_name() == "f32" { float } else { integer }
}

fn uniform(rng: &mut SmallRng, len: usize, bound: f32) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-bound..bound)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[track_caller]
fn assert_close(ctx: Context, got: &[f32], want: &[f64], allowed: impl Fn(usize) -> f64) {
    assert_eq!(got.len(), want.len());
    for (i, (got, want)) in got.iter().zip(want).enumerate() {
        let allowed = allowed(i);
        assert!(
            (f64::from(*got) - want).abs() <= allowed,
            "{ctx:?} at {i}: {got} is not {want} ± {allowed}"
        );
    }
}
