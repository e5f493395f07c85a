//! What a transfer could skip, once heads share KV and keys travel in pages.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MetricTable;

/// Concentration as a transfer sees it, measured on the prompt's last queries, which stand in
/// for the first steps of decoding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PageProfile {
    /// Tokens in a page.
    pub page_tokens: usize,
    /// How many of the prompt's last queries were used.
    pub last_queries: usize,
    /// For each scope, the share of keys (`keys90`, `keys99`) and of pages (`pages90`, `pages99`)
    /// in the union of the smallest sets that give each of its rows 90% and 99% of its mass.
    pub needed: BTreeMap<Scope, MetricTable>,
    /// The mean of `pages99` in each layer, for each scope.
    pub pages99_by_layer: BTreeMap<usize, BTreeMap<Scope, f64>>,
    /// Mass kept against share of pages kept.
    pub curves: MassCurves,
}

/// The rows that have to make do with one choice of keys or pages.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// One query head, one query.
    QueryHead,
    /// The query heads of one KV head, one query.
    KvHead,
    /// The query heads of one KV head, all the last queries.
    KvHeadAllQueries,
    /// All heads of a layer, all the last queries.
    LayerAllQueries,
}

impl Scope {
    /// Every scope, from the narrowest to the widest.
    pub const ALL: [Self; 4] =
        [Self::QueryHead, Self::KvHead, Self::KvHeadAllQueries, Self::LayerAllQueries];

    /// A label for tables and legends.
    pub fn label(self) -> &'static str {
        match self {
            Self::QueryHead => "query head, one query",
            Self::KvHead => "KV head, one query",
            Self::KvHeadAllQueries => "KV head, all queries",
            Self::LayerAllQueries => "layer, all queries",
        }
    }
}

/// The mean mass that survives when only the heaviest pages are kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MassCurves {
    /// The shares of pages kept, rising from 0 to 1.
    pub pages_kept: Vec<f64>,
    /// For each scope, the mass kept at each share, with pages ranked by the scope's pooled mass.
    pub mass_kept: BTreeMap<Scope, Vec<f64>>,
}
