//! Shares a request's bits out among layers, heads and pages.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::block::{BITS, MAX_ROWS};

/// The budget, which is that of `Int4`.
const MEAN_BITS: u8 = 4;
/// For the first page, which holds the attention sinks, and for the latest tokens.
const EDGE_BITS: u8 = 8;
const RECENT_TOKENS: u32 = 64;
/// Below this the error stops behaving like noise, and a head that wakes up finds nothing.
const LEAST_BITS: u8 = 3;
/// An error in a key costs this many times what one in a value does.
const KEY_WEIGHT: f64 = 4.0;

/// How much one query head reads the middle of a prompt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HeadDemand {
    /// The model's own index of its layer.
    pub layer: u32,
    /// The KV head that it reads.
    pub kv_head: u32,
    /// Its mean mass outside the first 4 and the last 64 keys: a profile's `distant_mass`.
    pub distant_mass: f64,
}

/// What an error costs in each KV head.
#[derive(Debug, Clone, PartialEq)]
pub struct Guide(Arc<BTreeMap<(u32, u32), f64>>);

impl Guide {
    /// From one entry for each query head. A mass that is no number counts as 1.
    pub fn new(heads: impl IntoIterator<Item = HeadDemand>) -> Self {
        let mut costs = BTreeMap::new();
        for HeadDemand { layer, kv_head, distant_mass } in heads {
            let mass = if distant_mass.is_nan() { 1.0 } else { distant_mass.clamp(0.0, 1.0) };
            *costs.entry((layer, kv_head)).or_default() += mass * mass;
        }
        Self(Arc::new(costs))
    }

    /// Whether the profile says anything about this KV head.
    #[doc(hidden)]
    pub fn knows(&self, layer: u32, kv_head: u32) -> bool {
        self.0.contains_key(&(layer, kv_head))
    }

    /// Pays for the edges first. Each further bit then goes where it removes the most error, which
    /// it quarters.
    pub(crate) fn allot(&self, tokens: Range<u32>) -> BitTable {
        let (count, group) = (tokens.len() as u32, MAX_ROWS as u32);
        let first = if tokens.start < group { group } else { 0 };
        let recent_from = tokens.end.saturating_sub(RECENT_TOKENS) / group * group;
        let edge = u64::from(first + tokens.end - recent_from);
        let spare = (u64::from(count) * u64::from(MEAN_BITS - LEAST_BITS))
            .checked_sub(edge * u64::from(EDGE_BITS - LEAST_BITS));
        let Some(spare) = spare else { return BitTable::uniform(MEAN_BITS) };

        let parts = 2 * self.0.len();
        let affordable = spare * parts as u64 / (u64::from(count) - edge);
        let costs = self.0.values().flat_map(|&cost| [KEY_WEIGHT * cost, cost]);
        let steps = 0..i32::from(EDGE_BITS - LEAST_BITS);
        let mut gains: Vec<_> = (costs.enumerate())
            .flat_map(|(part, cost)| steps.clone().map(move |step| (cost / 4f64.powi(step), part)))
            .collect();
        gains.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut bits = vec![LEAST_BITS; parts];
        gains.iter().take(affordable as usize).for_each(|&(_, part)| bits[part] += 1);
        let heads = self.0.keys().copied().zip(bits.as_chunks().0.iter().copied()).collect();
        BitTable { usual: MEAN_BITS, heads, recent_from: Some(recent_from) }
    }
}

/// The bits of each block of one request.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct BitTable {
    /// For heads that are not listed.
    usual: u8,
    /// By layer and KV head: the bits of its keys, and of its values.
    heads: BTreeMap<(u32, u32), [u8; 2]>,
    /// If set, the first block and those from this token on get [`EDGE_BITS`].
    recent_from: Option<u32>,
}

impl BitTable {
    pub(crate) fn uniform(bits: u8) -> Self {
        Self { usual: bits, heads: BTreeMap::new(), recent_from: None }
    }

    /// For the keys and the values of the block that starts at `token`. A peer wrote the table.
    pub(crate) fn bits(&self, layer: u32, head: u32, token: u32) -> [u8; 2] {
        if self.recent_from.is_some_and(|from| token == 0 || token >= from) {
            return [EDGE_BITS; 2];
        }
        let bits = self.heads.get(&(layer, head)).copied().unwrap_or([self.usual; 2]);
        bits.map(|bits| bits.clamp(*BITS.start(), *BITS.end()))
    }
}
