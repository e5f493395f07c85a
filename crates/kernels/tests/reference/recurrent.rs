use kvferry_kernels::{CausalConv, DeltaNet, DeltaShape};
use proptest::prelude::*;
use rand::SeedableRng;

use crate::*;

fn delta_rule(
    shape: DeltaShape,
    qkv: &[f32],
    width: usize,
    decay: &[f32],
    beta: &[f32],
) -> Vec<f64> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
    let mut state = vec![vec![0.0; key_dim]; value_heads * value_dim];
    let mut out = Vec::new();
    for (t, token) in qkv.chunks(width).enumerate() {
        let unit = |head: &[f32]| -> Vec<f64> {
            let length = (dot(head, head) + 1e-6).sqrt();
            head.iter().map(|x| f64::from(*x) / length).collect()
        };
        let (units, values) = token.split_at(2 * key_heads * key_dim);
        let units: Vec<_> = units.chunks(key_dim).map(unit).collect();
        for (i, (column, value)) in state.iter_mut().zip(values).enumerate() {
            let (gate, head) =
                (t * value_heads + i / value_dim, i / value_dim / (value_heads / key_heads));
            let (query, key) = (&units[head], &units[key_heads + head]);
            let read =
                |column: &[f64], by: &[f64]| column.iter().zip(by).map(|(a, b)| a * b).sum::<f64>();
            column.iter_mut().for_each(|cell| *cell *= f64::from(decay[gate]));
            let delta = (f64::from(*value) - read(column, key)) * f64::from(beta[gate]);
            column.iter_mut().zip(key).for_each(|(cell, key)| *cell += key * delta);
            out.push(read(column, query) / (key_dim as f64).sqrt());
        }
    }
    out
}

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn delta_net_carries_its_state(
        (key_heads, group) in (1..3usize, 1..3usize),
        (key_dim, value_dim) in (1..130usize, 1..130usize),
        (tokens, chunk) in (1..200usize, 1..150usize),
        seed: u64,
    ) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let heads = key_heads * group;
        let shape = DeltaShape { key_heads, value_heads: heads, key_dim, value_dim };
        let width = 2 * key_heads * key_dim + heads * value_dim;
        let qkv = uniform(rng, tokens * width, 1.0);
        let [decay, beta] = [0.3, 1.0].map(|bound| -> Vec<_> {
            uniform(rng, tokens * heads, bound).iter().map(|x| 1.0 - x.abs()).collect()
        });
        let want = delta_rule(shape, &qkv, width, &decay, &beta);
        for ctx in contexts() {
            let (mut net, mut out) = (DeltaNet::new(ctx, shape), vec![f32::NAN; want.len()]);
            let gates = decay.chunks(chunk * heads).zip(beta.chunks(chunk * heads));
            let chunks = qkv.chunks(chunk * width).zip(out.chunks_mut(chunk * heads * value_dim));
            for ((qkv, out), (decay, beta)) in chunks.zip(gates) {
                net.forward(qkv, decay, beta, out);
                let state = net.state();
                net = DeltaNet::new(ctx, shape);
                net.set_state(&state);
            }
            assert_close(ctx, &out, &want, |_| 1e-6);
        }
    }

    #[test]
    fn convolution_carries_its_history(
        (channels, width) in (1..3000usize, 1..6usize),
        (tokens, chunk) in (1..100usize, prop_oneof![1..4usize, 1..100usize]),
        seed: u64,
    ) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (x, weight) = (uniform(rng, tokens * channels, 1.0), uniform(rng, channels * width, 1.0));
        let want: Vec<_> = (0..x.len()).map(|i| {
            let past = x[..=i].iter().rev().step_by(channels);
            let taps = weight[i % channels * width..][..width].iter().rev();
            let sum: f64 = past.zip(taps).map(|(x, tap)| f64::from(*x) * f64::from(*tap)).sum();
            sum * sigmoid(sum)
        }).collect();
        for ctx in contexts() {
            let (mut conv, mut out) = (CausalConv::new(ctx, &weight, width), vec![f32::NAN; x.len()]);
            for (x, out) in x.chunks(chunk * channels).zip(out.chunks_mut(chunk * channels)) {
                conv.forward(x, out);
                let history = conv.history().to_vec();
                conv = CausalConv::new(ctx, &weight, width);
                conv.set_history(&history);
            }
            assert_close(ctx, &out, &want, |_| 2e-6);
        }
    }
}

#[test]
fn delta_state_is_keys_by_values_on_every_instruction_set() {
    let shape = DeltaShape { key_heads: 1, value_heads: 1, key_dim: 2, value_dim: 70 };
    let values = (0..70).map(|value| value as f32);
    let qkv: Vec<_> = [1.0, 0.0, 0.0, 1.0].into_iter().chain(values).collect();
    let want: Vec<_> = [0.0; 70].into_iter().chain((0..70).map(f64::from)).collect();
    for ctx in contexts() {
        let mut net = DeltaNet::new(ctx, shape);
        net.forward(&qkv, &[1.0], &[1.0], &mut [0.0; 70]);
        assert_close(ctx, &net.state(), &want, |_| 1e-4);
    }
}
