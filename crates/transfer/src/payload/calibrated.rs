//! Takes blocks through the calibrated codec.
//!
//! A block depends on the same tokens in the layer before, but lanes take and deliver slices in any
//! order. So each range of tokens has a chain, which codes its blocks in turn for whichever thread
//! comes by. Different chains run at once, and so does the host's entropy coder on any blocks.

use std::{
    collections::{HashMap, VecDeque},
    io,
    ops::Range,
    sync::Arc,
};

use kvferry_codecs::{
    Codebook, Damaged,
    calibrated::{Block, Chain, Layer, Quantised, Rows},
};
use kvferry_kernels::on_this_thread;

use super::{Driver, PageGuard, blocks::damaged, checksum::coded_digest};
use crate::{
    Error,
    config::transforms::{Cells, ExternalChain},
    layout::Segment,
    memory::{
        cuda::{GpuChain, LayerBlock},
        scatter::{gather, scatter},
    },
    os,
    protocol::{Digest, Slice},
    sync::Mutex,
};

pub(super) struct CalibratedCoder {
    prompt_tokens: u32,
    written: u32,
    /// By their tokens. Each is made when its first block comes by.
    chains: Mutex<HashMap<Range<u32>, Arc<Mutex<Progress>>>>,
}

/// Who makes a chain's matrix products.
enum Transforms {
    Host(Chain),
    External(Box<dyn ExternalChain>),
    /// It has an entropy coder too.
    Gpu(GpuChain),
}

/// What the transforms make of a block, and take back.
enum Transformed {
    Symbols(Quantised),
    Code(Vec<u8>),
}

struct Progress {
    transforms: Transforms,
    /// The pieces that are yet to go through the chain.
    todo: VecDeque<u64>,
    /// On the sender: blocks that wait for the entropy coder.
    quantised: HashMap<u64, Arc<Quantised>>,
    /// On the sender: each block's code, in case a lane loses it.
    codes: HashMap<u64, Vec<u8>>,
    /// On the receiver: blocks that came before their turn.
    early: HashMap<u64, (Transformed, Digest)>,
}

impl Progress {
    /// The first block to do is done. After the last, what the transforms remember is of no use.
    fn advance(&mut self) {
        self.todo.pop_front();
        if self.todo.is_empty() {
            self.transforms = Transforms::Host(Chain::default());
        }
    }
}

impl CalibratedCoder {
    pub fn new(prompt_tokens: u32, written: u32) -> Self {
        Self { prompt_tokens, written, chains: Mutex::default() }
    }

    /// An error if a peer asked for a block that the codebook lacks.
    fn block<'a>(&'a self, slice: &Slice, driver: &'a Driver) -> io::Result<BlockSlice<'a>> {
        let find = || {
            let (index, heads, tokens) = slice.work.plan.block(slice.pieces.start)?;
            let codebook = driver.0.context().config.codebook.as_ref()?;
            let (step, size) = (codebook.facts().step, codebook.facts().group_heads as u32);
            (heads.start.is_multiple_of(size) && heads.end.is_multiple_of(size)).then_some(())?;
            let (Self { prompt_tokens, written, .. }, layer) = (self, codebook.layer(index)?);
            let block =
                Block { tokens, heads, prompt_tokens: *prompt_tokens, written: *written, step };
            Some(BlockSlice { coder: self, slice: slice.clone(), codebook, index, layer, block })
        };
        find().ok_or_else(|| damaged(Damaged))
    }

    pub fn most_coded_bytes(&self, slice: &Slice, driver: &Driver) -> io::Result<usize> {
        self.block(slice, driver).map(|it| it.block.most_coded_bytes(it.codebook.facts().head_dim))
    }

    pub fn encode(&self, slice: &Slice, driver: &Driver) -> io::Result<Vec<u8>> {
        self.block(slice, driver)?.encode(driver)
    }

    pub fn decode(&self, slice: &Slice, code: &[u8], driver: &Driver) -> io::Result<()> {
        self.block(slice, driver)?.decode(code, driver)
    }
}

/// A slice that is a block, with what codes it.
struct BlockSlice<'a> {
    coder: &'a CalibratedCoder,
    slice: Slice,
    codebook: &'a Codebook,
    index: u32,
    layer: &'a Layer,
    block: Block,
}

impl<'a> BlockSlice<'a> {
    /// Its code, which is empty if its offer has ended.
    fn encode(&self, driver: &Driver) -> io::Result<Vec<u8>> {
        let chain = self.chain(driver);
        let (own, mut progress) = (self.slice.pieces.start, chain.lock());
        while !progress.quantised.contains_key(&own) {
            if let Some(code) = progress.codes.get(&own) {
                return Ok(code.clone());
            }
            let Some(guard) = driver.enter(self.slice.work.job) else { return Ok(Vec::new()) };
            let next = progress.todo[0];
            match self.sibling(next, driver)?.transform(&mut progress.transforms, guard)? {
                Transformed::Symbols(symbols) => {
                    drop(progress.quantised.insert(next, symbols.into()))
                }
                Transformed::Code(code) => drop(progress.codes.insert(next, code)),
            }
            progress.advance();
        }
        let (quantised, mut code) = (progress.quantised[&own].clone(), Vec::new());
        drop(progress);
        quantised.encode(self.layer, &self.block, &mut code);
        let mut progress = chain.lock();
        progress.quantised.remove(&own);
        progress.codes.insert(own, code.clone());
        Ok(code)
    }

