//! Takes blocks through the calibrated codec.
//!
//! A block depends on the same tokens in the layer before, but lanes take and deliver slices in any
//! order. So each range of tokens has a chain, which codes its blocks in turn for whichever thread
//! comes by. Different chains run at once.

use std::{
    collections::{HashMap, VecDeque},
    io,
    ops::Range,
};

use kvferry_codecs::{
    Codebook, Coding, Damaged,
    calibrated::{Block, Chain, Layer, Rows},
};
use kvferry_kernels::on_this_thread;

use super::coder::damaged;
use crate::{
    layout::Segment,
    memory::scatter::{gather, scatter},
    os,
    protocol::{Slice, Work},
    sync::Mutex,
    transport::{Driver, digest::coded_digest},
};

type Chains = HashMap<Range<u32>, Mutex<Progress>>;

#[derive(Default)]
struct Progress {
    chain: Chain,
    /// The pieces that are yet to go through it.
    todo: VecDeque<u64>,
    /// The sender keeps each code, in case a lane loses it. The receiver keeps those that are early.
    codes: HashMap<u64, Vec<u8>>,
}

/// A slice that is a block, with what codes it.
pub(super) struct BlockSlice<'a> {
    slice: Slice,
    codebook: &'a Codebook,
    layer: &'a Layer,
    block: Block,
}

impl<'a> BlockSlice<'a> {
    /// `None` if the slice is no block. An error if a peer asked for one that the codebook lacks.
    pub fn of(slice: &Slice, driver: &'a Driver) -> Option<io::Result<Self>> {
        let Some(Coding::Calibrated { prompt_tokens, written }) = slice.work.coding else {
            return None;
        };
        let (layer, heads, tokens) = slice.work.plan.block(slice.pieces.start)?;
        let find = || {
            let codebook = driver.0.identity().config.codebook.as_ref()?;
            let (step, size) = (codebook.facts().step, codebook.facts().group_heads as u32);
            (heads.start.is_multiple_of(size) && heads.end.is_multiple_of(size)).then_some(())?;
            let block = Block { tokens, heads, prompt_tokens, written, step };
            Some(Self { slice: slice.clone(), codebook, layer: codebook.layer(layer)?, block })
        };
        Some(find().ok_or_else(|| damaged(Damaged)))
    }

    pub fn most_coded_bytes(&self) -> usize {
        self.block.most_coded_bytes(self.codebook.facts().head_dim)
    }

    /// Its code, which is empty if its offer has ended.
    pub fn encode(&self, driver: &Driver) -> io::Result<Vec<u8>> {
        let Progress { chain, todo, codes } = &mut *self.progress().lock();
        while !codes.contains_key(&self.slice.pieces.start) {
            let Some(guard) = driver.enter(self.slice.work.job) else { return Ok(Vec::new()) };
            let next = self.sibling(todo[0], driver)?;
            let (segments, mut raw) = next.room()?;
            gather(guard.pools(), &segments, &mut raw)?;
            drop(guard);
            let (facts, block) = (self.codebook.facts(), &next.block);
            let mut rows = Rows::zeros(block.tokens.len() * block.heads.len() * facts.head_dim);
            next.for_each_page(&mut raw, |page, bytes| rows.read(block.tokens.start, page, bytes));
            let code = codes.entry(todo[0]).or_default();
            on_this_thread(|| chain.encode(next.layer, block, &rows, code));
            todo.pop_front();
        }
        Ok(codes[&self.slice.pieces.start].clone())
    }

    /// Lands and reports this block and those that waited for it, or else leaves it waiting.
    pub fn decode(&self, code: &[u8], driver: &Driver) -> io::Result<()> {
        let Progress { chain, todo, codes } = &mut *self.progress().lock();
        // The sender's refusal follows an empty one.
        codes.extend((!code.is_empty()).then(|| (self.slice.pieces.start, code.into())));
        while let Some((piece, code)) = todo.front().and_then(|piece| codes.remove_entry(piece)) {
            todo.pop_front();
            let next = self.sibling(piece, driver)?;
            let rows = on_this_thread(|| chain.decode(next.layer, &next.block, &code));
            // Nothing can follow a block that is damaged.
            let rows = rows.inspect_err(|_| todo.clear()).map_err(damaged)?;
            let (segments, mut raw) = next.room()?;
            next.for_each_page(&mut raw, |page, bytes| {
                rows.write(next.block.tokens.start, page, bytes)
            });
            let Some(guard) = driver.enter(self.slice.work.job) else { break };
            scatter(guard.pools(), &segments, &raw)?;
            guard.finish_with(&next.slice, coded_digest(&next.slice, &code));
        }
        Ok(())
    }

    fn sibling(&self, piece: u64, driver: &'a Driver) -> io::Result<Self> {
        let slice = Slice { work: self.slice.work.clone(), pieces: piece..piece + 1 };
        Self::of(&slice, driver).expect("a chain lists only blocks")
    }

    fn progress(&self) -> &Mutex<Progress> {
        let Work { codec_state, plan, .. } = &*self.slice.work;
        let chains = codec_state.get_or_init(|| {
            let mut chains = Chains::new();
            for (piece, block) in (0..plan.pieces).filter_map(|it| Some((it, plan.block(it)?))) {
                chains.entry(block.2).or_default().lock().todo.push_back(piece);
            }
            Box::new(chains)
        });
        &chains.downcast_ref::<Chains>().expect("only this codec has state")[&self.block.tokens]
    }

    /// Where its bytes lie, and a buffer for them.
    fn room(&self) -> io::Result<(Vec<Segment>, Vec<u8>)> {
        let mut segments = Vec::new();
        self.slice.work.segments(self.slice.pieces.clone(), &mut segments);
        os::zeroed(Segment::total(&segments)).map(|raw| (segments, raw))
    }

    fn for_each_page(
        &self,
        mut raw: &mut [u8],
        mut visit: impl FnMut(&kvferry_codecs::Piece, &mut [u8]),
    ) {
        for page in self.slice.work.plan.shapes(self.slice.pieces.clone()) {
            visit(&page, raw.split_off_mut(..page.raw_bytes()).expect("the buffer has every page"));
        }
    }
}
