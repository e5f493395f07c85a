//! The shape of an attention layer.

/// One attention layer's geometry.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// Query head `h` reads KV head `h / (query_heads / kv_heads)`.
    pub query_heads: usize,
    /// Heads of keys, and of values.
    pub kv_heads: usize,
    /// Values in one head of a query, key or value.
    pub head_dim: usize,
    /// Multiplies `q·k` before the softmax. Positive.
    pub scale: f32,
    /// How many keys a query sees, its own among them. `None` is all.
    pub window: Option<usize>,
}
