//! How large a sweep's pools are, and whether they fit.

use super::error::{Error, Result};
use super::geometry::{Counts, Geometry};
use kvferry_host::{self as host, MIB};

/// Bounds the page tables of a cache with tiny pages.
pub(super) const MAX_ROTATION_PAGES: u32 = 1 << 20;

/// The pools of a valid sweep.
#[derive(Debug, Clone)]
pub(super) struct Sizes {
    pub geometry: Geometry,
    pub largest_tokens: u32,
    /// The receiver's pages for the timed requests.
    pub timed: Counts,
    /// Those, and then the pages of the request beside them.
    pub receiver: Counts,
    /// A sender's pool: with room for the largest request, and the least that will do.
    pub sender: [Counts; 2],
    /// How many copies of that the receiver keeps.
    copies: usize,
}

impl Sizes {
    /// The senders share `pool_bytes` among their `pools`.
    pub fn new(
        geometry: Geometry,
        requests: impl Iterator<Item = u32>,
        beside: Option<u32>,
        pool_bytes: u64,
        pools: usize,
    ) -> Self {
        let groups = geometry.groups.len();
        let (mut most, mut demand, mut largest) = (vec![1; groups], vec![0.0; groups], 0);
        for tokens in requests {
            largest = tokens.max(largest);
            for (group, pages) in geometry.pages_for(tokens).into_iter().enumerate() {
                most[group] = pages.max(most[group]);
                demand[group] += f64::from(pages);
            }
        }
        // Each group gets pages as the requests use them, so that none runs out long before another.
        let weighed = geometry.groups.iter().zip(&demand);
        let whole: f64 = weighed.map(|(group, pages)| group.page_bytes as f64 * pages).sum();
        let rotation = |bytes: u64| {
            let pages = |demand: &f64| (bytes as f64 * demand / whole).ceil() as u32;
            Counts::from_iter(demand.iter().map(|it| pages(it).clamp(1, MAX_ROTATION_PAGES)))
        };
        let both = |a: &Counts, b: &Counts, join: fn(u32, u32) -> u32| {
            Counts::from_iter(a.iter().zip(b).map(|(&a, &b)| join(a, b)))
        };
        let extra = beside.map_or(vec![0; groups], |tokens| geometry.pages_for(tokens));
        let timed = both(&rotation(pool_bytes), &most, u32::max);
        let least = rotation(pool_bytes / pools as u64);
        Self {
            largest_tokens: largest.max(beside.unwrap_or(0)),
            receiver: both(&timed, &extra, u32::saturating_add),
            sender: [both(&least, &both(&most, &extra, u32::max), u32::max), least],
            geometry,
            timed,
            copies: 0,
        }
    }

    /// For senders whose pools hold one prompt, of which the receiver keeps a copy.
    pub fn with_one_prompt(self) -> Self {
        let pages = self.geometry.pages_up_to(self.largest_tokens);
        Self { sender: [pages.clone(), pages], copies: 1, ..self }
    }

    /// `local_senders` have their pools on this host too.
    pub fn check_fit(&self, local_senders: usize, usable: u64) -> Result<()> {
        let senders = self
            .geometry
            .bytes(&self.sender[1])
            .saturating_mul((local_senders + self.copies) as u64);
        let needed = self.geometry.bytes(&self.receiver).saturating_add(senders);
        if needed <= usable { Ok(()) } else { Err(shortage(self.largest_tokens, needed, usable)) }
    }

    pub fn mib(&self, pages: &[u32]) -> u64 {
        self.geometry.bytes(pages).div_ceil(MIB)
    }
}

pub(super) fn shortage(tokens: u32, needed: u64, usable: u64) -> Error {
    Error::TooLittleMemory { tokens, needed_mib: needed.div_ceil(MIB), usable_mib: usable / MIB }
}

/// The memory that pools may take: a tenth is left for the system and the sockets.
pub(super) fn usable_bytes() -> u64 {
    host::available_bytes().map_or(u64::MAX, |bytes| bytes - bytes / 10)
}
