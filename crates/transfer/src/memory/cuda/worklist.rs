//! What a GPU is to do between some pages and a pinned buffer, as the tables that its kernels read.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvferry_codecs::{Coding, Damaged, Piece, gpu::BlockShape};

use crate::{
    layout::Segment,
    memory::{Mode, Pool, checksum::Position, locate},
};

/// Longer terms are split, so that each team has a like share.
const MOST_BYTES_PER_TERM: usize = 32 << 10;

/// The bytes that were packed or summed, and their sum.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Outcome {
    pub bytes: u64,
    pub sum: u64,
}

// `sums.cu` and the codecs' `blocks.cu` explain these.

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    address: u64,
    start: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    shape: BlockShape,
    first_run: u32,
    runs: u32,
    place: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slot {
    seed: u64,
    slot: u32,
    earlier: u32,
    place: u32,
    outcome: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Term {
    address: u64,
    seed: u64,
    offset: u32,
    bytes: u32,
    outcome: u32,
    is_staged: u32,
}

/// It either reads pages or writes them. Copies and codecs come first, and then the sums.
///
/// Each method checks that what it lists lies within the pools, and below `end` in the buffer.
pub(crate) struct Worklist {
    pub(super) pools: Vec<Pool>,
    pub(super) mode: Mode,
    /// All the pages' bytes that it touches.
    pub(super) touched: Vec<Segment>,
    /// Each with its place in the buffer.
    pub(super) copies: Vec<(Segment, usize)>,
    pub(super) runs: Vec<Run>,
    pub(super) blocks: Vec<Block>,
    pub(super) slots: Vec<Slot>,
    pub(super) terms: Vec<Term>,
    pub(super) outcomes: usize,
    /// The part of the buffer that holds codes, which have the same places among the staged bytes.
    pub(super) coded: Range<usize>,
    pub(super) end: usize,
}

impl Worklist {
    pub fn new(pools: &[Pool], mode: Mode) -> Self {
        let (touched, copies, runs, blocks, slots, terms, outcomes, coded, end) =
            Default::default();
        Self {
            pools: pools.into(),
            mode,
            touched,
            copies,
            runs,
            blocks,
            slots,
            terms,
            outcomes,
            coded,
            end,
        }
    }

    /// One that only copies, between the segments and the front of the buffer.
    pub fn copying(pools: &[Pool], segments: &[Segment], mode: Mode) -> Self {
        let mut list = Self::new(pools, mode);
        list.copy(segments, 0);
        list
    }

    /// Copies between the segments and the buffer from `place` on. Returns where that ends.
    pub fn copy(&mut self, segments: &[Segment], mut place: usize) -> usize {
        self.touched.extend(segments);
        for &segment in segments {
            self.copies.push((segment, place));
            place += segment.len;
        }
        self.end = self.end.max(place);
        place
    }

    /// The number of a new [`Outcome`].
    pub fn new_outcome(&mut self) -> usize {
        self.outcomes += 1;
        self.outcomes - 1
    }

    /// Adds these bytes of the pages to an outcome.
    pub fn sum(&mut self, segment: Segment, position: Position, outcome: usize) {
        self.touched.push(segment);
        let address = locate(&self.pools, &segment) as usize;
        self.add_terms(address..address + segment.len, false, position, outcome);
    }

    /// Encodes a slice into the buffer at `place`. Its outcome has the code's length and sum.
    /// Returns where the room ends that this needs.
    pub fn encode(
        &mut self,
        blocks: SliceBlocks<'_>,
        written: u32,
        place: usize,
        outcome: usize,
    ) -> usize {
        assert!(self.mode == Mode::Read && outcome < self.outcomes);
        let (first, seed) = (self.blocks.len(), blocks.position.seed());
        self.add_blocks(blocks, written);
        let end = self.place_blocks(first, place, |_, shape| shape.slot_bytes());
        let (place, outcome) = (place as u32, outcome as u32);
        let slot = |(earlier, block): (u32, &Block)| Slot {
            seed,
            slot: block.place,
            earlier,
            place,
            outcome,
        };
        self.slots.extend((0..).zip(&self.blocks[first..]).map(slot));
        end
    }

    /// Decodes a slice whose code is in the buffer at `place`, and with an outcome sums that code.
    pub fn decode(
        &mut self,
        blocks: SliceBlocks<'_>,
        CheckedCode(lengths): &CheckedCode,
        place: usize,
        outcome: Option<usize>,
    ) {
        assert!(self.mode == Mode::Write);
        let (first, position) = (self.blocks.len(), blocks.position);
        self.add_blocks(blocks, u32::MAX);
        let end = self.place_blocks(first, place, |index, _| lengths[index]);
        outcome.into_iter().for_each(|outcome| self.add_terms(place..end, true, position, outcome));
    }

    fn add_blocks(
        &mut self,
        SliceBlocks { coding, pieces, find, .. }: SliceBlocks<'_>,
        written: u32,
    ) {
        let mut segments = Vec::new();
        for (index, piece) in pieces.enumerate() {
            find(index, &mut segments);
            let (first_run, runs, mut start) = (self.runs.len() as u32, segments.len() as u32, 0);
            for segment in &segments {
                assert!(segment.len.is_multiple_of(piece.cell_bytes), "no cell is split");
                self.runs.push(Run {
                    address: locate(&self.pools, segment) as u64,
                    start: start as u64,
                });
                start += segment.len;
            }
            assert_eq!(start, piece.raw_bytes());
            self.touched.extend(&segments);
            let block = |shape| Block { shape, first_run, runs, place: 0 };
            piece.block_shapes(coding, written).for_each(|shape| self.blocks.push(block(shape)));
        }
    }

    /// Lays the blocks from `first` on one after another, and returns where they end.
    fn place_blocks(
        &mut self,
        first: usize,
        start: usize,
        bytes: impl Fn(usize, &BlockShape) -> usize,
    ) -> usize {
        let mut end = start;
        for (index, block) in self.blocks[first..].iter_mut().enumerate() {
            block.place = end as u32;
            end += bytes(index, &block.shape);
        }
        assert!(start.is_multiple_of(4) && start >= self.coded.end && u32::try_from(end).is_ok());
        self.coded = if self.coded.is_empty() { start } else { self.coded.start }..end;
        self.end = self.end.max(end);
        end
    }

    fn add_terms(
        &mut self,
        bytes: Range<usize>,
        is_staged: bool,
        position: Position,
        outcome: usize,
    ) {
        assert!(outcome < self.outcomes);
        self.terms.extend(bytes.clone().step_by(MOST_BYTES_PER_TERM).map(|address| Term {
            address: address as u64,
            seed: position.seed(),
            offset: (position.offset + address - bytes.start) as u32,
            bytes: MOST_BYTES_PER_TERM.min(bytes.end - address) as u32,
            outcome: outcome as u32,
            is_staged: is_staged.into(),
        }));
    }
}

/// A slice under a block codec.
pub(crate) struct SliceBlocks<'a> {
    pub coding: &'a Coding,
    /// What its code counts as in the checksum.
    pub position: Position,
    pub pieces: &'a mut dyn Iterator<Item = Piece>,
    /// Replaces a list with the segments of the piece that has this index.
    pub find: &'a dyn Fn(usize, &mut Vec<Segment>),
}

/// The length of each block in a slice's code, which is safe to decode for as long as it is unchanged.
pub(crate) struct CheckedCode(Vec<usize>);

impl CheckedCode {
    pub fn new(mut pieces: impl Iterator<Item = Piece>, mut code: &[u8]) -> Result<Self, Damaged> {
        let mut lengths = Vec::new();
        pieces.try_for_each(|piece| piece.check_blocks(&mut code, &mut lengths))?;
        code.is_empty().then_some(Self(lengths)).ok_or(Damaged)
    }
}
