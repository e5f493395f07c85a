//! Runs the calibrated codec on the GPU that holds the pages. Only a block's code crosses the bus.

use std::{collections::HashMap, io, ops::Range, sync::Arc};

use kvferry_codecs::{
    Codebook,
    calibrated::{Block, Layer},
    gpu::{self, BlockJob, Launch, LayerImage, Memory},
};

use super::{Device, device::Allocation, pinned::Pinned};
use crate::{
    config::transforms::Cells,
    layout::Segment,
    memory::{Mode, Pool, RangeLock, locate},
    sync::Mutex,
};

/// A codebook's maps for an engine's layers and heads.
#[derive(Debug)]
pub(crate) struct GpuCodebook {
    device: Arc<Device>,
    tables: Allocation,
    layers: HashMap<u32, (LayerImage, Allocation)>,
    /// Freeing one would wait for the whole GPU, so they stay. Their sizes are powers of two.
    spares: Mutex<Vec<(usize, Allocation)>>,
}

/// Device memory that goes back to the spares, with no call to the driver.
struct Loan {
    owner: Arc<GpuCodebook>,
    address: usize,
    memory: Option<(usize, Allocation)>,
}

/// Takes one range of tokens through the layers.
pub(crate) struct GpuChain {
    codebook: Arc<GpuCodebook>,
    /// The coefficients that the receiver has, by layer and heads, until the next layer uses them.
    known: HashMap<(u32, Range<u32>), Loan>,
}

/// One layer of a block, in its pages.
pub(crate) struct LayerBlock<'a> {
    pub layer: &'a Layer,
    pub block: &'a Block,
    pub pools: &'a [Pool],
    /// Its keys and its values, which lie within `segments`.
    pub cells: [Cells; 2],
    pub segments: &'a [Segment],
}

impl GpuCodebook {
    /// `layers` has each layer with its heads.
    pub fn upload(
        device: &Arc<Device>,
        codebook: &Codebook,
        layers: Vec<(u32, Range<u32>)>,
    ) -> io::Result<Self> {
        let upload = |bytes: &[u8]| {
            let memory = device.allocate(bytes.len())?;
            // SAFETY: both have this length.
            unsafe { device.copy(bytes.as_ptr(), memory.address as _, bytes.len()) }
                .map(|()| memory)
        };
        let upload_layer = |(index, heads)| {
            let (image, bytes) =
                LayerImage::new(codebook.layer(index).expect("the layout fits it"), heads);
            Ok((index, (image, upload(&bytes)?)))
        };
        let layers = layers.into_iter().map(upload_layer).collect::<io::Result<_>>()?;
        let tables = upload(&gpu::entropy_tables())?;
        Ok(Self { device: device.clone(), tables, layers, spares: Mutex::default() })
    }

    fn borrow(self: &Arc<Self>, bytes: usize) -> io::Result<Loan> {
        let len = bytes.next_power_of_two();
        let spare = self.spares.lock().extract_if(.., |it| it.0 == len).next();
        let memory = spare.map_or_else(|| self.device.allocate(len), |it| Ok(it.1))?;
        Ok(Loan { owner: self.clone(), address: memory.address, memory: Some((len, memory)) })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.owner.spares.lock().extend(self.memory.take());
    }
}

impl GpuChain {
    pub fn new(codebook: Arc<GpuCodebook>) -> Self {
        Self { codebook, known: HashMap::new() }
    }

    pub fn encode(&mut self, block: LayerBlock<'_>) -> io::Result<Vec<u8>> {
        let start =
            |job: &BlockJob<'_>, memory, host: &mut [u8]| Ok(job.start_encoding(memory, host));
        self.run(block, Mode::Read, start, |job, host| Ok(job.finish_encoding(host)))
    }

    pub fn decode(&mut self, block: LayerBlock<'_>, code: &[u8]) -> io::Result<()> {
        let start = |job: &BlockJob<'_>, memory, host: &mut [u8]| {
            job.start_decoding(code, memory, host).map_err(io::Error::other)
        };
        self.run(block, Mode::Write, start, |job, host| {
            job.finish_decoding(host).map_err(io::Error::other)
        })
    }

    /// Nothing is under way afterwards. A call that fails leaves the chain as it was.
    fn run<T>(
        &mut self,
        LayerBlock { layer, block, pools, cells, segments }: LayerBlock<'_>,
        mode: Mode,
        start: impl FnOnce(&BlockJob<'_>, Memory, &mut [u8]) -> io::Result<(usize, Vec<Launch>)>,
        finish: impl FnOnce(&BlockJob<'_>, &[u8]) -> io::Result<T>,
    ) -> io::Result<T> {
        let GpuCodebook { device, tables, layers, .. } = &*self.codebook;
        let (image, maps) = &layers[&layer.facts.index];
        let job = BlockJob::new(
            layer,
            image,
            block,
            cells.map(|it| addresses_of(pools, it, block, layer)),
        );
        let _entered = device.enter()?;
        let (scratch, known) =
            (self.codebook.borrow(job.scratch_bytes())?, self.codebook.borrow(job.known_bytes())?);
        let (before, host) = (
            layer.facts.after.map(|it| (it, block.heads.clone())),
            device.borrow_buffer(job.host_bytes())?,
        );
        let memory = Memory {
            tables: tables.address,
            image: maps.address,
            scratch: scratch.address,
            host: host.address,
            known: known.address,
            known_before: before.as_ref().and_then(|it| self.known.get(it)).map(|it| it.address),
        };
        // SAFETY: the buffer is initialised and on loan, and each slice is used only while no kernel runs.
        let bytes_of =
            |it: &Pinned| unsafe { std::slice::from_raw_parts_mut(it.address as *mut u8, it.len) };
        let result = start(&job, memory, bytes_of(&host)).and_then(|(filled, launches)| {
            let _lock = RangeLock::for_engine(pools, segments, mode);
            // SAFETY: the job stays within its cells, which were checked against the pools, and within
            // memory of the sizes that it asked for. All of that outlives the call, which waits.
            device.with_channel(|channel| unsafe {
                channel.start_copy(host.address as _, scratch.address as _, filled)?;
                for Launch { kernel, teams, mut job } in
                    launches.into_iter().filter(|it| it.teams > 0)
                {
                    channel.start_kernel(kernel, teams as u32, &mut [(&raw mut job).cast()])?;
                }
                channel.wait_asleep()
            })?;
            finish(&job, bytes_of(&host))
        });
        device.spares.lock().buffers.push(host);
        let answer = result?;
        before.into_iter().for_each(|it| drop(self.known.remove(&it)));
        self.known.insert((layer.facts.index, block.heads.clone()), known);
        Ok(answer)
    }
}

fn addresses_of(pools: &[Pool], cells: Cells, block: &Block, layer: &Layer) -> gpu::Cells {
    let Cells { pool, content, offsets, head_stride, channel_stride } = cells;
    let last = (block.heads.len() as u64 - 1) * head_stride
        + (layer.head_dim() as u64 - 1) * channel_stride;
    let len = (last + content.element().1) as usize;
    let address = |offset| locate(pools, &Segment { pool, offset: offset as usize, len }) as u64;
    gpu::Cells {
        content,
        addresses: offsets.into_iter().map(address).collect(),
        head_stride,
        channel_stride,
    }
}
