//! A model's cache of one prompt, laid out in a pool.

use kvferry_model::LayerCache;
use kvferry_transfer::{Codebook, Content, Engine, Layout, Pages, Pool, Region, Result, Ucx};

use crate::runner::{CachePart, CacheShape};

const PAGE_TOKENS: usize = 16;
const BF16_BYTES: usize = 2;
const STATE_GROUP: u32 = 1;

pub(super) struct Cache {
    pub engine: Engine,
    pub parts: Vec<CachePart>,
    pool: Pool,
    tokens: usize,
}

/// Of a part's two halves: keys and values, or the state and the convolution's inputs.
fn bytes(shape: CacheShape, tokens: usize) -> [usize; 2] {
    match shape {
        CacheShape::Kv { heads, widths } => widths.map(|it| tokens * heads * it * BF16_BYTES),
        CacheShape::Latent { width } => [tokens * width * BF16_BYTES, 0],
        CacheShape::State { lengths } => lengths.map(|it| it * size_of::<f32>()),
    }
}

/// Where each part's halves start.
fn places(parts: &[CachePart], tokens: usize) -> impl Iterator<Item = [usize; 2]> {
    parts.iter().scan(0, move |end, part| {
        let sizes = bytes(part.shape, tokens.next_multiple_of(PAGE_TOKENS));
        Some(sizes.map(|size| std::mem::replace(end, *end + size)))
    })
}

fn region(&CachePart { layer, shape }: &CachePart, half: usize, tokens: usize) -> Option<Region> {
    let row = Some(bytes(shape, 1)[half]).filter(|&it| it > 0)?;
    let heads = match shape {
        CacheShape::Kv { heads, .. } => heads,
        CacheShape::Latent { .. } => 1,
        CacheShape::State { .. } => {
            let region = Region::new(layer as u32, ["state", "convolution"][half], row);
            return Some(region.holds(Content::Exact).group(STATE_GROUP));
        }
    };
    let region = Region::new(layer as u32, ["k", "v"][half], row / heads)
        .holds([Content::Keys, Content::Values][half])
        .pages(tokens.div_ceil(PAGE_TOKENS) as u32, PAGE_TOKENS * row)
        .tokens(PAGE_TOKENS as u32, row);
    Some(region.heads(0..heads as u32, heads as u32, row / heads))
}

impl Cache {
    pub fn layout(parts: &[CachePart], tokens: usize) -> Result<Layout> {
        let regions = parts.iter().zip(places(parts, tokens)).flat_map(|(part, starts)| {
            (0..2).filter_map(move |half| Some(region(part, half, tokens)?.at(0, starts[half])))
        });
        Layout::new("kvferry handoff", "bf16", regions)
    }

    /// The engine uses TCP, on which every codec acts.
    pub fn new(
        parts: Vec<CachePart>,
        tokens: usize,
        secret: &str,
        codebook: Option<Codebook>,
    ) -> Result<Self> {
        let layout = Self::layout(&parts, tokens)?;
        let pool = Pool::private(layout.pool_bytes(0))?;
        let mut settings = kvferry_transfer::Config::default();
        (settings.same_host, settings.ucx, settings.secret) =
            (false, Ucx::Never, Some(secret.into()));
        settings.codebook = codebook;
        let engine = Engine::new(settings, layout, [pool.clone()])?;
        Ok(Self { engine, parts, pool, tokens })
    }

    /// The layer of this part, if none of its parts follows.
    pub fn layer_ended_by(&self, part: usize) -> Option<u32> {
        let layer = self.parts[part].layer;
        self.parts.get(part + 1).is_none_or(|it| it.layer != layer).then_some(layer as u32)
    }

    pub fn pages(&self) -> Vec<Pages> {
        let attention = Pages::new(0..self.tokens.div_ceil(PAGE_TOKENS) as u32);
        let state = self.parts.iter().any(|it| matches!(it.shape, CacheShape::State { .. }));
        let state = state.then(|| Pages::new([0]).group(STATE_GROUP));
        [attention.tokens(0..self.tokens as u32)].into_iter().chain(state).collect()
    }

    pub fn write(&self, part: usize, cache: &LayerCache) -> Result<()> {
        let mut halves = self.starts(part).into_iter().zip(cache.bytes());
        halves.try_for_each(|(at, half)| self.pool.write(at, half))
    }

    pub fn read(&self, part: usize) -> Result<LayerCache> {
        Ok(match self.parts[part].shape {
            CacheShape::State { .. } => LayerCache::Recurrent {
                state: self.half(part, 0)?,
                convolution: self.half(part, 1)?,
            },
            _ => LayerCache::Kv { keys: self.half(part, 0)?, values: self.half(part, 1)? },
        })
    }

    fn half<T: bytemuck::Pod>(&self, part: usize, half: usize) -> Result<Vec<T>> {
        let mut values =
            vec![T::zeroed(); bytes(self.parts[part].shape, self.tokens)[half] / size_of::<T>()];
        self.pool.read(self.starts(part)[half], bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn starts(&self, part: usize) -> [usize; 2] {
        places(&self.parts, self.tokens).nth(part).expect("the cache has this part")
    }
}
