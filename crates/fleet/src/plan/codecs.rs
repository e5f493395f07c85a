//! What each codec makes of a model's cache, and how quickly.

use kvferry_codecs::calibrated::{self, Facts};
use kvferry_codecs::{Codec, Coding, Content, Piece};
use kvferry_model::{Cache, CacheDtype, CellContent, Part, Span};

use crate::bench::Pattern;

/// A line through the calibrated codec's measured seconds a byte, by a group's channels.
const CALIBRATED_LINE: (f64, f64) = (4.8e-9, 0.021e-9);
/// The least and the most by which the calibrated codec has shrunk a model's cache, in `docs/benchmarks.md`.
pub(super) const CALIBRATED_RATIOS: [f64; 2] = [10.5, 13.8];
/// What `lossless` makes of a real cache in E4M3 and in E5M2, and its bytes a second; from there too.
const FP8_RATIOS: [f64; 2] = [1.11, 1.28];
const FP8_BYTES_PER_S: f64 = 1.5e9;
const PAGE_TOKENS: u32 = 16;
const SAMPLE_PAGES: usize = 64;

/// One codec on one cache.
pub(super) struct Coder {
    pub codec: Codec,
    /// For each part, how many times smaller it gets; `None` if it passes unchanged.
    pub ratios: Vec<Option<f64>>,
    /// Of the bytes that it acts on, on one core.
    pub bytes_per_s: f64,
    /// Whether its ratio is that of other models.
    pub is_estimate: bool,
}

impl Coder {
    /// `raw` first, then each codec that acts on some part of the cache and is refused on none.
    pub fn uniform(cache: &Cache) -> Vec<Self> {
        let of = |codec: Codec, ratios| {
            let is_fp8 = codec != Codec::Raw && cache.dtype != CacheDtype::Bf16;
            let bytes_per_s = if is_fp8 { FP8_BYTES_PER_S } else { codec.bytes_per_second() };
            Self { codec, ratios, bytes_per_s, is_estimate: false }
        };
        let others = Codec::UNIFORM.into_iter().filter_map(|codec| {
            let coding = codec.coding(0..PAGE_TOKENS)?;
            let ratio = |part: &Part| match part.content {
                CellContent::Exact => Some(None),
                CellContent::Fp8 => {
                    let ratio = FP8_RATIOS[usize::from(cache.dtype == CacheDtype::Fp8E5m2)];
                    Some(coding.acts_on(Content::Fp8, part.cell_bytes).then_some(ratio))
                }
                CellContent::Vector => ratio(&coding, Content::Keys, part).map(Some),
                CellContent::KeysAndValues => {
                    ratio(&coding, Content::KeysAndValues, part).map(Some)
                }
            };
            let ratios: Vec<_> = cache.parts.iter().map(ratio).collect::<Option<_>>()?;
            ratios.iter().any(Option::is_some).then(|| of(codec, ratios))
        });
        [of(Codec::Raw, vec![None; cache.parts.len()])].into_iter().chain(others).collect()
    }

    /// At the ratio that calibration measured. `None` if the codebook is for another shape.
    pub fn calibrated(cache: &Cache, facts: &Facts, transforms_on_gpu: bool) -> Option<Self> {
        let (shape, layers) = calibrated_shape(cache)?;
        let fits = shape == [facts.kv_heads, facts.head_dim]
            && layers.into_iter().eq(facts.layers.iter().map(|layer| layer.index as usize));
        let channels = 2 * facts.group_heads * facts.head_dim;
        fits.then(|| Self::at_ratio(cache, facts.ratio, channels, transforms_on_gpu))
    }

    /// The calibrated codec without a codebook, at the least ratio that was measured and with the
    /// groups that calibration would choose. `None` if it cannot act on this cache.
    pub fn estimated(cache: &Cache, ranks: u32, transforms_on_gpu: bool) -> Option<Self> {
        let ([kv_heads, head_dim], layers) = calibrated_shape(cache)?;
        let flops = cache.prefill_flops(2048) / 2048.0 / layers.len() as f64;
        let held = (kv_heads / ranks as usize).max(1);
        let channels = 2 * calibrated::group_heads([kv_heads, head_dim], held, flops)? * head_dim;
        let coder = Self::at_ratio(cache, CALIBRATED_RATIOS[0], channels, transforms_on_gpu);
        Some(Self { is_estimate: true, ..coder })
    }

    fn at_ratio(cache: &Cache, ratio: f64, channels: usize, transforms_on_gpu: bool) -> Self {
        let codec = Codec::Calibrated;
        let native = 1.0 / (CALIBRATED_LINE.0 + CALIBRATED_LINE.1 * channels as f64);
        let bytes_per_s = if transforms_on_gpu { codec.bytes_per_second() } else { native };
        let ratios = cache.parts.iter().map(|it| (it.span != Span::Fixed).then_some(ratio));
        Self { codec, ratios: ratios.collect(), bytes_per_s, is_estimate: false }
    }
}

/// The KV heads, their size and the attention layers, if all of those keep bf16 heads of one shape.
fn calibrated_shape(cache: &Cache) -> Option<([usize; 2], Vec<usize>)> {
    let attention = || cache.parts.iter().filter(|part| part.span != Span::Fixed);
    let &Part { heads, cell_bytes, .. } = attention().next()?;
    let shape = (CellContent::KeysAndValues, heads, cell_bytes);
    let mut layers: Vec<_> = attention().flat_map(|part| part.layers.clone()).collect();
    layers.sort_unstable();
    let is_alike = attention().all(|part| (part.content, part.heads, part.cell_bytes) == shape);
    is_alike.then_some(([heads as usize, cell_bytes as usize / 4], layers))
}

/// On the pages that `bench` sends. `None` if the codec cannot act on such cells.
fn ratio(coding: &Coding, content: Content, part: &Part) -> Option<f64> {
    coding.unsupported_reason(content, part.cell_bytes).is_none().then_some(())?;
    let (tokens, cell_bytes) = (0..PAGE_TOKENS, part.cell_bytes as usize);
    let piece = Piece { content, layer: 0, heads: 0..1, tokens, cell_bytes, heads_first: true };
    let mut raw = vec![0; SAMPLE_PAGES * piece.raw_bytes()];
    let mut coded = vec![0; piece.most_coded_bytes()];
    Pattern::BF16.fill(&mut raw, 0);
    let pages = raw.chunks(piece.raw_bytes());
    let written: usize = pages.map(|page| piece.encode(coding, page, &mut coded)).sum();
    Some(raw.len() as f64 / written as f64)
}
