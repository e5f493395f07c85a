//! A matrix as a checkpoint stores it.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A row-major `[outputs, inputs]` matrix, as checkpoints store it.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// Single precision.
    F32(&'a [f32]),
    /// Brain floats.
    Bf16(&'a [bf16]),
    /// Half precision.
    F16(&'a [f16]),
}

impl Weights<'_> {
    pub(super) fn rows(self, inputs: usize) -> usize {
        let len = match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        };
        assert!(inputs > 0 && len > 0 && len.is_multiple_of(inputs), "weights are not whole rows");
        len / inputs
    }

    pub(super) fn read_row(self, row: usize, out: &mut [f32]) {
        let range = row * out.len()..(row + 1) * out.len();
        match self {
            Self::F32(values) => out.copy_from_slice(&values[range]),
            Self::Bf16(values) => {
                // `half` branches on NaN here, which is several times slower.
                for (out, value) in out.iter_mut().zip(&values[range]) {
                    *out = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
            Self::F16(values) => values[range].convert_to_f32_slice(out),
        }
    }
}
