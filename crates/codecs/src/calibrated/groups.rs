//! How many KV heads share their transforms.

/// The transforms may take this share of a prefill of 2,048 tokens, on each side.
const SHARE_OF_PREFILL: f64 = 0.075;
/// Wider groups would need far more text to be fitted to.
const MAX_GROUP_WIDTH: usize = 1024;

/// The most of the `held` KV heads of one rank that can form a group. `flops` is what a token costs
/// in a prefill of 2,048, for each attention layer. `None` if the codec cannot act on such heads.
pub fn group_heads([kv_heads, head_dim]: [usize; 2], held: usize, flops: f64) -> Option<usize> {
    (head_dim.is_multiple_of(16) && head_dim <= MAX_GROUP_WIDTH).then_some(())?;
    let cost = |width: usize| (4 * width * 2 * kv_heads * head_dim) as f64;
    let affordable = |width| width <= MAX_GROUP_WIDTH && cost(width) <= SHARE_OF_PREFILL * flops;
    let fits = |heads: &usize| held.is_multiple_of(*heads) && affordable(2 * heads * head_dim);
    Some((1..=held).rfind(fits).unwrap_or(1))
}
