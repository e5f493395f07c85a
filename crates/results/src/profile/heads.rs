//! Results for single query heads.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Means over the sampled queries of one query head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HeadProfile {
    /// The model's own layer index.
    pub layer: usize,
    /// The query head.
    pub qhead: usize,
    /// The KV head that it reads.
    pub kvgroup: usize,
    /// Where it looks.
    pub class: HeadClass,
    /// Share of the keys that holds 90% of the mass.
    pub f90: f64,
    /// Share of the keys that holds 99% of the mass.
    pub f99: f64,
    /// Mass of the largest key.
    pub top1: f64,
    /// Entropy of a row.
    pub entropy_bits: f64,
    /// Mass of the first 4 keys.
    pub first4_sink_mass: f64,
    /// Mass of the last 64 keys.
    pub last64_local_mass: f64,
    /// Mass of the keys between those two groups.
    pub distant_mass: f64,
}

/// Where a head puts its mass; see [`HeadClass::RULE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HeadClass {
    /// Mostly the first keys.
    Sink,
    /// Mostly the latest keys.
    Local,
    /// Needs keys from anywhere in the prompt.
    Retrieval,
}

impl HeadClass {
    /// Every class, in the order that tables show them.
    pub const ALL: [Self; 3] = [Self::Sink, Self::Local, Self::Retrieval];

    /// The rule of [`HeadClass::from_masses`], as result files state it.
    pub const RULE: &str = "retrieval if the keys outside the first 4 and the last 64 hold at \
        least 25% of the head's mean mass; otherwise sink if the first 4 hold more than the last \
        64; otherwise local";

    /// Classes a head by its mean masses.
    pub fn from_masses(sink: f64, local: f64, distant: f64) -> Self {
        if distant >= 0.25 {
            Self::Retrieval
        } else if sink > local {
            Self::Sink
        } else {
            Self::Local
        }
    }

    /// The name in result files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sink => "sink",
            Self::Local => "local",
            Self::Retrieval => "retrieval",
        }
    }
}
