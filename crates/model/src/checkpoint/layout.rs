//! The tensors that a config calls for, named without the prefix of the model's wrapper.

use crate::{Config, LayerKind};

pub(super) const EMBEDDINGS: &str = "embed_tokens.weight";

/// Names and shapes.
#[derive(Default)]
pub(super) struct Layout(pub(super) Vec<(String, Vec<usize>)>);

impl Layout {
    /// One layer, named from inside it.
    pub(super) fn of_layer(config: &Config, layer: usize) -> Self {
        let mut this = Self::default();
        this.add("input_layernorm.weight", &[config.hidden_size]);
        this.add("post_attention_layernorm.weight", &[config.hidden_size]);
        match config.layers[layer] {
            LayerKind::Attention { .. } => this.attention(config),
            LayerKind::DeltaNet => this.delta_net(config),
        }
        match config.experts_of(layer) {
            Some(experts) => {
                this.linear("mlp.gate", experts.count, config.hidden_size, false);
                for expert in 0..experts.count {
                    this.mlp(&format!("mlp.experts.{expert}"), config, experts.intermediate_size);
                }
            }
            None => this.mlp("mlp", config, config.intermediate_size),
        }
        this
    }

    fn attention(&mut self, config: &Config) {
        let (hidden, bias) = (config.hidden_size, config.bias);
        let queries = config.query_width() * (1 + usize::from(config.attention_gate));
        self.linear("self_attn.q_proj", queries, hidden, bias.qkv);
        self.linear("self_attn.k_proj", config.kv_width(), hidden, bias.qkv);
        self.linear("self_attn.v_proj", config.kv_width(), hidden, bias.qkv);
        self.linear("self_attn.o_proj", hidden, config.query_width(), bias.output);
        if config.qk_norm {
            self.add("self_attn.q_norm.weight", &[config.head_dim]);
            self.add("self_attn.k_norm.weight", &[config.head_dim]);
        }
    }

    fn delta_net(&mut self, config: &Config) {
        let (hidden, shape) = (config.hidden_size, config.delta_net);
        self.linear("linear_attn.in_proj_qkv", shape.channels(), hidden, false);
        self.linear("linear_attn.in_proj_z", shape.value_width(), hidden, false);
        self.linear("linear_attn.in_proj_b", shape.value_heads, hidden, false);
        self.linear("linear_attn.in_proj_a", shape.value_heads, hidden, false);
        self.linear("linear_attn.out_proj", hidden, shape.value_width(), false);
        self.add("linear_attn.conv1d.weight", &[shape.channels(), 1, shape.conv_width]);
        self.add("linear_attn.A_log", &[shape.value_heads]);
        self.add("linear_attn.dt_bias", &[shape.value_heads]);
        self.add("linear_attn.norm.weight", &[shape.value_dim]);
    }

    fn mlp(&mut self, name: &str, config: &Config, width: usize) {
        let (hidden, bias) = (config.hidden_size, config.bias.mlp);
        self.linear(&format!("{name}.gate_proj"), width, hidden, bias);
        self.linear(&format!("{name}.up_proj"), width, hidden, bias);
        self.linear(&format!("{name}.down_proj"), hidden, width, bias);
    }

    fn linear(&mut self, name: &str, outputs: usize, inputs: usize, bias: bool) {
        self.add(&format!("{name}.weight"), &[outputs, inputs]);
        if bias {
            self.add(&format!("{name}.bias"), &[outputs]);
        }
    }

    fn add(&mut self, name: &str, shape: &[usize]) {
        self.0.push((name.to_owned(), shape.to_vec()));
    }
}
