//! The parts of a profile that flags add: other lengths, and generated tokens.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Interval, MetricTable};

/// Several context lengths of the same texts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Scaling {
    /// Shortest first. The last is the profile's own.
    pub by_length: Vec<LengthProfile>,
    /// For `n90` and `n99`, the power of the length by which their mean grows.
    pub exponent: IndexMap<String, Exponent>,
}

/// What a profile of one length alone would give.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LengthProfile {
    /// Tokens in the prompt.
    pub ctx: usize,
    /// Each metric over all rows.
    pub overall: MetricTable,
}

/// The least-squares slope of log keys against log length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Exponent {
    /// The mean of `by_text`.
    pub mean: f64,
    /// Its 95% confidence interval; null for one text.
    pub ci95: Option<Interval>,
    /// The slope of each text or passage.
    pub by_text: Vec<f64>,
}

/// The queries of the model's own greedy answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Generated {
    /// In all answers together.
    pub tokens: usize,
    /// The answer to the first prompt.
    pub first_answer: String,
    /// Each metric over their rows.
    pub overall: MetricTable,
    /// Likewise over as many of each prompt's last queries, which see about as many keys.
    pub prompt_end: MetricTable,
}
