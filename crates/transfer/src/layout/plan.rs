//! Numbers the pieces of a request, and finds their bytes.
//!
//! A piece is what one source page of one region contributes. Both peers derive the same
//! numbering from the route and the spans, so a range of piece numbers is all that a slice needs
//! to say. Within a piece, bytes travel in the source's order.
//!
//! Under a codec, small pages are joined into pieces of 16 tokens or more. Under the calibrated one
//! a piece is instead a block: some pages of a layer's keys and values.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use kvferry_codecs::{Coding, Piece};

use super::{Geometry, PageMap, Route, Span, TokenEnds, codebook::MAX_PAGE_TOKENS};

/// Bounds the byte ranges listed for one slice when cells are tiny.
const MIN_CELL_WEIGHT: u64 = 64;

/// Bytes of one pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Segment {
    pub pool: u32,
    pub offset: usize,
    pub len: usize,
}

impl Segment {
    pub fn total(segments: &[Self]) -> usize {
        segments.iter().map(|segment| segment.len).sum()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Target,
}

/// Its size grows with regions plus spans, never with their product or with pages.
#[derive(Debug)]
pub(crate) struct Plan {
    route: Arc<Route>,
    steps: Vec<Step>,
    /// Each span, with the number of its group's pieces that come before it in a region.
    spans: Vec<(Span, u64)>,
    /// Those of each group that has a step.
    moved: BTreeMap<u32, Range<usize>>,
    pub pieces: u64,
    pub bytes: u64,
    pub has_blocks: bool,
}

/// The pieces of one region.
#[derive(Debug)]
struct Step {
    pair: usize,
    heads: Range<u32>,
    spans: Range<usize>,
    pieces: Range<u64>,
    piece_tokens: u32,
    /// Whether a codec acts on them.
    is_coded: bool,
    /// In a block, the pair that holds the other half of the layer's keys and values.
    other_half: Option<usize>,
}

#[derive(Default)]
struct GroupTotals {
    spans: Range<usize>,
    pieces: u64,
    piece_tokens: u32,
    tokens: u64,
}

impl Plan {
    /// `None` if the spans or the selection do not suit the route.
    pub fn new(
        route: Arc<Route>,
        spans: &[Span],
        selection: &[Range<u32>],
        coding: Option<&Coding>,
    ) -> Option<Self> {
        if !Span::well_formed(spans) || ![0, route.pairs.len()].contains(&selection.len()) {
            return None;
        }
        let has_blocks = coding.is_some_and(Coding::needs_codebook);
        let is_coded = |region: &Geometry| {
            coding.is_some_and(|it| it.acts_on(region.content, region.cell_bytes))
        };
        let is_block = |region: &Geometry| has_blocks && is_coded(region);
        let groups_where = |test: &dyn Fn(&Geometry) -> bool| {
            BTreeSet::from_iter(
                route.source.regions.iter().filter(|it| test(it)).map(|it| it.group),
            )
        };
        let joined_groups = coding.map_or_else(BTreeSet::new, |_| {
            // Keys by channel are in order only within one page.
            &groups_where(&is_coded)
                - &groups_where(&|it| !has_blocks && it.content.has_key_columns())
        });
        let (steps, moved, pieces, bytes) = Default::default();
        let mut plan = Self { route, steps, spans: Vec::new(), moved, pieces, bytes, has_blocks };
        let mut groups = BTreeMap::<u32, GroupTotals>::new();
        for span in spans {
            let Some(group) = plan.route.source.group(span.group) else { continue };
            let index = plan.spans.len();
            let piece_tokens = match coding.filter(|_| joined_groups.contains(&span.group)) {
                Some(_) if has_blocks && group.page_tokens > MAX_PAGE_TOKENS => return None,
                Some(coding) => coding.piece_tokens(group.page_tokens),
                None => group.page_tokens,
            };
            let empty = GroupTotals { spans: index..index, piece_tokens, ..Default::default() };
            let totals = groups.entry(span.group).or_insert(empty);
            plan.spans.push((span.clone(), totals.pieces));
            totals.spans.end += 1;
            totals.pieces += span.page_positions(piece_tokens).len() as u64;
            totals.tokens += span.tokens.len() as u64;
        }
        let mut lone_half: Option<usize> = None;
        for (index, pair) in plan.route.pairs.iter().enumerate() {
            let heads = selection.get(index).unwrap_or(&pair.heads).clone();
            let region = &plan.route.source.regions[pair.source];
            let Some(totals) = groups.get(&region.group).filter(|_| !heads.is_empty()) else {
                continue;
            };
            if heads.start < pair.heads.start || heads.end > pair.heads.end {
                return None;
            }
            let bytes = totals.tokens.checked_mul(heads.len() as u64 * region.cell_bytes)?;
            plan.bytes = plan.bytes.checked_add(bytes)?;
            if is_block(region)
                && let Some(step) = lone_half.take()
            {
                let first =
                    &plan.route.source.regions[plan.route.pairs[plan.steps[step].pair].source];
                let alike = (first.layer, first.group, &plan.steps[step].heads)
                    == (region.layer, region.group, &heads);
                plan.steps[step].other_half = Some(alike.then_some(index)?);
                continue;
            }
            if is_block(region) && region.content.halves() != [true; 2] {
                lone_half = Some(plan.steps.len());
            }
            let pieces = plan.pieces..plan.pieces + totals.pieces;
            plan.pieces = pieces.end;
            let (spans, piece_tokens) = (totals.spans.clone(), totals.piece_tokens);
            plan.moved.entry(region.group).or_insert_with(|| spans.clone());
            plan.steps.push(Step {
                pair: index,
                heads,
                spans,
                pieces,
                piece_tokens,
                is_coded: is_coded(region),
                other_half: None,
            });
        }
        lone_half.is_none().then_some(plan)
    }

