//! Linear layers: weights packed once, then multiplied by chunks of tokens.

mod pack;
mod product;
mod weights;

use crate::Context;
use pack::{Packed, STRIP};
use product::Output;
pub use weights::Weights;

/// `x Wᵀ + bias`.
pub struct Linear {
    packed: Packed,
    bias: Option<Vec<f32>>,
    outputs: usize,
}

impl Linear {
    /// Packs `parts`, each `[outputs, inputs]`. Their outputs lie side by side in the result.
    pub fn new(ctx: Context, parts: &[Weights<'_>], inputs: usize) -> Self {
        let rows: Vec<_> = parts
            .iter()
            .flat_map(|part| (0..part.rows(inputs)).map(move |row| (*part, row)))
            .collect();
        let strips = rows.len().div_ceil(STRIP);
        let packed = Packed::new(ctx, inputs, strips, &|column| rows.get(column).copied());
        Self { packed, bias: None, outputs: rows.len() }
    }

    /// Adds one value to each output.
    #[must_use]
    pub fn with_bias(self, bias: Vec<f32>) -> Self {
        assert_eq!(bias.len(), self.outputs, "one bias for each output");
        Self { bias: Some(bias), ..self }
    }

    /// Values in a row of the result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The weights, `[outputs, inputs]`, and the bias. It must have been packed in `f32`.
    pub fn unpack(&self) -> (Vec<f32>, Option<&[f32]>) {
        (self.packed.unpack(self.outputs), self.bias.as_deref())
    }

    /// Writes the result for `x`, `[tokens, inputs]`, to `out`, `[tokens, outputs]`.
    pub fn forward(&self, x: &[f32], out: &mut [f32]) {
        product::run(&self.packed, x, out, self.outputs, Output::Store(self.bias.as_deref()));
    }

    /// Like [`Self::forward`], but adds to `out`.
    pub fn accumulate(&self, x: &[f32], out: &mut [f32]) {
        product::run(&self.packed, x, out, self.outputs, Output::Add(self.bias.as_deref()));
    }
}

/// `silu(x Gᵀ) * (x Uᵀ)`, without storing either product.
pub struct SwiGlu {
    packed: Packed,
    outputs: usize,
}

impl SwiGlu {
    /// Packs `gate` and `up`, both `[outputs, inputs]`.
    pub fn new(ctx: Context, gate: Weights<'_>, up: Weights<'_>, inputs: usize) -> Self {
        let outputs = gate.rows(inputs);
        assert_eq!(up.rows(inputs), outputs, "gate and up differ in shape");
        let half = STRIP / 2;
        let packed = Packed::new(ctx, inputs, outputs.div_ceil(half), &|column| {
            let row = column / STRIP * half + column % half;
            (row < outputs).then_some((if column % STRIP < half { gate } else { up }, row))
        });
        Self { packed, outputs }
    }

    /// Values in a row of the result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Writes the result for `x`, `[tokens, inputs]`, to `out`, `[tokens, outputs]`.
    pub fn forward(&self, x: &[f32], out: &mut [f32]) {
        product::run(&self.packed, x, out, self.outputs, Output::Gated);
    }
}
