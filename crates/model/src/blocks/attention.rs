use kvferry_kernels::{AttentionShape, Context, KvStore, Linear};

use super::{Angles, Loader, Norm, Scratch};
use crate::Result;

/// Grouped-query attention, with the keys and values that it has seen.
pub(crate) struct Attention {
    context: Context,
    norm: Norm,
    query: Rotated,
    key: Rotated,
    value: Linear,
    gate: Option<Linear>,
    output: Linear,
    pub(crate) store: KvStore,
}

/// A chunk's queries and keys after their norm and RoPE, and its values. One row a token.
pub(crate) struct Projected<'a> {
    pub(crate) queries: &'a [f32],
    pub(crate) keys: &'a [f32],
    pub(crate) values: &'a [f32],
}

/// The projection to queries or to keys.
struct Rotated {
    context: Context,
    linear: Linear,
    head_norm: Option<Norm>,
    head_dim: usize,
}

impl Rotated {
    fn forward(&self, x: &[f32], angles: &Angles, out: &mut [f32]) {
        self.linear.forward(x, out);
        if let Some(norm) = &self.head_norm {
            norm.in_place(out);
        }
        let heads = self.linear.outputs() / self.head_dim;
        self.context.rope(out, heads, self.head_dim, &angles.cos, &angles.sin);
    }
}

impl Attention {
    pub(crate) fn load(layer: &Loader<'_>, window: Option<usize>) -> Result<Self> {
        let (config, context, weights) = (layer.config, layer.context, layer.inside("self_attn"));
        let head_dim = config.head_dim;
        let rotated = |linear, norm| -> Result<_> {
            let head_norm = config.qk_norm.then(|| weights.norm(norm)).transpose()?;
            Ok(Rotated { context, linear, head_norm, head_dim })
        };
        let (query, gate) = if config.attention_gate {
            let [query, gate] = weights.interleaved_linears("q_proj", head_dim)?;
            (query, Some(gate))
        } else {
            (weights.linear("q_proj")?, None)
        };
        let shape = AttentionShape {
            query_heads: config.heads,
            kv_heads: config.kv_heads,
            head_dim,
            scale: config.scale() as f32,
            window,
        };
        Ok(Self {
            context,
            norm: layer.norm("input_layernorm")?,
            query: rotated(query, "q_norm")?,
            key: rotated(weights.linear("k_proj")?, "k_norm")?,
            value: weights.linear("v_proj")?,
            gate,
            output: weights.linear("o_proj")?,
            store: KvStore::new(context, shape),
        })
    }

    /// Continues the sequence with the chunk `hidden`, whose positions `angles` is for.
    pub(crate) fn forward<'a>(
        &mut self,
        hidden: &mut [f32],
        angles: &Angles,
        scratch: &'a mut Scratch,
    ) -> Projected<'a> {
        self.forward_with(hidden, angles, scratch, |store, new, mixed| {
            let first = store.len();
            store.append(new.keys, new.values);
            store.attend(new.queries, first, mixed);
        })
    }

    /// Likewise, but `attend` mixes the values.
    pub(crate) fn forward_with<'a>(
        &mut self,
        hidden: &mut [f32],
        angles: &Angles,
        scratch: &'a mut Scratch,
        attend: impl FnOnce(&mut KvStore, Projected<'_>, &mut [f32]),
    ) -> Projected<'a> {
        let (wide, narrow) = (self.query.linear.outputs(), self.value.outputs());
        let gate_width = self.gate.as_ref().map_or(0, Linear::outputs);
        let widths = [self.norm.weight.len(), wide, narrow, narrow, wide, gate_width];
        let [x, queries, keys, values, mixed, gate] =
            scratch.rows(self.norm.tokens(hidden), widths);

        self.norm.forward(hidden, x);
        self.query.forward(x, angles, queries);
        self.key.forward(x, angles, keys);
        self.value.forward(x, values);
        attend(&mut self.store, Projected { queries, keys, values }, mixed);
        if let Some(projection) = &self.gate {
            projection.forward(x, gate);
            self.context.sigmoid_gate(mixed, gate);
        }
        self.output.accumulate(mixed, hidden);
        Projected { queries, keys, values }
    }

    /// Only the queries. For a last layer, whose output nobody reads.
    pub(crate) fn queries(
        &self,
        hidden: &[f32],
        angles: &Angles,
        scratch: &mut Scratch,
    ) -> Vec<f32> {
        let widths = [self.norm.weight.len(), self.query.linear.outputs()];
        let [x, queries] = scratch.rows(self.norm.tokens(hidden), widths);
        self.norm.forward(hidden, x);
        self.query.forward(x, angles, queries);
        queries.to_vec()
    }

    /// Likewise only the keys, and the values if `with_values`.
    pub(crate) fn keys<'a>(
        &self,
        hidden: &[f32],
        angles: &Angles,
        with_values: bool,
        scratch: &'a mut Scratch,
    ) -> Projected<'a> {
        let width = self.value.outputs();
        let widths = [self.norm.weight.len(), width, if with_values { width } else { 0 }];
        let [x, keys, values] = scratch.rows(self.norm.tokens(hidden), widths);
        self.norm.forward(hidden, x);
        self.key.forward(x, angles, keys);
        if with_values {
            self.value.forward(x, values);
        }
        Projected { queries: &[], keys, values }
    }
}
