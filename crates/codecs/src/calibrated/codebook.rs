//! What is fitted to a model, ready for use.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use kvferry_kernels::Context;
use serde::{Deserialize, Serialize};

use super::Rope;
use super::transform::{Matrices, Transform};

/// What `kvferry calibrate` has fitted to one model. Clones share it.
#[derive(Clone)]
pub struct Codebook(pub(super) Arc<Contents>);

pub(super) struct Contents {
    pub id: String,
    pub facts: Facts,
    pub layers: BTreeMap<u32, Layer>,
}

/// What a codebook says of itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// The model's name, for people.
    pub model: String,
    /// The fingerprint of its weights.
    pub weights: String,
    /// In a layer.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// So many KV heads share their transforms, and must be on one rank.
    pub group_heads: usize,
    /// The distance between the levels to which coefficients are rounded.
    pub step: f32,
    /// How many times smaller than bf16 it made passages that it was not fitted to.
    pub ratio: f64,
    /// The mean KL that it caused there, in nats.
    pub mean_kl: f64,
    /// The attention layers.
    pub layers: Vec<LayerFacts>,
}

/// One attention layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LayerFacts {
    /// The model's own index.
    pub index: u32,
    /// The earlier layer that it is predicted from, and that no other layer is.
    pub after: Option<u32>,
    /// How it rotates its keys.
    #[serde(flatten)]
    pub rope: Rope,
    /// The maps take keys and values in these units, which keeps their entries within f16.
    #[serde(default = "ones")]
    pub units: [f32; 2],
}

fn ones() -> [f32; 2] {
    [1.0; 2]
}

/// One layer's transforms, packed for this CPU.
pub struct Layer {
    /// What the codebook says of it.
    pub facts: LayerFacts,
    pub(super) context: Context,
    pub(super) head_dim: usize,
    pub(super) groups: Vec<Transform>,
}

impl Layer {
    /// `groups` are in the order of their heads.
    pub fn new(context: Context, facts: LayerFacts, head_dim: usize, groups: &[Matrices]) -> Self {
        let context = context.with_f32();
        let groups = groups.iter().map(|matrices| Transform::new(context, matrices)).collect();
        Self { facts, context, head_dim, groups }
    }

    /// The channels of one head's key or value.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// The channels of one group's keys and values.
    pub fn width(&self) -> usize {
        self.groups[0].width()
    }

    /// The transforms of these heads, which are whole groups.
    pub(crate) fn groups_of(&self, heads: &Range<u32>) -> &[Transform] {
        let size = self.width() / 2 / self.head_dim;
        &self.groups[heads.start as usize / size..heads.end as usize / size]
    }
}

impl Codebook {
    /// Tells it from every other codebook.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The fingerprint of the weights that it was fitted to; empty if they were in no files.
    pub fn weights(&self) -> &str {
        &self.0.facts.weights
    }

    #[doc(hidden)]
    pub fn facts(&self) -> &Facts {
        &self.0.facts
    }

    #[doc(hidden)]
    pub fn layer(&self, index: u32) -> Option<&Layer> {
        self.0.layers.get(&index)
    }
}

impl Facts {
    /// The tensor-parallel degrees at which each rank holds whole groups.
    pub fn degrees(&self) -> Vec<usize> {
        let groups = self.kv_heads / self.group_heads;
        (1..=groups).filter(|&degree| groups.is_multiple_of(degree)).collect()
    }
}

impl fmt::Debug for Codebook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Codebook")
            .field("id", &self.0.id)
            .field("model", &self.0.facts.model)
            .finish()
    }
}
