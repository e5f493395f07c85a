//! What a runner says of its model.

use serde::Deserialize;

use super::Kind;

/// A model's shape, and how it is run.
#[derive(Clone, Debug, Deserialize)]
pub struct Description {
    /// A hub name or a folder.
    pub name: String,
    /// Who runs it.
    pub runner: Kind,
    /// In order, and never empty. It includes layers that read another's cache.
    pub attention: Vec<Attention>,
    /// Logits for each token.
    pub vocab_size: usize,
    /// The longest sequence that it takes.
    pub max_positions: usize,
    /// What a token costs in a prefill of 2,048.
    pub flops: f64,
    /// Tokens that pass through a layer at once.
    pub chunk: usize,
    /// The arithmetic, such as `f32`.
    pub precision: String,
    /// How the weights are held: `native`, or their quantisation.
    pub weights: String,
    /// The kernels, or the library and its GPU.
    pub backend: String,
    /// Where in the layer the queries are taken.
    pub q_is: String,
}

/// How one layer attends.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Attention {
    /// The model's own index of the layer.
    pub index: usize,
    /// Query heads.
    pub heads: usize,
    /// Heads of keys, and of values.
    pub kv_heads: usize,
    /// Channels in a query or a key.
    pub head_dim: usize,
    /// Channels in a value.
    pub value_dim: usize,
    /// What `q·k` is multiplied by.
    pub scale: f64,
    /// With a sliding window, a query sees this many keys, its own among them.
    pub window: Option<usize>,
    /// If set, a score becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// If not empty, each query head's softmax has this further score, which has no value.
    pub sinks: Vec<f32>,
}

/// Something that a layer keeps of a prompt. It travels as one [`kvferry_model::LayerCache`].
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct CachePart {
    /// The model's own index of the layer.
    pub layer: usize,
    /// What it holds.
    pub shape: CacheShape,
}

/// The kinds of cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum CacheShape {
    /// With the channels of one head's key, and of its value.
    Kv { heads: usize, widths: [usize; 2] },
    /// MLA's one vector for each token. It travels as keys without values.
    Latent { width: usize },
    /// With the numbers in the recurrent state, and in the convolution's inputs.
    State { lengths: [usize; 2] },
}

impl Description {
    /// For a result's `machine`.
    pub(crate) fn machine(&self) -> String {
        format!("{}, {}", kvferry_host::describe(), self.backend)
    }

    pub(crate) fn attention_layers(&self) -> Vec<usize> {
        self.attention.iter().map(|it| it.index).collect()
    }

    /// The attention layer with this index.
    pub fn layer(&self, index: usize) -> Option<&Attention> {
        self.attention.iter().find(|it| it.index == index)
    }
}

impl Attention {
    pub(crate) fn cap(&self, scores: &mut [f32]) {
        if let Some(cap) = self.soft_cap {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
    }
}
