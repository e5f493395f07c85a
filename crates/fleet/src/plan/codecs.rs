//! What each codec makes of a model's cache, and how quickly.

use kvferry_codecs::calibrated::Facts;
use kvferry_codecs::{Codec, Content, Piece};
use kvferry_model::{Cache, CellContent, Part, Span};

use crate::bench::fill_with_pattern;

/// A line through the calibrated codec's measured seconds a byte, by a group's channels.
const CALIBRATED_LINE: (f64, f64) = (3.6e-9, 0.0192e-9);
const PAGE_TOKENS: u32 = 16;
const SAMPLE_PAGES: usize = 64;

/// One codec on one cache.
pub(super) struct Coder {
    pub codec: Codec,
    /// For each part, how many times smaller it gets; `None` if it passes unchanged.
    pub ratios: Vec<Option<f64>>,
    /// Of the bytes that it acts on, on one core.
    pub bytes_per_s: f64,
}

impl Coder {
    /// `raw` first, then each codec that acts on some part of the cache and is refused on none.
    pub fn uniform(cache: &Cache) -> Vec<Self> {
        let ratios = vec![None; cache.parts.len()];
        let raw = Self { codec: Codec::Raw, ratios, bytes_per_s: Codec::Raw.bytes_per_second() };
        let others = Codec::UNIFORM.into_iter().filter_map(|codec| {
            let bytes_per_s = codec.bytes_per_second();
            let ratio = |part: &Part| match part.content {
                CellContent::Exact => Some(None),
                CellContent::Vector => ratio(&codec, Content::Keys, part).map(Some),
                CellContent::KeysAndValues => ratio(&codec, Content::KeysAndValues, part).map(Some),
            };
            let ratios: Vec<_> = cache.parts.iter().map(ratio).collect::<Option<_>>()?;
            ratios.iter().any(Option::is_some).then_some(Self { codec, ratios, bytes_per_s })
        });
        [raw].into_iter().chain(others).collect()
    }

    /// At the ratio that calibration measured. `None` if the codebook is for another shape.
    pub fn calibrated(cache: &Cache, facts: &Facts, transforms_on_gpu: bool) -> Option<Self> {
        let attention = || cache.parts.iter().filter(|part| part.span != Span::Fixed);
        let shape = (CellContent::KeysAndValues, facts.kv_heads as u64, 4 * facts.head_dim as u64);
        let mut layers: Vec<_> = attention().flat_map(|part| part.layers.clone()).collect();
        layers.sort_unstable();
        let fits = attention().all(|part| (part.content, part.heads, part.cell_bytes) == shape)
            && layers.into_iter().eq(facts.layers.iter().map(|layer| layer.index as usize));
        let channels = (2 * facts.group_heads * facts.head_dim) as f64;
        let native = 1.0 / (CALIBRATED_LINE.0 + CALIBRATED_LINE.1 * channels);
        fits.then(|| Self {
            codec: Codec::Calibrated,
            ratios: cache
                .parts
                .iter()
                .map(|it| (it.span != Span::Fixed).then_some(facts.ratio))
                .collect(),
            bytes_per_s: if transforms_on_gpu {
                Codec::Calibrated.bytes_per_second()
            } else {
                native
            },
        })
    }
}

/// On the pages that `bench` sends. `None` if the codec cannot act on such cells.
fn ratio(codec: &Codec, content: Content, part: &Part) -> Option<f64> {
    let coding = codec.coding(0..PAGE_TOKENS)?;
    coding.unsupported_reason(content, part.cell_bytes).is_none().then_some(())?;
    let (tokens, cell_bytes) = (0..PAGE_TOKENS, part.cell_bytes as usize);
    let piece = Piece { content, layer: 0, heads: 0..1, tokens, cell_bytes, heads_first: true };
    let mut raw = vec![0; SAMPLE_PAGES * piece.raw_bytes()];
    let mut coded = vec![0; piece.most_coded_bytes()];
    fill_with_pattern(&mut raw, 0);
    let pages = raw.chunks(piece.raw_bytes());
    let written: usize = pages.map(|page| piece.encode(&coding, page, &mut coded)).sum();
    Some(raw.len() as f64 / written as f64)
}