    pub fn span_count(&self) -> usize {
        self.spans.len()
    }

    /// The tokens that move, from `from` on and, if it is given, below `to`.
    pub fn spans_between(&self, from: &TokenEnds, to: Option<&TokenEnds>) -> Vec<Span> {
        let groups = self.moved.keys().map(|&group| {
            (group, end_of(from, group)..to.map_or(u32::MAX, |to| end_of(to, group)))
        });
        groups.flat_map(|(group, tokens)| self.spans_within(group, tokens)).collect()
    }

    fn spans_within(
        &self,
        group: u32,
        Range { start, end }: Range<u32>,
    ) -> impl Iterator<Item = Span> {
        let spans = &self.spans[self.moved[&group].clone()];
        let rest = spans[spans.partition_point(|it| it.0.tokens.end <= start)..].iter();
        rest.map(move |(it, _)| Span {
            group,
            tokens: it.tokens.start.max(start)..it.tokens.end.min(end),
        })
        .take_while(|span| !span.tokens.is_empty())
    }

    /// For each region of the layers below `layers`, in order: its pieces that lie wholly below
    /// `ends`, or all of them.
    pub fn ready_pieces(
        &self,
        layers: u32,
        ends: Option<&TokenEnds>,
    ) -> impl Iterator<Item = Range<u64>> {
        let source = |step: &Step| self.region(step.pair, Side::Source);
        let is_block = move |step: &Step| self.has_blocks && step.is_coded;
        // A block is coded after those of the same tokens in earlier layers, whatever their group.
        let first_missing = |step| {
            let group = source(step).group;
            Some(self.spans_within(group, end_of(ends?, group)..u32::MAX).next()?.tokens.start)
        };
        let blocks_end =
            self.steps.iter().filter(|it| is_block(it)).filter_map(first_missing).min();
        self.steps.iter().take_while(move |step| source(step).layer < layers).map(move |step| {
            let end = if is_block(step) {
                blocks_end
            } else {
                ends.map(|it| end_of(it, source(step).group))
            };
            step.pieces.start..end.map_or(step.pieces.end, |end| self.pieces_before(step, end))
        })
    }

    fn region(&self, pair: usize, side: Side) -> &Geometry {
        let pair = &self.route.pairs[pair];
        match side {
            Side::Source => &self.route.source.regions[pair.source],
            Side::Target => &self.route.target.regions[pair.target],
        }
    }

    fn steps_from(&self, piece: u64) -> &[Step] {
        &self.steps[self.steps.partition_point(|step| step.pieces.end <= piece)..]
    }

