use half::bf16;

/// All that one layer keeps of a prompt.
#[derive(Clone, Debug, PartialEq)]
pub enum LayerCache {
    /// Of an attention layer. Holds every token, also those that a sliding window has passed.
    Kv {
        /// `[tokens, kv_heads, head_dim]`, after their norm and RoPE.
        keys: Vec<bf16>,
        /// `[tokens, kv_heads, head_dim]`.
        values: Vec<bf16>,
    },
    /// Of a delta net.
    Recurrent {
        /// `[value heads, key dimension, value dimension]`.
        state: Vec<f32>,
        /// The convolution's last inputs, `[width - 1, q | k | v]`, oldest first.
        convolution: Vec<f32>,
    },
}

impl LayerCache {
    /// Its two halves, as they lie in memory.
    pub fn bytes(&self) -> [&[u8]; 2] {
        match self {
            Self::Kv { keys, values } => [keys, values].map(|it| bytemuck::cast_slice(it)),
            Self::Recurrent { state, convolution } => {
                [state, convolution].map(|it| bytemuck::cast_slice(it))
            }
        }
    }
}
