use kvferry_kernels::{self as kernels, CausalConv, Context, DeltaShape, Linear};

use super::{Loader, Norm, Scratch};
use crate::Result;

/// A gated delta net, with its state after the tokens that it has seen.
pub(crate) struct DeltaNet {
    context: Context,
    norm: Norm,
    qkv: Linear,
    gate: Linear,
    /// How much of the state a token forgets, and how strongly it writes, before their activations.
    forget: Linear,
    write: Linear,
    /// For each value head, `exp(A_log)` and `dt_bias`.
    decay: Vec<(f32, f32)>,
    head_norm: Norm,
    output: Linear,
    pub(crate) convolution: CausalConv,
    pub(crate) recurrence: kernels::DeltaNet,
}

impl DeltaNet {
    pub(crate) fn load(layer: &Loader<'_>) -> Result<Self> {
        let (context, weights) = (layer.context, layer.inside("linear_attn"));
        let shape = layer.config.delta_net;
        let heads = DeltaShape {
            key_heads: shape.key_heads,
            value_heads: shape.value_heads,
            key_dim: shape.key_dim,
            value_dim: shape.value_dim,
        };
        let rates = weights.tensor("A_log")?.into_iter().map(f32::exp);
        Ok(Self {
            context,
            norm: layer.norm("input_layernorm")?,
            qkv: weights.linear("in_proj_qkv")?,
            gate: weights.linear("in_proj_z")?,
            forget: weights.in_f32().linear("in_proj_a")?,
            write: weights.in_f32().linear("in_proj_b")?,
            decay: rates.zip(weights.tensor("dt_bias")?).collect(),
            head_norm: weights.plain_norm("norm")?,
            output: weights.linear("out_proj")?,
            convolution: CausalConv::new(
                context,
                &weights.tensor("conv1d.weight")?,
                shape.conv_width,
            ),
            recurrence: kernels::DeltaNet::new(context, heads),
        })
    }

    /// Continues the sequence with the chunk `hidden`.
    pub(crate) fn forward(&mut self, hidden: &mut [f32], scratch: &mut Scratch) {
        let (channels, values, heads) = (self.qkv.outputs(), self.gate.outputs(), self.decay.len());
        let widths = [self.norm.weight.len(), channels, channels, values, heads, heads];
        let [x, projected, qkv, gate, decay, beta] = scratch.rows(self.norm.tokens(hidden), widths);

        self.norm.forward(hidden, x);
        self.qkv.forward(x, projected);
        self.convolution.forward(projected, qkv);
        self.forget.forward(x, decay);
        for (decay, (rate, bias)) in decay.iter_mut().zip(self.decay.iter().cycle()) {
            *decay = (-rate * softplus(*decay + bias)).exp();
        }
        self.write.forward(x, beta);
        beta.iter_mut().for_each(|beta| *beta = 1.0 / (1.0 + (-*beta).exp()));

        let mixed = &mut projected[..gate.len()];
        self.recurrence.forward(qkv, decay, beta, mixed);
        self.head_norm.in_place(mixed);
        self.gate.forward(x, gate);
        self.context.silu_gate(mixed, gate);
        self.output.accumulate(mixed, hidden);
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
