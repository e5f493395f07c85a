use proptest::prelude::*;
use rand::SeedableRng;

use crate::*;

fn pairwise(x: &[f32], y: &[f32], f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    x.iter().zip(y).map(|(x, y)| f(f64::from(*x), f64::from(*y))).collect()
}

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn rms_norm(rows in 0..300usize, width in 1..300usize, seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (x, weight) = (uniform(rng, rows * width, 0.01), uniform(rng, width, 2.0));
        let want: Vec<_> = x.chunks(width).flat_map(|row| {
            let rms = (dot(row, row) / width as f64 + 1e-5).sqrt();
            pairwise(row, &weight, |x, weight| x / rms * weight)
        }).collect();
        for ctx in contexts() {
            let (mut out, mut in_place) = (vec![f32::NAN; x.len()], x.clone());
            ctx.rms_norm(&x, &weight, 1e-5, &mut out);
            ctx.rms_norm_in_place(&mut in_place, &weight, 1e-5);
            assert_close(ctx, &out, &want, |_| 3e-6);
            assert_eq!(out, in_place);
        }
    }

    #[test]
    fn gates(len in 0..70_000usize, bound in prop_oneof![Just(5.0f32), Just(300.0)], seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (x, gate) = (uniform(rng, len, 1.0), uniform(rng, len, bound));
        let by_sigmoid = pairwise(&x, &gate, |x, gate| x * sigmoid(gate));
        let by_silu = pairwise(&x, &gate, |x, gate| x * gate * sigmoid(gate));
        for ctx in contexts() {
            let (mut first, mut second) = (x.clone(), x.clone());
            ctx.sigmoid_gate(&mut first, &gate);
            ctx.silu_gate(&mut second, &gate);
            assert_close(ctx, &first, &by_sigmoid, |_| 3e-7);
            assert_close(ctx, &second, &by_silu, |_| 3e-7 * f64::from(bound));
        }
    }

    #[test]
    fn rope(tokens in 1..400usize, heads in 1..4usize, pairs in 1..40usize, rest in 0..9usize, seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let dim = 2 * pairs + rest;
        let x = uniform(rng, tokens * heads * dim, 1.0);
        let [cos, sin] = [(); 2].map(|()| uniform(rng, tokens * pairs, 1.0));
        let want: Vec<_> = (0..x.len()).map(|i| {
            let angle = i / (heads * dim) * pairs + i % dim % pairs;
            match i % dim / pairs {
                0 => dot(&[x[i], -x[i + pairs]], &[cos[angle], sin[angle]]),
                1 => dot(&[x[i], x[i - pairs]], &[cos[angle], sin[angle]]),
                _ => f64::from(x[i]),
            }
        }).collect();
        for ctx in contexts() {
            let mut out = x.clone();
            ctx.rope(&mut out, heads, dim, &cos, &sin);
            assert_close(ctx, &out, &want, |_| 3e-7);
        }
    }

    #[test]
    fn softmax_parts(len in 1..3000usize, seed: u64) {
        let x = uniform(&mut SmallRng::seed_from_u64(seed), len, 10.0);
        let max = x.iter().copied().fold(f32::MIN, f32::max);
        let want: Vec<_> = x.iter().map(|x| f64::from(x - max).exp()).collect();
        for ctx in contexts() {
            let mut out = x.clone();
            let total = ctx.exp_shifted(&mut out, max);
            assert_close(ctx, &out, &want, |i| 2e-6 * want[i]);
            assert!((total / want.iter().sum::<f64>() - 1.0).abs() < 5e-7);
        }
    }
}

#[test]
fn exp_is_exact_at_its_ends_and_keeps_nan() {
    for ctx in contexts() {
        let mut x = [3.0, -100.0, f32::NEG_INFINITY, f32::NAN];
        assert!(ctx.exp_shifted(&mut x, 3.0).is_nan());
        assert_eq!(x[..3], [1.0, 0.0, 0.0]);
    }
}