    /// The number of pieces in the layers below `layer`.
    pub fn pieces_below(&self, layer: u32) -> u64 {
        let below = self.steps.partition_point(|s| self.region(s.pair, Side::Source).layer < layer);
        self.steps.get(below).map_or(self.pieces, |step| step.pieces.start)
    }

    /// The layer of a piece, or `u32::MAX` past the last one.
    pub fn layer_of(&self, piece: u64) -> u32 {
        self.steps_from(piece).first().map_or(u32::MAX, |s| self.region(s.pair, Side::Source).layer)
    }

    /// Whether a codec acts on this piece. Exact content travels as it is under any.
    pub fn is_coded(&self, piece: u64) -> bool {
        self.steps_from(piece).first().is_some_and(|step| step.is_coded)
    }

    /// The end of the slice that starts at `first` and has about `bytes`, but at least one piece.
    /// A block is a slice by itself, and a codec acts on all of a slice or on none.
    pub fn slice_end(&self, first: u64, mut bytes: u64) -> u64 {
        let (mut end, is_coded) = (first, self.is_coded(first));
        for step in self.steps_from(first) {
            let region = self.region(step.pair, Side::Source);
            if self.has_blocks || step.is_coded != is_coded {
                break;
            }
            let cells = u64::from(step.piece_tokens) * step.heads.len() as u64;
            let weight = cells * region.cell_bytes.max(MIN_CELL_WEIGHT);
            let taken = (bytes / weight).min(step.pieces.end - end);
            end += taken;
            bytes -= taken * weight;
            if end < step.pieces.end {
                break;
            }
        }
        end.max(first + 1)
    }

    /// Replaces `out` with one side's bytes of these pieces, in wire order, neighbours merged.
    pub fn segments(
        &self,
        side: Side,
        pages: &PageMap,
        pieces: Range<u64>,
        out: &mut Vec<Segment>,
    ) {
        out.clear();
        let mut add = |pair, heads: &Range<u32>, tokens| {
            let heads_first = self.region(pair, Side::Source).heads_first();
            RegionWalker { region: self.region(pair, side), pages, out }.piece(
                tokens,
                heads.clone(),
                heads_first,
            );
        };
        if self.has_blocks {
            self.visit_parts(pieces).for_each(|(pair, heads, tokens)| add(pair, heads, tokens));
        } else {
            self.visit(pieces).for_each(|(step, tokens)| add(step.pair, &step.heads, tokens));
        }
    }

    /// These pieces as a codec sees them. A block comes page by page.
    pub fn shapes(&self, pieces: Range<u64>) -> impl Iterator<Item = Piece> {
        self.visit_parts(pieces).map(|(pair, heads, tokens)| {
            let region @ &Geometry { content, layer, .. } = self.region(pair, Side::Source);
            let (cell_bytes, heads_first) = (region.cell_bytes as usize, region.heads_first());
            Piece { content, layer, heads: heads.clone(), tokens, cell_bytes, heads_first }
        })
    }

    /// The layer, heads and tokens of a piece, if it is a block.
    pub fn block(&self, piece: u64) -> Option<(u32, Range<u32>, Range<u32>)> {
        let (step, tokens) = self.visit(piece..piece + 1).next().filter(|_| self.has_blocks)?;
        let region = self.region(step.pair, Side::Source);
        step.is_coded.then(|| (region.layer, step.heads.clone(), tokens))
    }

    /// The blocks of exactly these tokens, in order.
    pub fn blocks_of(&self, tokens: &Range<u32>) -> impl Iterator<Item = u64> {
        let pieces = self.steps.iter().map(|step| (step, self.pieces_before(step, tokens.start)));
        let pieces = pieces.filter(|(step, piece)| *piece < step.pieces.end).map(|it| it.1);
        pieces.filter(move |&piece| self.block(piece).is_some_and(|block| block.2 == *tokens))
    }

    /// The number of the step's first piece that has a token from `token` on.
    fn pieces_before(&self, step: &Step, token: u32) -> u64 {
        let (spans, size) = (&self.spans[step.spans.clone()], step.piece_tokens);
        let open = spans.get(spans.partition_point(|span| span.0.tokens.end <= token));
        open.map_or(step.pieces.end, |(span, before)| {
            step.pieces.start
                + before
                + u64::from((token / size).saturating_sub(span.tokens.start / size))
        })
    }

