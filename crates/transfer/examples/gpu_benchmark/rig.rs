//! Each way to move a request's bytes, timed by the host's clock until they have landed.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use kvferry_codecs::Piece;
use kvferry_transfer::{
    Codec, Config, Content, Engine, Pages, Peer, Pool, Pull, Transport,
    copy_stage::{self, Ranges},
};

use crate::{
    cache::{Cache, PAGE_TOKENS, TOKEN_BYTES, check_and_clear, merged, pattern},
    driver::{Stream, pinned},
    sender::Sender,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    WithinGpu,
    ToHost,
    FromHost,
}

#[derive(Clone, Copy)]
pub enum Way {
    /// One `cuMemcpy` of as many contiguous bytes.
    Plain,
    CallPerPiece,
    CopyStage,
    /// From the other process: over CUDA IPC within the GPU, and otherwise over TCP.
    WholePull,
}

/// One request's pages on both sides.
pub struct Request {
    number: usize,
    bytes: usize,
    ids: [Vec<u32>; 2],
    pieces: [Vec<Range<usize>>; 2],
    runs: [Vec<Range<usize>>; 2],
}

impl Request {
    pub fn new(cache: Cache, tokens: usize, fragmented: bool, number: usize) -> Self {
        let ids = [1, 2].map(|seed| cache.request(tokens, number, fragmented.then_some(seed)));
        let pieces = ids.each_ref().map(|ids| cache.pieces(ids));
        let runs = pieces.each_ref().map(|pieces| merged(pieces));
        Self { number, bytes: tokens * TOKEN_BYTES, ids, pieces, runs }
    }
}

pub struct Rig {
    /// Over CUDA IPC, and over TCP.
    links: [(Peer, Engine); 2],
    sender: Sender,
    target: Pool,
    /// Pinned memory of the pools' size.
    host: usize,
    stream: Stream,
}

impl Rig {
    pub fn new(cache: Cache) -> Self {
        let (target, stream) = (Pool::cuda(0, cache.bytes()).unwrap(), Stream::new());
        let sender = Sender::start(cache);
        let links = [Transport::CudaIpc, Transport::Tcp].map(|transport| {
            let mut config = Config::default();
            config.same_host = transport == Transport::CudaIpc;
            let engine = Engine::new(config, cache.layout(), [target.clone()]).unwrap();
            let peer = engine.connect(&sender.address).unwrap();
            assert_eq!(peer.transport(), transport);
            (peer, engine)
        });
        Self { links, sender, target, host: pinned(cache.bytes()), stream }
    }

    pub fn time(&mut self, path: Path, way: Way, request: &Request) -> Duration {
        let [mut from, mut to] = request.runs.each_ref().map(|runs| Ranges::new(runs));
        let copies = self.driver_copies(path, way, request);
        let (source, target, began) = (&self.sender.pool, &self.target, Instant::now());
        match (way, path) {
            (Way::WholePull, _) => return self.pull(path, request, Codec::Raw, false),
            (Way::CopyStage, Path::WithinGpu) => {
                copy_stage::within_gpu(source, &mut from, target, &mut to).unwrap();
            }
            (Way::CopyStage, Path::ToHost) => {
                copy_stage::to_host(source, &mut from, |_| ()).unwrap()
            }
            (Way::CopyStage, Path::FromHost) => {
                copy_stage::from_host(target, &mut to, |_| ()).unwrap()
            }
            // SAFETY: the pools and the pinned memory have one size, and each range lies within it.
            _ => unsafe { self.stream.copy(&copies) },
        }
        began.elapsed()
    }

    pub fn pull(
        &mut self,
        path: Path,
        request: &Request,
        codec: Codec,
        checksum: bool,
    ) -> Duration {
        let (ticket, began) = (self.sender.offer(&request.ids[0]), Instant::now());
        let pull = Pull::new([Pages::new(request.ids[1].clone())]).codec(codec).checksum(checksum);
        self.links[usize::from(path != Path::WithinGpu)]
            .0
            .pull(ticket, pull)
            .unwrap()
            .wait()
            .unwrap();
        began.elapsed()
    }

    /// The kernels' times to encode the request and to decode it. Panics unless its first and last
    /// pieces land as the CPU's codec makes them.
    pub fn codec_kernels(
        &self,
        request: &Request,
        codec: &Codec,
        content: Content,
        runs: u32,
    ) -> [Duration; 2] {
        let (tokens, [from, to]) = (0..PAGE_TOKENS as u32, &request.pieces);
        let coding = codec.coding(tokens.clone()).unwrap();
        let piece =
            Piece { content, layer: 0, heads: 0..4, tokens, cell_bytes: 256, heads_first: true };
        let times = copy_stage::codec_kernels(
            &coding,
            &piece,
            (&self.sender.pool, from),
            (&self.target, to),
            runs,
        );
        for index in [0, from.len() - 1] {
            let (mut expected, mut code) =
                (pattern(from[index].clone()), vec![0; piece.most_coded_bytes()]);
            piece.encode(&coding, &expected, &mut code);
            piece.decode(&code, &mut expected).unwrap();
            let mut landed = vec![0; expected.len()];
            self.target.read(to[index].start, &mut landed).unwrap();
            assert!(landed == expected, "{codec} landed wrong values");
        }
        times.unwrap()
    }

    fn driver_copies(&self, path: Path, way: Way, request: &Request) -> Vec<(usize, usize, usize)> {
        let [source, target] = [&self.sender.pool, &self.target].map(|pool| pool.as_ptr() as usize);
        let start = request.number % (self.target.size() / request.bytes) * request.bytes;
        let [from, to] = &request.pieces;
        let pieces = match way {
            Way::Plain => vec![(start, start, request.bytes)],
            Way::CallPerPiece => {
                from.iter().zip(to).map(|(a, b)| (a.start, b.start, a.len())).collect()
            }
            Way::CopyStage | Way::WholePull => Vec::new(),
        };
        let (mut copies, mut staged) = (Vec::<(usize, usize, usize)>::new(), self.host + start);
        for (from, to, len) in pieces {
            let from = if path == Path::FromHost { staged } else { source + from };
            let to = if path == Path::ToHost { staged } else { target + to };
            staged += len;
            match copies.last_mut() {
                Some(last) if (last.0 + last.2, last.1 + last.2) == (from, to) => last.2 += len,
                _ => copies.push((from, to, len)),
            }
        }
        copies
    }

    /// Panics unless each of kvferry's ways lands every byte of the request.
    pub fn check(&mut self, request: &Request) {
        let [from, to] = &request.pieces;
        for (path, way) in [
            (Path::WithinGpu, Way::CopyStage),
            (Path::WithinGpu, Way::WholePull),
            (Path::ToHost, Way::WholePull),
        ] {
            self.time(path, way, request);
            check_and_clear(&self.target, from, to);
        }
        let [mut read, mut written] = request.runs.each_ref().map(|runs| Ranges::new(runs));
        let mut bytes = Vec::new();
        copy_stage::to_host(&self.sender.pool, &mut read, |part| bytes.extend(part)).unwrap();
        assert!(bytes == from.iter().map(|it| pattern(it.clone())).collect::<Vec<_>>().concat());
        let mut rest = &bytes[..];
        let receive = |part: &mut [u8]| part.copy_from_slice(rest.split_off(..part.len()).unwrap());
        copy_stage::from_host(&self.target, &mut written, receive).unwrap();
        check_and_clear(&self.target, from, to);
    }
}
