//! The shape of a gated delta net.

/// All zeros in a model without such layers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DeltaNetShape {
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) conv_width: usize,
}

impl DeltaNetShape {
    pub(crate) fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Queries, keys and values side by side.
    pub(crate) fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    /// Elements in the recurrent state, and in the convolution's.
    pub(crate) fn state_lengths(&self) -> [usize; 2] {
        [self.key_dim * self.value_width(), (self.conv_width - 1) * self.channels()]
    }
}