    /// The regions that hold a block on one side: one, or one each for its keys and values.
    pub fn block_regions(&self, piece: u64, side: Side) -> impl Iterator<Item = &Geometry> {
        let step = &self.steps_from(piece)[0];
        [step.pair].into_iter().chain(step.other_half).map(move |pair| self.region(pair, side))
    }

    /// The pair, heads and tokens of each piece, or of each source page in a block.
    fn visit_parts(
        &self,
        pieces: Range<u64>,
    ) -> impl Iterator<Item = (usize, &Range<u32>, Range<u32>)> {
        self.visit(pieces).flat_map(move |(step, Range { start, end })| {
            let page_tokens = self.region(step.pair, Side::Source).page_tokens;
            let size = if self.has_blocks { page_tokens } else { step.piece_tokens };
            [step.pair].into_iter().chain(step.other_half).flat_map(move |pair| {
                let firsts = (start / size..end.div_ceil(size)).map(move |page| page * size);
                firsts.map(move |first| {
                    (pair, &step.heads, first.max(start)..first.saturating_add(size).min(end))
                })
            })
        })
    }

    /// Each piece's region and tokens.
    fn visit(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = (&Step, Range<u32>)> {
        let steps = self.steps_from(start).iter().take_while(move |step| step.pieces.start < end);
        steps.flat_map(move |step| {
            let size = step.piece_tokens;
            let spans = &self.spans[step.spans.clone()];
            (start.max(step.pieces.start)..end.min(step.pieces.end)).map(move |piece| {
                let index = piece - step.pieces.start;
                let (span, before) = &spans[spans.partition_point(|span| span.1 <= index) - 1];
                let first = (span.tokens.start / size + (index - before) as u32) * size;
                (
                    step,
                    first.max(span.tokens.start)..first.saturating_add(size).min(span.tokens.end),
                )
            })
        })
    }
}

fn end_of(ends: &TokenEnds, group: u32) -> u32 {
    ends.get(&group).copied().unwrap_or(0)
}

/// Lists the bytes of one region.
struct RegionWalker<'a> {
    region: &'a Geometry,
    pages: &'a PageMap,
    out: &'a mut Vec<Segment>,
}

impl RegionWalker<'_> {
    fn piece(&mut self, tokens: Range<u32>, heads: Range<u32>, heads_first: bool) {
        let mut token = tokens.start;
        while token < tokens.end {
            let (page, end) = self.pages.locate(self.region.group, token, self.region.page_tokens);
            let end = end.min(tokens.end);
            if heads_first && heads.len() > 1 && end < tokens.end {
                // The piece spans several of our pages, and each head visits them all.
                return heads.for_each(|head| self.piece(tokens.clone(), head..head + 1, true));
            }
            self.block(page, token..end, &heads, heads_first);
            token = end;
        }
    }

    /// Cells within one page.
    fn block(&mut self, page: u32, tokens: Range<u32>, heads: &Range<u32>, heads_first: bool) {
        let region = self.region;
        let start = region.offset
            + u64::from(page) * region.page_stride
            + u64::from(tokens.start % region.page_tokens) * region.token_stride
            + u64::from(heads.start - region.heads.start) * region.head_stride;
        let by_token = (tokens.len() as u64, region.token_stride);
        let by_head = (heads.len() as u64, region.head_stride);
        let (mut outer, mut inner) =
            if heads_first { (by_head, by_token) } else { (by_token, by_head) };
        let mut len = region.cell_bytes;
        for axis in [&mut inner, &mut outer] {
            if axis.0 > 1 && axis.1 != len {
                break;
            }
            len *= std::mem::replace(&mut axis.0, 1);
        }
        for i in 0..outer.0 {
            for j in 0..inner.0 {
                self.push((start + i * outer.1 + j * inner.1) as usize, len as usize);
            }
        }
    }

    fn push(&mut self, offset: usize, len: usize) {
        let pool = self.region.pool;
        match self.out.last_mut() {
            Some(last) if last.pool == pool && last.offset + last.len == offset => last.len += len,
            _ => self.out.push(Segment { pool, offset, len }),
        }
    }
}
