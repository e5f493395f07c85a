use kvferry_kernels::{Context, Linear, SwiGlu, Weights};

use super::{Loader, Norm, Scratch, gather};
use crate::Result;
use crate::config::Experts;

/// The second half of a layer: one gated MLP, or a mixture of them.
pub(crate) struct FeedForward {
    norm: Norm,
    mlps: Vec<Mlp>,
    router: Option<Router>,
}

impl FeedForward {
    pub(crate) fn load(model: &Loader<'_>, layer: usize) -> Result<Self> {
        let norm = model.layer(layer).norm("post_attention_layernorm")?;
        let weights = model.layer(layer).inside("mlp");
        let Some(experts) = model.config.experts_of(layer) else {
            return Ok(Self { norm, mlps: vec![Mlp::load(&weights)?], router: None });
        };
        // In transformers neither is a `Linear`, so bitsandbytes does not quantise them.
        let weights = weights.without_nf4();
        let router = Router { scores: weights.in_f32().linear("gate")?, experts: experts.clone() };
        let load = |expert| Mlp::load(&weights.inside(&format!("experts.{expert}")));
        let mlps = (0..experts.count).map(load).collect::<Result<_>>()?;
        Ok(Self { norm, mlps, router: Some(router) })
    }

    pub(crate) fn forward(&self, hidden: &mut [f32], scratch: &mut Scratch) {
        let (tokens, width) = (self.norm.tokens(hidden), self.norm.weight.len());
        let inner_width = self.mlps[0].scratch_width();
        let Some(router) = &self.router else {
            let [x, inner] = scratch.rows(tokens, [width, inner_width]);
            self.norm.forward(hidden, x);
            return self.mlps[0].down.accumulate(self.mlps[0].activate(x, inner), hidden);
        };

        let widths = [width, self.mlps.len(), width, inner_width];
        let [x, scores, rows, inner] = scratch.rows(tokens, widths);
        self.norm.forward(hidden, x);
        for (mlp, routed) in self.mlps.iter().zip(router.route(x, scores)) {
            if routed.is_empty() {
                continue;
            }
            let rows = &mut rows[..routed.len() * width];
            gather(x, routed.iter().map(|&(token, _)| token), width, rows);
            mlp.down.forward(mlp.activate(rows, &mut inner[..routed.len() * inner_width]), rows);
            for ((token, weight), row) in routed.into_iter().zip(rows.chunks_exact(width)) {
                for (sum, value) in hidden[token * width..].iter_mut().zip(row) {
                    *sum += weight * value;
                }
            }
        }
    }
}

struct Mlp {
    gate_and_up: GateAndUp,
    down: Linear,
}

enum GateAndUp {
    Fused(SwiGlu),
    /// The fused kernel takes no biases.
    Biased(Context, Box<[Linear; 2]>),
}

impl Mlp {
    fn load(weights: &Loader<'_>) -> Result<Self> {
        let gate_and_up = if weights.config.bias.mlp {
            let pair = [weights.linear("gate_proj")?, weights.linear("up_proj")?];
            GateAndUp::Biased(weights.context, Box::new(pair))
        } else {
            let ((gate, inputs), (up, _)) =
                (weights.matrix("gate_proj")?, weights.matrix("up_proj")?);
            let (gate, up) = (Weights::F32(&gate), Weights::F32(&up));
            GateAndUp::Fused(SwiGlu::new(weights.context, gate, up, inputs))
        };
        Ok(Self { gate_and_up, down: weights.linear("down_proj")? })
    }

    fn scratch_width(&self) -> usize {
        match &self.gate_and_up {
            GateAndUp::Fused(fused) => fused.outputs(),
            GateAndUp::Biased(_, pair) => 2 * pair[0].outputs(),
        }
    }

    /// `silu(gate(x)) * up(x)`, somewhere in `scratch`.
    fn activate<'a>(&self, x: &[f32], scratch: &'a mut [f32]) -> &'a [f32] {
        match &self.gate_and_up {
            GateAndUp::Fused(fused) => {
                fused.forward(x, scratch);
                scratch
            }
            GateAndUp::Biased(context, pair) => {
                let (gate, up) = scratch.split_at_mut(scratch.len() / 2);
                pair[0].forward(x, gate);
                pair[1].forward(x, up);
                context.silu_gate(up, gate);
                up
            }
        }
    }
}

struct Router {
    scores: Linear,
    experts: Experts,
}

impl Router {
    /// For each expert, the tokens that chose it and the weight that each gives it.
    fn route(&self, x: &[f32], scores: &mut [f32]) -> Vec<Vec<(usize, f32)>> {
        let Experts { count, per_token, renormalise, .. } = self.experts;
        self.scores.forward(x, scores);
        let mut routed = vec![Vec::new(); count];
        let mut ranking: Vec<_> = (0..count).collect();
        for (token, scores) in scores.chunks_exact(count).enumerate() {
            ranking.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let weight = |expert: &usize| (scores[*expert] - scores[ranking[0]]).exp();
            let counted = if renormalise { per_token } else { count };
            let total: f32 = ranking[..counted].iter().map(weight).sum();
            for expert in &ranking[..per_token] {
                routed[*expert].push((token, weight(expert) / total));
            }
        }
        routed
    }
}
