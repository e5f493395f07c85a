//! Where a shape's cells lie in a pool, and which of them a request has.

use std::ops::Range;

use kvferry_codecs::{Content, Piece};
use kvferry_transfer::{Layout, Pages, Region};

use super::error::{Result, require};
use super::pattern::Pattern;
use super::shape::{Cells, MAX_LAYERS, MAX_TOKEN_BYTES, Shape, Span};

const MAX_PAGE_TOKENS: u64 = 1024;
const MAX_REGIONS: usize = 4096;
const MAX_STATE_BYTES: u64 = 16 << 30;
/// Pages start at whole words of the pattern.
const ALIGNMENT: usize = 8;

/// For each group, a number of pages.
pub(super) type Counts = Vec<u32>;
/// For each group, a request's pages in order.
pub(super) type Ids = Vec<Vec<u32>>;

/// A shape that is within the limits, so that its arithmetic cannot overflow.
#[derive(Debug, Clone)]
pub(super) struct Geometry {
    pub tensors: Vec<Tensor>,
    pub groups: Vec<Group>,
}

/// One region. Tokens come first in a page, so any run of them is one run of bytes.
#[derive(Debug, Clone)]
pub(super) struct Tensor {
    pub layer: u32,
    pub content: Content,
    pub group: usize,
    name: String,
    heads: u32,
    cell_bytes: usize,
    page_stride: usize,
}

/// The regions that keep the same tokens, and so share a list of pages.
#[derive(Debug, Clone)]
pub(super) struct Group {
    span: Span,
    pub page_tokens: u32,
    /// In all of its regions.
    pub page_bytes: u64,
}

/// How large one pool is.
#[derive(Debug, Clone)]
pub(super) struct Extent {
    pub pages: Counts,
    /// Where each region starts.
    starts: Vec<usize>,
}

impl Geometry {
    pub fn new(shape: &Shape) -> Result<Self> {
        let cell_bytes = |is_state: bool| {
            let parts = shape.parts.iter().filter(|it| (it.span == Span::Fixed) == is_state);
            parts.map(|part| part.unit_bytes()).fold(0, u64::saturating_add)
        };
        let layers = || shape.parts.iter().flat_map(|part| &part.layers);
        require(
            (1..=MAX_REGIONS).contains(&layers().count())
                && layers().all(|&layer| u64::from(layer) < MAX_LAYERS)
                && shape.parts.iter().all(|it| it.unit_bytes() > 0 && it.span != Span::Every(0))
                && cell_bytes(false) <= MAX_TOKEN_BYTES
                && cell_bytes(true) <= MAX_STATE_BYTES
                && (1..=MAX_PAGE_TOKENS).contains(&shape.page_tokens),
            format_args!(
                "a cache has 1 to {MAX_LAYERS} layers, at most {MAX_TOKEN_BYTES} bytes a token \
                 and 16 GiB of state, and 1 to {MAX_PAGE_TOKENS} tokens a page"
            ),
        )?;
        let (mut tensors, mut groups) = (Vec::new(), Vec::<Group>::new());
        for (index, part) in shape.parts.iter().enumerate() {
            let page_tokens = if part.span == Span::Fixed { 1 } else { shape.page_tokens as u32 };
            let group = groups.iter().position(|it| it.span == part.span).unwrap_or_else(|| {
                groups.push(Group { span: part.span, page_tokens, page_bytes: 0 });
                groups.len() - 1
            });
            let regions: &[_] = match part.cells {
                Cells::KeysAndValues => &[("k", Content::Keys), ("v", Content::Values)],
                Cells::Halves => &[("k", Content::Unknown), ("v", Content::Unknown)],
                Cells::Vector => &[("x", Content::Keys)],
                Cells::Fp8 => &[("x", Content::Fp8)],
                Cells::Exact => &[("x", Content::Exact)],
            };
            let (heads, cell_bytes) = (part.heads as u32, part.cell_bytes as usize / regions.len());
            let page_stride = (page_tokens as usize * heads as usize * cell_bytes)
                .next_multiple_of(ALIGNMENT)
                .max(ALIGNMENT);
            for &layer in &part.layers {
                for &(name, content) in regions {
                    let name = format!("{name}{index}");
                    let tensor =
                        Tensor { layer, content, group, name, heads, cell_bytes, page_stride };
                    groups[group].page_bytes += page_stride as u64;
                    tensors.push(tensor);
                }
            }
        }
        Ok(Self { tensors, groups })
    }

