//! The blocks that every architecture is made of. Each reads a chunk of the residual stream,
//! `[tokens, hidden]`, and adds its result to it.

mod angles;
mod attention;
mod cache;
mod delta_net;
mod feed_forward;
mod head;
mod layer;
mod loader;

pub(crate) use angles::Angles;
pub(crate) use attention::Attention;
pub use cache::LayerCache;
pub(crate) use delta_net::DeltaNet;
pub(crate) use feed_forward::FeedForward;
pub use head::Head;
pub(crate) use layer::{Layer, Mixer};
pub(crate) use loader::Loader;

use kvferry_kernels::Context;

/// An RMSNorm over rows as long as its weight.
pub(crate) struct Norm {
    context: Context,
    weight: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    fn forward(&self, x: &[f32], out: &mut [f32]) {
        self.context.rms_norm(x, &self.weight, self.epsilon, out);
    }

    pub(crate) fn in_place(&self, x: &mut [f32]) {
        self.context.rms_norm_in_place(x, &self.weight, self.epsilon);
    }

    /// Rows in `x`.
    fn tokens(&self, x: &[f32]) -> usize {
        x.len() / self.weight.len()
    }
}

/// Memory for a chunk's intermediate results, which all blocks reuse.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// For each width, `rows` rows of whatever was left there.
    pub(crate) fn rows<const N: usize>(
        &mut self,
        rows: usize,
        widths: [usize; N],
    ) -> [&mut [f32]; N] {
        const LINE: usize = 64 / size_of::<f32>();
        let padded = |width: usize| (rows * width).next_multiple_of(LINE);
        let needed = widths.map(padded).iter().sum::<usize>() + LINE;
        if self.0.len() < needed {
            self.0 = vec![0.0; needed];
        }
        // Each starts on a cache line, so that no vector load straddles two.
        let start = self.0.as_ptr().align_offset(64).min(LINE);
        let mut rest = &mut self.0[start..];
        widths.map(|width| {
            let (buffer, tail) = std::mem::take(&mut rest).split_at_mut(padded(width));
            rest = tail;
            &mut buffer[..rows * width]
        })
    }
}

/// Copies the rows `indices` of `from` to `into`.
pub(crate) fn gather(
    from: &[f32],
    indices: impl Iterator<Item = usize>,
    width: usize,
    into: &mut [f32],
) {
    for (index, row) in indices.zip(into.chunks_exact_mut(width)) {
        row.copy_from_slice(&from[index * width..][..width]);
    }
}
