//! Taking RoPE off keys, and putting it back.

use kvferry_kernels::Context;
use serde::{Deserialize, Serialize};

/// How a layer rotates each head of its keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    /// The radians a position of each pair of channels. A layer without RoPE has none.
    pub frequencies: Vec<f32>,
    /// Whether pair `i` is channels `2i` and `2i + 1`, and not `i` and `i + frequencies.len()`.
    #[serde(default)]
    pub interleaved: bool,
    /// Those channels are counted from this one.
    #[serde(default)]
    pub rotary_start: usize,
}

/// The angles of some positions. It only turns, so it is undone exactly whatever the model does.
#[derive(Debug, Default)]
pub struct Rotation {
    rope: Rope,
    cos: Vec<f32>,
    sin: Vec<f32>,
    minus_sin: Vec<f32>,
}

impl Rotation {
    /// For keys at these positions.
    pub fn new(rope: &Rope, positions: impl Iterator<Item = u32>) -> Self {
        let angles = positions.flat_map(|at| rope.frequencies.iter().map(move |it| at as f32 * it));
        let (sin, cos): (Vec<_>, _) = angles.map(f32::sin_cos).unzip();
        Self { rope: rope.clone(), cos, minus_sin: sin.iter().map(|it| -it).collect(), sin }
    }

    pub(super) fn rope(&self) -> &Rope {
        &self.rope
    }

    /// `keys` is `[positions, heads, head_dim]`.
    pub fn remove(&self, context: Context, keys: &mut [f32], heads: usize, head_dim: usize) {
        self.turn(context, keys, heads, head_dim, &self.minus_sin);
    }

    /// Undoes [`Self::remove`].
    pub fn restore(&self, context: Context, keys: &mut [f32], heads: usize, head_dim: usize) {
        self.turn(context, keys, heads, head_dim, &self.sin);
    }

    fn turn(&self, context: Context, keys: &mut [f32], heads: usize, dim: usize, sin: &[f32]) {
        let Rope { ref frequencies, interleaved, rotary_start } = self.rope;
        let pairs = frequencies.len();
        if pairs == 0 || (!interleaved && rotary_start == 0) {
            return context.rope(keys, heads, dim, &self.cos, sin);
        }
        let (stride, gap) = if interleaved { (2, 1) } else { (1, pairs) };
        let angles = self.cos.chunks(pairs).zip(sin.chunks(pairs));
        for (token, (cos, sin)) in keys.chunks_mut(heads * dim).zip(angles) {
            for head in token.chunks_mut(dim) {
                for (at, (cos, sin)) in (rotary_start..).step_by(stride).zip(cos.iter().zip(sin)) {
                    let (low, high) = (head[at], head[at + gap]);
                    (head[at], head[at + gap]) = (low * cos - high * sin, high * cos + low * sin);
                }
            }
        }
    }
}
