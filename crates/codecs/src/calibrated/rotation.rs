//! Taking RoPE off keys, and putting it back.

use kvferry_kernels::Context;

/// The angles of some positions. It only turns, so it is undone exactly whatever the model does.
#[derive(Debug, Default)]
pub struct Rotation {
    cos: Vec<f32>,
    sin: Vec<f32>,
    minus_sin: Vec<f32>,
}

impl Rotation {
    /// `frequencies` has the radians a position of each pair of channels.
    pub fn new(frequencies: &[f32], positions: impl Iterator<Item = u32>) -> Self {
        let angles = positions.flat_map(|at| frequencies.iter().map(move |rate| at as f32 * rate));
        let (sin, cos): (Vec<_>, _) = angles.map(f32::sin_cos).unzip();
        Self { cos, minus_sin: sin.iter().map(|it| -it).collect(), sin }
    }

    /// `keys` is `[positions, heads, head_dim]`.
    pub fn remove(&self, context: Context, keys: &mut [f32], heads: usize, head_dim: usize) {
        context.rope(keys, heads, head_dim, &self.cos, &self.minus_sin);
    }

    /// Undoes [`Self::remove`].
    pub fn restore(&self, context: Context, keys: &mut [f32], heads: usize, head_dim: usize) {
        context.rope(keys, heads, head_dim, &self.cos, &self.sin);
    }
}
