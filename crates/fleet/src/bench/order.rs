//! What a client orders from a listener, and the reply.

use serde::{Deserialize, Serialize};

use super::error::{Result, require};
use super::geometry::{Counts, Geometry};
use super::limits::MAX_SENDERS;
use super::limits::MAX_TOKENS;
use super::sizes::{MAX_ROTATION_PAGES, Sizes, shortage};
use super::{Placement, Shape, Sweep, Transport};

/// The most offers that one stream has open.
pub(super) const MAX_AHEAD: usize = 256;

/// What a listener is to offer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Order {
    pub shape: Shape,
    pub transport: Transport,
    pub placement: Placement,
    pub gpu: Option<u16>,
    /// For the calibrated codec: the id of the codebook, and the spread of the synthetic prompt.
    pub synthetic: Option<(String, f32)>,
    /// The pool that is wanted, and the least that will do.
    pub pools: [Counts; 2],
    /// For each link that the client will open, the tokens of its requests.
    pub links: Vec<Vec<u32>>,
    /// The tokens of a request to offer over and over on the first link.
    pub beside: Option<u32>,
    /// How many offers to keep open on each link.
    pub ahead: usize,
}

/// The listener's answer.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Ready { pages: Counts, machine: String },
    Refused(String),
}

impl Order {
    pub fn new(sweep: &Sweep, sizes: &Sizes, links: Vec<Vec<u32>>) -> Self {
        let Sweep { transport, placement, gpu, beside, .. } = *sweep;
        let (shape, pools) = (sweep.shape.clone(), sizes.sender.clone());
        Self { shape, transport, placement, gpu, synthetic: None, pools, links, beside, ahead: 1 }
    }

    /// Checks the limits, since an order is a client's word, and picks a pool within `budget` bytes.
    pub fn pool(&self, budget: u64) -> Result<(Geometry, Counts)> {
        let geometry = Geometry::new(&self.shape)?;
        let largest = self.links.iter().flatten().chain(&self.beside).max().map_or(0, |&it| it);
        let is_pool = |pool: &Counts| {
            let pages = 1..=MAX_TOKENS.max(MAX_ROTATION_PAGES);
            pool.len() == geometry.groups.len() && pool.iter().all(|it| pages.contains(it))
        };
        require(
            largest <= MAX_TOKENS
                && self.pools.iter().all(is_pool)
                && (1..=MAX_SENDERS).contains(&self.links.len())
                && (1..=MAX_AHEAD).contains(&self.ahead),
            "the sweep is past the listener's limits",
        )?;
        match self.pools.iter().find(|pool| geometry.bytes(pool) <= budget) {
            Some(pool) => Ok((geometry, pool.clone())),
            None => Err(shortage(largest, geometry.bytes(&self.pools[1]), budget)),
        }
    }
}
