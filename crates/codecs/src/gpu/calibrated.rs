//! Describes one layer of one block to the kernels of `transforms.cu` and `entropy.cu`.

use std::{ffi::CStr, ops::Range};

use bytemuck::{Pod, Zeroable, cast_slice, pod_collect_to_vec, pod_read_unaligned};
use half::f16;

use crate::{
    Content, Damaged,
    calibrated::{
        Block, Layer, Segment,
        entropy::{self, BAND},
    },
};

/// Each terminated PTX with its kernels.
pub const CALIBRATED_MODULES: [(&str, &[&CStr]); 2] = [
    (
        concat!(include_str!("transforms.ptx"), "\0"),
        &[
            c"read_rows",
            c"multiply",
            c"subtract",
            c"choose_references",
            c"quantise",
            c"correct",
            c"write_rows",
        ],
    ),
    (
        concat!(include_str!("entropy.ptx"), "\0"),
        &[c"classify", c"encode_streams", c"decode_streams", c"download"],
    ),
];
const TEAM_THREADS: usize = 128;
/// A team of `multiply` makes a square of sums with this side, and a warp stores squares of 16.
const TEAM_SIDE: usize = 128;
const SQUARE: usize = 16;
/// A team of `quantise` or `correct` takes so many of a group's coefficients through all tokens.
const STRIP: usize = 32;
const DOWNLOAD_TEAMS: usize = 32;
const ALIGNMENT: usize = 256;

/// The entropy coder's tables, as the GPU needs them.
pub fn entropy_tables() -> Vec<u8> {
    cast_slice(&entropy::flat_tables()).to_vec()
}

/// Where the GPU has one layer's maps, for some of its heads.
#[derive(Debug, Clone)]
pub struct LayerImage {
    heads: Range<u32>,
    /// Offsets of the weights and the biases of the analysis, the prediction and the synthesis.
    maps: [[usize; 2]; 3],
    frequencies: usize,
}

impl LayerImage {
    /// It comes with the bytes to put on the GPU.
    pub fn new(layer: &Layer, heads: Range<u32>) -> (Self, Vec<u8>) {
        let mut bytes = Vec::new();
        let mut add = |part: &[u8]| {
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
            bytes.extend(part);
            bytes.len() - part.len()
        };
        let maps = [0, 1, 2].map(|map| {
            let (mut weights, mut biases) = (Vec::new(), Vec::<f32>::new());
            for (matrix, bias) in layer.groups_of(&heads).iter().map(|it| it.maps()[map].unpack()) {
                weights.extend(matrix.into_iter().map(f16::from_f32));
                biases.extend(bias.expect("each map has a bias"));
            }
            [add(cast_slice(&weights)), add(cast_slice(&biases))]
        });
        (Self { heads, maps, frequencies: add(cast_slice(&layer.facts.rope.frequencies)) }, bytes)
    }
}

/// The keys, or the values, of a block. Addresses and strides are multiples of their numbers' size.
#[derive(Debug)]
pub struct Cells {
    /// What their region holds.
    pub content: Content,
    /// Of each token's first head.
    pub addresses: Vec<u64>,
    /// In bytes.
    pub head_stride: u64,
    /// In bytes.
    pub channel_stride: u64,
}

/// The addresses that a job works at. Each is a multiple of 256.
#[derive(Debug, Clone, Copy)]
pub struct Memory {
    /// Of the [`entropy_tables`].
    pub tables: usize,
    /// Of the layer's image.
    pub image: usize,
    /// [`BlockJob::scratch_bytes`], which begin with a copy of the host's.
    pub scratch: usize,
    /// [`BlockJob::host_bytes`] of pinned memory.
    pub host: usize,
    /// [`BlockJob::known_bytes`], for what the next layer is predicted from.
    pub known: usize,
    /// What the job of the layer before has left there.
    pub known_before: Option<usize>,
}

/// One run of a kernel, with teams of 128 threads.
#[derive(Debug, Clone, Copy)]
pub struct Launch {
    /// Its name.
    pub kernel: &'static CStr,
    /// How many. It may be 0.
    pub teams: usize,
    /// Its one argument.
    pub job: Job,
}

/// `job.h` explains it.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Job {
    cells: [[u64; 3]; 2],
    addresses: usize,
    steps: usize,
    segments: usize,
    results: usize,
    streams: usize,
    exact: usize,
    headers: usize,
    words: usize,
    results_on_host: usize,
    tables: usize,
    frequencies: usize,
    biases: [usize; 3],
    rows: usize,
    own: usize,
    guess: usize,
    known: usize,
    signs: usize,
    sizes: usize,
    inputs: usize,
    weights: usize,
    outputs: usize,
    tokens: u32,
    padded_tokens: u32,
    first_token: u32,
    groups: u32,
    width: u32,
    head_dim: u32,
    pairs: u32,
    interleaved: u32,
    rotary_start: u32,
    segment_count: u32,
    has_guess: u32,
    step: f32,
    units: [f32; 2],
}

/// Where a band's code lies among the words.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Code {
    start: u32,
    words: u16,
    table: u16,
}

