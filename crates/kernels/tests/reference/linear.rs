use half::{bf16, f16};
use kvferry_kernels::{KeyPanels, Linear, SwiGlu, Weights};
use proptest::prelude::*;
use rand::SeedableRng;

use crate::*;

/// `x Wᵀ`, and for each result the product of its operands' lengths.
fn product(x: &[f32], weights: &[f32], inputs: usize) -> (Vec<f64>, Vec<f64>) {
    let pairs = x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(move |w| (x, w)));
    pairs.map(|(x, w)| (dot(x, w), (dot(x, x) * dot(w, w)).sqrt())).unzip()
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn linear_stores_and_accumulates(
        tokens in prop_oneof![0..8usize, 0..220usize],
        inputs in prop_oneof![1..40usize, 1..1700usize],
        outputs in 1..200usize,
        outlier in prop_oneof![Just(1.0f32), Just(1e4)],
        seed: u64,
    ) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (weights, bias) = (uniform(rng, outputs * inputs, 1.0), uniform(rng, outputs, 0.1));
        let mut x = uniform(rng, tokens * inputs, 1.0);
        x.iter_mut().step_by(inputs).for_each(|x| *x *= outlier);
        let (plain, size) = product(&x, &weights, inputs);
        let twice: Vec<_> = plain.iter().zip(bias.iter().cycle()).map(|(p, b)| 2.0 * p + f64::from(*b)).collect();
        for ctx in contexts() {
            let allowed = |i: usize| tolerance(ctx, 2e-6, 1e-4) * size[i] + 1e-7;
            let linear = Linear::new(ctx, &[Weights::F32(&weights)], inputs);
            let mut out = vec![f32::NAN; tokens * outputs];
            linear.forward(&x, &mut out);
            assert_close(ctx, &out, &plain, allowed);
            linear.with_bias(bias.clone()).accumulate(&x, &mut out);
            assert_close(ctx, &out, &twice, |i| 2.0 * allowed(i));
        }
    }

    #[test]
    fn swiglu_gates(tokens in 1..20usize, inputs in 1..900usize, outputs in 1..150usize, seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let x = uniform(rng, tokens * inputs, 3.0 / (inputs as f32).sqrt());
        let [gate, up] = [(); 2].map(|()| uniform(rng, outputs * inputs, 1.0));
        let [gates, ups] = [&gate, &up].map(|weights| product(&x, weights, inputs).0);
        let want: Vec<_> = gates.iter().zip(ups).map(|(g, u)| g * sigmoid(*g) * u).collect();
        for ctx in contexts() {
            let mut out = vec![f32::NAN; want.len()];
            SwiGlu::new(ctx, Weights::F32(&gate), Weights::F32(&up), inputs).forward(&x, &mut out);
            assert_close(ctx, &out, &want, |_| tolerance(ctx, 2e-5, 4e-3));
        }
    }

    #[test]
    fn scores_are_exact_in_any_arithmetic(
        rows in 1..20usize, dim in 1..130usize, count in 1..200usize, hidden in 0..70usize, seed: u64,
    ) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (queries, keys) = (uniform(rng, rows * dim, 1.0), uniform(rng, count * (dim + 3), 1.0));
        let visible = count.saturating_sub(hidden);
        let dense: Vec<_> = keys.chunks(dim + 3).take(visible).flat_map(|key| &key[..dim]).map(|k| k * 0.5).collect();
        let (want, size) = product(&queries, &dense, dim);
        for ctx in contexts() {
            let mut out = vec![f32::NAN; want.len()];
            KeyPanels::new(ctx, &keys, dim + 3, dim, count).scores(&queries, visible, 0.5, &mut out);
            assert_close(ctx, &out, &want, |i| 1e-6 * size[i]);
        }
    }
}

#[test]
fn parts_of_any_type_lie_side_by_side() {
    let (brain, half) = ([1.0, 2.0].map(bf16::from_f32), [3.0, 4.0].map(f16::from_f32));
    for ctx in contexts() {
        let parts = [Weights::Bf16(&brain), Weights::F32(&[0.0, 0.0]), Weights::F16(&half)];
        let mut out = [f32::NAN; 3];
        Linear::new(ctx, &parts, 2).with_bias(vec![0.0, 7.0, 0.0]).forward(&[1.0, 10.0], &mut out);
        assert_close(ctx, &out, &[21.0, 7.0, 43.0], |_| 2e-3);
    }
}

#[test]
fn parallel_operands_of_any_size_do_not_overflow() {
    for ctx in contexts() {
        for (inputs, value) in [(1, 1.0), (768, 1e-9), (768, -1.0), (5000, 1e9f32)] {
            let (x, mut out) = (vec![value; inputs], [0.0]);
            Linear::new(ctx, &[Weights::F32(&x)], inputs).forward(&x, &mut out);
            assert_close(ctx, &out, &[dot(&x, &x)], |_| 1e-3 * dot(&x, &x));
        }
    }
}

#[test]
fn a_token_that_is_not_finite_spoils_its_own_row_only() {
    for ctx in contexts() {
        let mut out = [0.0; 3];
        Linear::new(ctx, &[Weights::F32(&[1.0])], 1)
            .forward(&[f32::NAN, 2.0, f32::INFINITY], &mut out);
        assert!(
            out[0].is_nan() && (out[1] - 2.0).abs() < 1e-3 && !out[2].is_finite(),
            "{ctx:?}: {out:?}"
        );
    }
}
