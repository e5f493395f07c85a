//! Where a cache lies in memory, and the arithmetic that turns page lists into byte ranges.

mod cells;
mod codebook;
mod paged;
mod pages;
mod plan;
mod region;
mod route;

pub use paged::{PageOrder, PagedCache};
pub use pages::Pages;
pub(crate) use pages::{MAX_RUNS, PageMap, PageRun, SharedPages, Span, TokenEnds};
pub(crate) use plan::{Plan, Segment, Side};
pub(crate) use region::Geometry;
pub use region::Region;
pub(crate) use route::{Route, Selection, assign_heads};

use std::collections::{BTreeMap, BTreeSet};

use kvferry_codecs::Coding;

use crate::{Codec, Result, error::require};

const MAX_REGIONS: usize = 4096;
const MAX_NAME_BYTES: usize = 1024;
/// A model may be described by its whole config.
const MAX_MODEL_BYTES: usize = 256 << 10;
/// A codec stages whole pages.
const MAX_CODED_PAGE_BYTES: u64 = 16 << 20;

/// All regions of one engine's cache. Peers exchange it once, when they connect.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub(crate) model: String,
    pub(crate) dtype: String,
    /// Sorted by layer and name, which is the order in which they travel.
    pub(crate) regions: Vec<Geometry>,
    groups: BTreeMap<u32, Group>,
}

/// What the regions that share a page list have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Group {
    pub page_tokens: u32,
    pub pages: u32,
}

impl Layout {
    /// Checks the regions. Peers must agree on `model` and `dtype`, which are free text.
    pub fn new(
        model: impl Into<String>,
        dtype: impl Into<String>,
        regions: impl IntoIterator<Item = Region>,
    ) -> Result<Self> {
        let regions = regions.into_iter().take(MAX_REGIONS + 1).map(|region| region.0).collect();
        Self::from_geometry(model.into(), dtype.into(), regions)
    }

    pub(crate) fn from_geometry(
        model: String,
        dtype: String,
        mut regions: Vec<Geometry>,
    ) -> Result<Self> {
        require!(
            (1..=MAX_REGIONS).contains(&regions.len()),
            "a layout has 1 to {MAX_REGIONS} regions"
        );
        let longest = regions.iter().map(|r| &r.name).chain([&dtype]).map(String::len).max();
        require!(
            longest <= Some(MAX_NAME_BYTES),
            "a name in a layout has at most {MAX_NAME_BYTES} bytes"
        );
        require!(
            model.len() <= MAX_MODEL_BYTES,
            "a layout's model has at most {MAX_MODEL_BYTES} bytes"
        );
        regions.sort_by(|a, b| a.key().cmp(&b.key()));
        let mut groups = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for region in &regions {
            region.validate()?;
            require!(seen.insert(region.key()), "{region} is listed twice");
            let own = Group { page_tokens: region.page_tokens, pages: region.pages };
            require!(
                *groups.entry(region.group).or_insert(own) == own,
                "{region} differs from the rest of group {} in page size or page count; \
                 give it a group of its own",
                region.group
            );
        }
        Ok(Self { model, dtype, regions, groups })
    }

    /// The bytes that the pool with this index must have.
    pub fn pool_bytes(&self, pool: usize) -> usize {
        let in_pool = self.regions.iter().filter(|region| region.pool as usize == pool);
        in_pool.filter_map(Geometry::end).max().unwrap_or(0) as usize
    }

    /// Fails, naming the region and the cause, unless `codec` can act on this whole cache.
    pub fn check_codec(&self, codec: &Codec) -> Result<()> {
        let Some(coding) = codec.coding(0..0) else { return Ok(()) };
        if let Some((region, why)) = self.codec_conflict(&coding) {
            return Err(crate::Error::Invalid(format!(
                "the {codec} codec cannot act on {region}: {why}"
            )));
        }
        let Codec::Guided(guide) = codec else { return Ok(()) };
        for region in self.regions.iter().filter(|region| !region.content.stays_exact()) {
            require!(
                region.heads.clone().all(|head| guide.knows(region.layer, head)),
                "the guide's profile lacks heads of {region}; profile this model"
            );
        }
        Ok(())
    }

    pub(crate) fn codec_conflict(&self, coding: &Coding) -> Option<(&Geometry, &'static str)> {
        self.regions.iter().find_map(|region| {
            let is_joined =
                coding.acts_on(region.content, region.cell_bytes) && !coding.needs_codebook();
            let tokens = if is_joined {
                coding.piece_tokens(region.page_tokens)
            } else {
                region.page_tokens
            };
            let cells = u64::from(tokens) * region.heads.len() as u64;
            let too_large = cells * region.cell_bytes > MAX_CODED_PAGE_BYTES;
            let why = coding.unsupported_reason(region.content, region.cell_bytes);
            Some((region, why.or(too_large.then_some("a page is larger than 16 MiB"))?))
        })
    }

    /// Checks that every region lies inside its pool, given the pools' sizes.
    pub(crate) fn check_fits(&self, sizes: &[u64]) -> Result<()> {
        for region in &self.regions {
            let size = sizes.get(region.pool as usize).copied().unwrap_or(0);
            let end = region.end().unwrap_or(u64::MAX);
            require!(
                end <= size,
                "{region} ends at byte {end} of pool {}, which has {size} bytes",
                region.pool
            );
        }
        Ok(())
    }

    /// One more than the number of its last layer.
    pub(crate) fn layers(&self) -> u32 {
        self.regions.last().map_or(0, |region| region.layer.saturating_add(1))
    }

    pub(crate) fn group(&self, group: u32) -> Option<Group> {
        self.groups.get(&group).copied()
    }
}
