//! A model's cache of one prompt, laid out in a pool.

use kvferry_model::{Config, LayerCache, LayerKind};
use kvferry_transfer::{Codebook, Content, Engine, Layout, Pages, Pool, Region, Result, Ucx};

const PAGE_TOKENS: usize = 16;
const BF16_BYTES: usize = 2;
const STATE_GROUP: u32 = 1;

pub(super) struct Cache {
    pub engine: Engine,
    pool: Pool,
    config: Config,
    tokens: usize,
}

/// Where a layer's two parts start: keys and values, or the state and the convolution's inputs.
fn places(config: &Config, tokens: usize) -> impl Iterator<Item = [usize; 2]> {
    config.layers.iter().enumerate().scan(0, move |end, (layer, kind)| {
        let element = if *kind == LayerKind::DeltaNet { size_of::<f32>() } else { BF16_BYTES };
        let lengths = config.cache_lengths(layer, tokens.next_multiple_of(PAGE_TOKENS));
        Some(lengths.map(|length| std::mem::replace(end, *end + length * element)))
    })
}

impl Cache {
    pub fn layout(config: &Config, tokens: usize) -> Result<Layout> {
        let (heads, cell) = (config.kv_heads as u32, config.head_dim * BF16_BYTES);
        let row = config.kv_heads * cell;
        let regions = places(config, tokens).enumerate().flat_map(|(layer, starts)| {
            [0, 1].map(|part| {
                let region = match config.layers[layer] {
                    LayerKind::Attention { .. } => {
                        Region::new(layer as u32, ["k", "v"][part], cell)
                            .holds([Content::Keys, Content::Values][part])
                            .pages(tokens.div_ceil(PAGE_TOKENS) as u32, PAGE_TOKENS * row)
                            .tokens(PAGE_TOKENS as u32, row)
                            .heads(0..heads, heads, cell)
                    }
                    LayerKind::DeltaNet => {
                        let bytes = config.cache_lengths(layer, tokens)[part] * size_of::<f32>();
                        Region::new(layer as u32, ["state", "convolution"][part], bytes)
                            .holds(Content::Exact)
                            .group(STATE_GROUP)
                    }
                };
                region.at(0, starts[part])
            })
        });
        Layout::new("kvferry handoff", "bf16", regions)
    }

    /// The engine uses TCP, on which every codec acts.
    pub fn new(
        config: &Config,
        tokens: usize,
        secret: &str,
        codebook: Option<Codebook>,
    ) -> Result<Self> {
        let layout = Self::layout(config, tokens)?;
        let pool = Pool::private(layout.pool_bytes(0))?;
        let mut settings = kvferry_transfer::Config::default();
        (settings.same_host, settings.ucx, settings.secret) =
            (false, Ucx::Never, Some(secret.into()));
        settings.codebook = codebook;
        let engine = Engine::new(settings, layout, [pool.clone()])?;
        Ok(Self { engine, pool, config: config.clone(), tokens })
    }

    pub fn layers(&self) -> usize {
        self.config.layers.len()
    }

    pub fn pages(&self) -> Vec<Pages> {
        let attention = Pages::new(0..self.tokens.div_ceil(PAGE_TOKENS) as u32);
        let state = self.config.layers.contains(&LayerKind::DeltaNet);
        let state = state.then(|| Pages::new([0]).group(STATE_GROUP));
        [attention.tokens(0..self.tokens as u32)].into_iter().chain(state).collect()
    }

    pub fn write(&self, layer: usize, cache: &LayerCache) -> Result<()> {
        let parts: [&[u8]; 2] = match cache {
            LayerCache::Kv { keys, values } => [keys, values].map(|it| bytemuck::cast_slice(it)),
            LayerCache::Recurrent { state, convolution } => {
                [state, convolution].map(|it| bytemuck::cast_slice(it))
            }
        };
        self.starts(layer)
            .into_iter()
            .zip(parts)
            .try_for_each(|(at, part)| self.pool.write(at, part))
    }

    pub fn read(&self, layer: usize) -> Result<LayerCache> {
        Ok(match self.config.layers[layer] {
            LayerKind::DeltaNet => LayerCache::Recurrent {
                state: self.part(layer, 0)?,
                convolution: self.part(layer, 1)?,
            },
            _ => LayerCache::Kv { keys: self.part(layer, 0)?, values: self.part(layer, 1)? },
        })
    }

    fn part<T: bytemuck::Pod>(&self, layer: usize, part: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.config.cache_lengths(layer, self.tokens)[part]];
        self.pool.read(self.starts(layer)[part], bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn starts(&self, layer: usize) -> [usize; 2] {
        places(&self.config, self.tokens).nth(layer).expect("the model has this layer")
    }
}
