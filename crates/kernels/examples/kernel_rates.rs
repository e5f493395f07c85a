//! Prints the rate of each heavy kernel on the shapes of real models, beside the CPU's peak.
//!
//! An argument keeps only the lines that contain it: `peak` prints the peaks alone.

use std::time::Instant;

use kvferry_kernels::{
    AttentionShape, Context, DeltaNet, DeltaShape, IsaError, KvStore, Linear, Precision, SwiGlu,
    Weights,
};

const TOKENS: usize = 1024;

/// Times a kernel and returns its operations a second.
type Case = fn(Context) -> f64;

const CASES: [(&str, Case); 10] = [
    ("peak", |ctx| (0..8).map(|_| ctx.measure_peak()).fold(0.0, f64::max)),
    ("smollm2 linear 576 -> 960", |ctx| linear(ctx, 576, 960)),
    ("smollm2 swiglu 576 -> 1536", |ctx| swiglu(ctx, 576, 1536)),
    ("smollm2 linear 1536 -> 576", |ctx| linear(ctx, 1536, 576)),
    ("smollm2 attention, first chunk", |ctx| attention(ctx, [9, 3, 64], 0)),
    ("smollm2 attention after 4096", |ctx| attention(ctx, [9, 3, 64], 4096)),
    ("qwen3.5 swiglu 2560 -> 9216", |ctx| swiglu(ctx, 2560, 9216)),
    ("qwen3.5 linear 9216 -> 2560", |ctx| linear(ctx, 9216, 2560)),
    ("qwen3.5 attention after 4096", |ctx| attention(ctx, [16, 4, 256], 4096)),
    ("qwen3.5 delta net", delta_net),
];

fn main() -> Result<(), IsaError> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    for ctx in [Context::new(Precision::F32)?, Context::new(Precision::Bf16)?] {
        for (name, case) in CASES {
            let label = format!("{} {} {name}", ctx.isa_name(), ctx.arithmetic_name());
            if label.contains(&filter) {
                println!("{label:<48} {:7.1} GFLOP/s", rayon::scope(|_| case(ctx)) / 1e9);
            }
        }
    }
    Ok(())
}

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i * 7919 % 1009) as f32 / 1009.0 - 0.5).collect()
}

/// The best rate of at least two runs and a quarter of a second.
fn rate(operations: usize, mut run: impl FnMut()) -> f64 {
    let mut times = Vec::new();
    while times.len() < 2 || times.iter().sum::<f64>() < 0.25 {
        let start = Instant::now();
        run();
        times.push(start.elapsed().as_secs_f64());
    }
    operations as f64 / times.into_iter().fold(f64::MAX, f64::min)
}

fn linear(ctx: Context, inputs: usize, outputs: usize) -> f64 {
    let layer = Linear::new(ctx, &[Weights::F32(&values(inputs * outputs))], inputs);
    let (x, mut out) = (values(TOKENS * inputs), values(TOKENS * outputs));
    rate(2 * TOKENS * inputs * outputs, || layer.accumulate(&x, &mut out))
}

fn swiglu(ctx: Context, inputs: usize, outputs: usize) -> f64 {
    let weights = values(inputs * outputs);
    let layer = SwiGlu::new(ctx, Weights::F32(&weights), Weights::F32(&weights), inputs);
    let (x, mut out) = (values(TOKENS * inputs), values(TOKENS * outputs));
    rate(4 * TOKENS * inputs * outputs, || layer.forward(&x, &mut out))
}

fn attention(ctx: Context, [query_heads, kv_heads, head_dim]: [usize; 3], past: usize) -> f64 {
    let shape = AttentionShape { query_heads, kv_heads, head_dim, scale: 0.125, window: None };
    let (mut store, kv) = (KvStore::new(ctx, shape), values((past + TOKENS) * kv_heads * head_dim));
    store.append(&kv, &kv);
    let queries = values(TOKENS * query_heads * head_dim);
    let mut out = queries.clone();
    rate(4 * queries.len() * (past + TOKENS / 2), || store.attend(&queries, past, &mut out))
}

fn delta_net(ctx: Context) -> f64 {
    let shape = DeltaShape { key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128 };
    let (mut net, gates) = (DeltaNet::new(ctx, shape), vec![0.9; TOKENS * 32]);
    let (qkv, mut out) = (values(TOKENS * 8192), values(TOKENS * 4096));
    rate(7 * out.len() * 128, || net.forward(&qkv, &gates, &gates, &mut out))
}