    /// What a sender's pool holds. No cache has both fp8 and bf16 for a codec to act on.
    pub fn pattern(&self) -> Pattern {
        if self.tensors.iter().any(|it| it.content == Content::Fp8) {
            Pattern::FP8
        } else {
            Pattern::BF16
        }
    }

    /// The pages that a request takes.
    pub fn pages_for(&self, tokens: u32) -> Counts {
        self.groups.iter().map(|group| group.places(tokens).len() as u32).collect()
    }

    /// The pages of a pool that holds all of one prompt, even what its windows have let go.
    pub fn pages_up_to(&self, tokens: u32) -> Counts {
        self.groups.iter().map(|group| group.places(tokens).end.max(1)).collect()
    }

    pub fn bytes(&self, pages: &[u32]) -> u64 {
        let bytes = |(group, &pages): (&Group, &u32)| group.page_bytes.saturating_mul(pages.into());
        self.groups.iter().zip(pages).map(bytes).fold(0, u64::saturating_add)
    }

    pub fn extent(&self, pages: Counts) -> Extent {
        let starts = self.tensors.iter().scan(0, |end, tensor| {
            let bytes = pages[tensor.group] as usize * tensor.page_stride;
            Some(std::mem::replace(end, *end + bytes))
        });
        Extent { starts: starts.collect(), pages }
    }

    pub fn layout(&self, extent: &Extent) -> Result<Layout> {
        let regions = self.tensors.iter().zip(&extent.starts).map(|(tensor, &start)| {
            Region::new(tensor.layer, &tensor.name, tensor.cell_bytes)
                .holds(tensor.content)
                .group(tensor.group as u32)
                .at(0, start)
                .pages(extent.pages[tensor.group], tensor.page_stride)
                .tokens(self.groups[tensor.group].page_tokens, tensor.row_bytes())
                .heads(0..tensor.heads, tensor.heads, tensor.cell_bytes)
        });
        Ok(Layout::new("kvferry bench", "as each region says", regions)?)
    }

    /// A request's pages as the engine takes them.
    pub fn lists(&self, tokens: u32, ids: &Ids) -> Vec<Pages> {
        let list = |(index, (group, ids)): (u32, (&Group, &Vec<u32>))| {
            Pages::new(ids.iter().copied()).group(index).tokens(group.span.kept(tokens))
        };
        (0..).zip(self.groups.iter().zip(ids)).map(list).collect()
    }

    /// Where the cells from `token` on start, in the page of a region that holds them.
    pub fn offset(&self, extent: &Extent, region: usize, page: u32, token: u32) -> usize {
        let tensor = &self.tensors[region];
        let slot = token % self.groups[tensor.group].page_tokens;
        extent.starts[region]
            + page as usize * tensor.page_stride
            + slot as usize * tensor.row_bytes()
    }
}

impl Group {
    /// The positions, among all pages of a prompt, of those that a request moves.
    pub fn places(&self, tokens: u32) -> Range<u32> {
        let kept = self.span.kept(tokens);
        kept.start / self.page_tokens..kept.end.div_ceil(self.page_tokens)
    }

    /// The tokens that a request has in each of its pages.
    pub fn pieces(&self, tokens: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        let (kept, size) = (self.span.kept(tokens), self.page_tokens);
        self.places(tokens).map(move |at| kept.start.max(at * size)..kept.end.min((at + 1) * size))
    }
}

impl Tensor {
    pub fn row_bytes(&self) -> usize {
        self.heads as usize * self.cell_bytes
    }

    /// Some tokens of one page, as a codec sees them.
    pub fn piece(&self, tokens: Range<u32>) -> Piece {
        let Self { content, layer, heads, cell_bytes, .. } = *self;
        Piece { content, layer, heads: 0..heads, tokens, cell_bytes, heads_first: false }
    }
}