    /// Lands and reports this block and those that waited for it, or else leaves it waiting.
    fn decode(&self, code: &[u8], driver: &Driver) -> io::Result<()> {
        // The sender's refusal follows an empty one.
        if code.is_empty() {
            return Ok(());
        }
        let arrived = match driver.0.context().gpu_codebook {
            Some(_) => Transformed::Code(code.into()),
            None => Transformed::Symbols(
                Quantised::decode(self.layer, &self.block, code).map_err(damaged)?,
            ),
        };
        let (digest, job) = (coded_digest(&self.slice, code), self.slice.work.job);
        let chain = self.chain(driver);
        let progress = &mut *chain.lock();
        progress.early.insert(self.slice.pieces.start, (arrived, digest));
        while let Some((piece, (arrived, digest))) =
            progress.todo.front().and_then(|piece| progress.early.remove_entry(piece))
        {
            let next = self.sibling(piece, driver)?;
            let written = next.reconstruct(&mut progress.transforms, &arrived, driver);
            progress.advance();
            match written {
                Ok(Some(guard)) => guard.finish_with(&next.slice, digest),
                Ok(None) => progress.todo.clear(),
                Err(cause) => {
                    progress.todo.clear();
                    let error = Error::system("decode a block")(cause);
                    driver.step(|machine, _| machine.fail(job.id, error));
                }
            }
        }
        Ok(())
    }

    fn transform(&self, transforms: &mut Transforms, guard: PageGuard) -> io::Result<Transformed> {
        let (block, head_dim) = (&self.block, self.codebook.facts().head_dim);
        let chain = match transforms {
            Transforms::Host(chain) => chain,
            Transforms::External(chain) => {
                return chain.quantise(self.index, block, self.cells()).map(Transformed::Symbols);
            }
            Transforms::Gpu(chain) => {
                return self.on_gpu(&guard, |it| chain.encode(it)).map(Transformed::Code);
            }
        };
        let (segments, mut raw) = self.room()?;
        gather(guard.pools(), &segments, &mut raw)?;
        drop(guard);
        let mut rows = Rows::zeros(block.tokens.len() * block.heads.len() * head_dim);
        self.for_each_page(&mut raw, |page, bytes| rows.read(block.tokens.start, page, bytes));
        Ok(Transformed::Symbols(on_this_thread(|| chain.quantise(self.layer, block, &rows))))
    }

    /// Returns the guard under which it wrote the pages, or `None` if the pull has ended.
    fn reconstruct(
        &self,
        transforms: &mut Transforms,
        arrived: &Transformed,
        driver: &Driver,
    ) -> io::Result<Option<PageGuard>> {
        let (block, enter) = (&self.block, || driver.enter(self.slice.work.job));
        let rows = match (transforms, arrived) {
            (Transforms::Host(chain), Transformed::Symbols(symbols)) => {
                on_this_thread(|| chain.reconstruct(self.layer, block, symbols))
            }
            (Transforms::External(chain), Transformed::Symbols(symbols)) => {
                let write = |guard| {
                    chain.reconstruct(self.index, block, self.cells(), symbols).map(|()| guard)
                };
                return enter().map(write).transpose();
            }
            (Transforms::Gpu(chain), Transformed::Code(code)) => {
                let write =
                    |guard| self.on_gpu(&guard, |it| chain.decode(it, code)).map(|()| guard);
                return enter().map(write).transpose();
            }
            _ => unreachable!("only a GPU takes codes, and it takes nothing else"),
        };
        let (segments, mut raw) = self.room()?;
        self.for_each_page(&mut raw, |page, bytes| rows.write(block.tokens.start, page, bytes));
        let write = |guard: PageGuard| scatter(guard.pools(), &segments, &raw).map(|_| guard);
        enter().map(write).transpose()
    }

    fn on_gpu<T>(&self, guard: &PageGuard, call: impl FnOnce(LayerBlock<'_>) -> T) -> T {
        let (Self { layer, block, slice, .. }, mut segments) = (self, Vec::new());
        slice.work.segments(slice.pieces.clone(), &mut segments);
        call(LayerBlock {
            layer,
            block,
            pools: guard.pools(),
            cells: self.cells(),
            segments: &segments,
        })
    }

    fn cells(&self) -> [Cells; 2] {
        let (work, Block { tokens, heads, .. }) = (&*self.slice.work, &self.block);
        [0, 1].map(|half| {
            let mut regions = work.plan.block_regions(self.slice.pieces.start, work.side());
            let cells = regions
                .find_map(|it| it.cells(half, &work.pages.read(), tokens.clone(), heads.start));
            cells.expect("a layout with a codebook has each layer's keys and values")
        })
    }

    fn sibling(&self, piece: u64, driver: &'a Driver) -> io::Result<Self> {
        let slice = Slice { work: self.slice.work.clone(), pieces: piece..piece + 1 };
        self.coder.block(&slice, driver)
    }

    fn chain(&self, driver: &Driver) -> Arc<Mutex<Progress>> {
        let start = || {
            let todo = self.slice.work.plan.blocks_of(&self.block.tokens).collect();
            let context = driver.0.context();
            let transforms = match (&context.gpu_codebook, &context.config.transforms) {
                (Some(codebook), _) => Transforms::Gpu(GpuChain::new(codebook.clone())),
                (None, Some(external)) => Transforms::External(external.start_chain()),
                (None, None) => Transforms::Host(Chain::default()),
            };
            let (quantised, codes, early) = Default::default();
            Arc::new(Mutex::new(Progress { transforms, todo, quantised, codes, early }))
        };
        self.coder.chains.lock().entry(self.block.tokens.clone()).or_insert_with(start).clone()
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