/// One layer of one block.
///
/// It fills the front of the host's memory, which is then copied to the front of the scratch. Its
/// launches follow in order, and leave their results on the host.
pub struct BlockJob<'a> {
    layer: &'a Layer,
    image: &'a LayerImage,
    block: &'a Block,
    cells: [Cells; 2],
    segments: Vec<Segment>,
    stream_count: usize,
    /// With offsets in the scratch in place of addresses.
    job: Job,
    scratch_bytes: usize,
}

impl<'a> BlockJob<'a> {
    /// The block's heads must be among the image's.
    pub fn new(
        layer: &'a Layer,
        image: &'a LayerImage,
        block: &'a Block,
        cells: [Cells; 2],
    ) -> Self {
        let (tokens, width, segments) = (block.tokens.len(), layer.width(), block.segments());
        let (groups, padded_tokens) =
            (layer.groups_of(&block.heads).len(), tokens.next_multiple_of(SQUARE));
        assert!(image.heads.start <= block.heads.start && block.heads.end <= image.heads.end);
        assert!(cells.iter().all(|it| it.addresses.len() == tokens) && width.is_multiple_of(STRIP));
        let (values, stream_count) =
            (groups * padded_tokens * width, groups * segments.len() * width / BAND);
        let mut end = 0usize;
        let mut room = |bytes: usize| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + bytes;
            start
        };
        let job = Job {
            cells: cells
                .each_ref()
                .map(|it| [it.head_stride, it.channel_stride, it.content.split().1 as u64]),
            addresses: room(2 * 8 * tokens),
            steps: room(4 * tokens),
            segments: room(16 * segments.len()),
            results: room(8),
            streams: room(size_of::<Code>() * stream_count),
            exact: room(4 * groups * tokens),
            headers: room(2 * groups * tokens),
            // A value takes at most 4 bytes in an exact row, and its symbol of 0 then 12 bits.
            words: room(6 * values + 8 * stream_count),
            rows: room(2 * values),
            own: room(4 * values),
            guess: room(4 * values),
            signs: room(32 * groups * tokens),
            sizes: room(4 * groups * tokens),
            tokens: tokens as u32,
            padded_tokens: padded_tokens as u32,
            first_token: block.tokens.start,
            groups: groups as u32,
            width: width as u32,
            head_dim: layer.head_dim() as u32,
            pairs: layer.facts.rope.frequencies.len() as u32,
            interleaved: layer.facts.rope.interleaved.into(),
            rotary_start: layer.facts.rope.rotary_start as u32,
            units: layer.facts.units,
            segment_count: segments.len() as u32,
            step: block.step,
            ..Job::default()
        };
        assert!(u32::try_from(end).is_ok(), "the kernels count a block's bytes in 32 bits");
        Self { layer, image, block, cells, segments, stream_count, job, scratch_bytes: end }
    }

    /// See [`Memory`].
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// See [`Memory`].
    pub fn host_bytes(&self) -> usize {
        self.job.rows
    }

    /// See [`Memory`].
    pub fn known_bytes(&self) -> usize {
        self.job.own - self.job.rows
    }

    /// Returns how many bytes of `host` it has filled, and the launches.
    pub fn start_encoding(&self, memory: Memory, host: &mut [u8]) -> (usize, Vec<Launch>) {
        self.describe_block(host);
        let (job, [analysis, prediction, _]) = self.at(memory);
        let mut launches =
            vec![by_row(c"read_rows", job), product(job, job.rows, analysis, job.own)];
        launches
            .extend(memory.known_before.map(|known| product(job, known, prediction, job.guess)));
        launches.extend([
            by_row(c"subtract", job),
            thread_by_row(c"choose_references", job),
            by_strip(c"quantise", job),
            thread_by_row(c"classify", job),
            self.by_stream(c"encode_streams", job),
            download(job),
        ]);
        (self.job.streams, launches)
    }

    /// The block's code, once the launches have ended.
    pub fn finish_encoding(&self, host: &[u8]) -> Vec<u8> {
        let Job { streams, exact, headers, words, groups, tokens, .. } = self.job;
        let rows = (groups * tokens) as usize;
        let headers: Vec<u16> = pod_collect_to_vec(&host[headers..][..2 * rows]);
        let (words, width, mut code) = (&host[words..], self.layer.width(), Vec::new());
        let places: Vec<u32> = pod_collect_to_vec(&host[exact..][..4 * rows]);
        let exact = places.into_iter().enumerate().filter_map(|(row, place)| {
            Some((
                row,
                pod_collect_to_vec(&words[2 * place.checked_sub(1)? as usize..][..4 * width]),
            ))
        });
        let mut streams = host[streams..].chunks(size_of::<Code>()).map(pod_read_unaligned::<Code>);
        self.block.write_code(&headers, &Vec::from_iter(exact), &mut code, |_, _, code| {
            for Code { start, words: count, table } in streams.by_ref().take(width / BAND) {
                let words = &words[2 * start as usize..][..2 * usize::from(count)];
                entropy::Stream { table: table as u8, words }.write(code);
            }
        });
        code
    }

    /// Like [`Self::start_encoding`].
    pub fn start_decoding(
        &self,
        code: &[u8],
        memory: Memory,
        host: &mut [u8],
    ) -> Result<(usize, Vec<Launch>), Damaged> {
        self.describe_block(host);
        let (mut streams, mut words) = (Vec::new(), Vec::<u8>::new());
        let (headers, exact) = self.block.read_code(self.layer, code, |_, _, _, code| {
            for _ in 0..self.layer.width() / BAND {
                let (start, it) = (words.len() as u32 / 2, entropy::Stream::read(code)?);
                streams.push(Code {
                    start,
                    words: (it.words.len() / 2) as u16,
                    table: it.table.into(),
                });
                words.extend(it.words);
            }
            Ok(())
        })?;
        words.resize(words.len().next_multiple_of(4), 0);
        for (row, values) in exact {
            put(host, self.job.exact + 4 * row, &[1 + words.len() as u32 / 2]);
            words.extend(cast_slice::<f32, u8>(&values));
        }
        let end = Some(self.job.words + words.len())
            .filter(|&end| end <= self.host_bytes())
            .ok_or(Damaged)?;
        put(host, self.job.streams, &streams);
        put(host, self.job.headers, &headers);
        put(host, self.job.words, &words);

        let (job, [_, prediction, synthesis]) = self.at(memory);
        let mut launches = vec![self.by_stream(c"decode_streams", job)];
        launches
            .extend(memory.known_before.map(|known| product(job, known, prediction, job.guess)));
        launches.extend([
            by_strip(c"correct", job),
            product(job, job.known, synthesis, job.own),
            by_row(c"write_rows", job),
            download(job),
        ]);
        Ok((end, launches))
    }

    /// Whether every stream ended where it should, once the launches have.
    pub fn finish_decoding(&self, host: &[u8]) -> Result<(), Damaged> {
        let [_, is_damaged]: [u32; 2] = pod_read_unaligned(&host[self.job.results..][..8]);
        (is_damaged == 0).then_some(()).ok_or(Damaged)
    }

    fn describe_block(&self, host: &mut [u8]) {
        let Job { addresses, steps, segments, results, words, .. } = self.job;
        put(host, addresses, &self.cells[0].addresses);
        put(host, addresses + 8 * self.block.tokens.len(), &self.cells[1].addresses);
        put(host, steps, &self.block.steps());
        let segment =
            |it: &Segment| [it.run.start, it.run.end, it.class, it.tokens()].map(|it| it as u32);
        put(host, segments, &Vec::from_iter(self.segments.iter().map(segment)));
        host[results..words].fill(0);
    }

    /// The kernels' argument, and the address of each map's weights.
    fn at(&self, memory: Memory) -> (Job, [usize; 3]) {
        let (mut job, width) = (self.job, self.layer.width());
        job.results_on_host = memory.host + job.results;
        let in_host_copy = [
            &mut job.addresses,
            &mut job.steps,
            &mut job.segments,
            &mut job.results,
            &mut job.streams,
            &mut job.exact,
            &mut job.headers,
            &mut job.words,
        ];
        let on_device =
            [&mut job.rows, &mut job.own, &mut job.guess, &mut job.signs, &mut job.sizes];
        in_host_copy.into_iter().chain(on_device).for_each(|offset| *offset += memory.scratch);
        let skipped = self.layer.groups_of(&(self.image.heads.start..self.block.heads.start)).len();
        job.biases = self.image.maps.map(|[_, biases]| memory.image + biases + 4 * skipped * width);
        (job.tables, job.frequencies) = (memory.tables, memory.image + self.image.frequencies);
        (job.known, job.has_guess) = (memory.known, memory.known_before.is_some().into());
        (
            job,
            self.image
                .maps
                .map(|[weights, _]| memory.image + weights + 2 * skipped * width * width),
        )
    }

    fn by_stream(&self, kernel: &'static CStr, job: Job) -> Launch {
        Launch { kernel, teams: self.stream_count.div_ceil(TEAM_THREADS), job }
    }
}

fn by_row(kernel: &'static CStr, job: Job) -> Launch {
    Launch { kernel, teams: (job.groups * job.tokens) as usize, job }
}

fn thread_by_row(kernel: &'static CStr, job: Job) -> Launch {
    Launch { kernel, teams: ((job.groups * job.tokens) as usize).div_ceil(TEAM_THREADS), job }
}

fn by_strip(kernel: &'static CStr, job: Job) -> Launch {
    Launch { kernel, teams: (job.groups * job.width) as usize / STRIP, job }
}

fn product(job: Job, inputs: usize, weights: usize, outputs: usize) -> Launch {
    let [down, across] = [job.tokens, job.width].map(|it| (it as usize).div_ceil(TEAM_SIDE));
    let teams = job.groups as usize * down * across;
    Launch { kernel: c"multiply", teams, job: Job { inputs, weights, outputs, ..job } }
}

fn download(job: Job) -> Launch {
    Launch { kernel: c"download", teams: DOWNLOAD_TEAMS, job }
}

fn put<T: Pod>(host: &mut [u8], at: usize, values: &[T]) {
    host[at..][..size_of_val(values)].copy_from_slice(cast_slice(values));
}
