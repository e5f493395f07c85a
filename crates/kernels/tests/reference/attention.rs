use kvferry_kernels::{AttentionShape, KvStore};
use proptest::prelude::*;
use rand::SeedableRng;

use crate::*;

fn reference(shape: AttentionShape, queries: &[f32], keys: &[f32], values: &[f32]) -> Vec<f64> {
    let AttentionShape { query_heads, kv_heads, head_dim, scale, window } = shape;
    let mut out = Vec::new();
    for (row, query) in queries.chunks(head_dim).enumerate() {
        let (position, head) = (row / query_heads, row % query_heads / (query_heads / kv_heads));
        let first = (position + 1).saturating_sub(window.unwrap_or(usize::MAX));
        let starts = (first..=position).map(|key| (key * kv_heads + head) * head_dim);
        let weights: Vec<_> =
            starts.map(|at| (at, (dot(query, &keys[at..]) * f64::from(scale)).exp())).collect();
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        out.extend((0..head_dim).map(|channel| {
            weights.iter().map(|(at, weight)| weight * f64::from(values[at + channel])).sum::<f64>()
                / total
        }));
    }
    out
}

fn check(shape: AttentionShape, chunk: usize, queries: &[f32], keys: &[f32], values: &[f32]) {
    let want = reference(shape, queries, keys, values);
    let (wide, narrow) =
        (chunk * shape.query_heads * shape.head_dim, chunk * shape.kv_heads * shape.head_dim);
    for ctx in contexts() {
        let mut store = KvStore::new(ctx, shape);
        // What an earlier prompt left behind must not show.
        store.append(&vec![f32::NAN; keys.len()], &vec![f32::NAN; keys.len()]);
        store.clear();
        let mut out = vec![f32::NAN; queries.len()];
        let new = keys.chunks(narrow).zip(values.chunks(narrow));
        for ((queries, out), (keys, values)) in
            queries.chunks(wide).zip(out.chunks_mut(wide)).zip(new)
        {
            let position = store.len();
            store.append(keys, values);
            store.attend(queries, position, out);
        }
        assert_close(ctx, &out, &want, |_| tolerance(ctx, 2e-5, 4e-3));
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn attention_matches_in_any_chunks(
        (kv_heads, group) in (1..3usize, 1..4usize),
        head_dim in prop_oneof![3 => 1..40usize, 1 => Just(64usize), 1 => Just(256usize)],
        tokens in 1..450usize,
        chunk in prop_oneof![1..20usize, 1..450usize],
        window in proptest::option::of(1..250usize),
        sharpness in prop_oneof![Just(1.0f32), Just(20.0)],
        seed: u64,
    ) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (query_heads, scale) = (kv_heads * group, (head_dim as f32).sqrt().recip());
        let queries = uniform(rng, tokens * query_heads * head_dim, sharpness);
        let [keys, values] = [(); 2].map(|()| uniform(rng, tokens * kv_heads * head_dim, 1.0));
        check(AttentionShape { query_heads, kv_heads, head_dim, scale, window }, chunk, &queries, &keys, &values);
    }
}

#[test]
fn equal_weights_on_equal_values_do_not_overflow() {
    let shape =
        AttentionShape { query_heads: 1, kv_heads: 1, head_dim: 8, scale: 1.0, window: None };
    check(shape, 400, &[0.0; 3200], &[0.0; 3200], &[1.0; 3200]);
}
