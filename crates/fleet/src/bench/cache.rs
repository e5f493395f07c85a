//! One side's pool: filling the sender's, and checking the receiver's.

use kvferry_codecs::Coding;
use kvferry_transfer::{Codec, Config, Engine, Pool};

use super::error::{Error, Result};
use super::geometry::{Counts, Extent, Geometry, Ids};

/// The sender's pool is filled in steps that stay in the CPU's cache.
const FILL_BYTES: usize = 16 << 10;

/// A pool in a sweep's shape.
pub(super) struct Cache {
    pub geometry: Geometry,
    pub extent: Extent,
    pub pool: Pool,
}

/// A request's pages on both sides.
pub(super) struct Request {
    pub tokens: u32,
    pub from: Ids,
    pub to: Ids,
}

impl Cache {
    pub fn new(geometry: &Geometry, pages: Counts, shared: bool, gpu: Option<u16>) -> Result<Self> {
        let extent = geometry.extent(pages);
        let bytes = geometry.layout(&extent)?.pool_bytes(0);
        let pool = match gpu {
            Some(gpu) => Pool::cuda(gpu, bytes),
            None if shared => Pool::shared(bytes),
            None => Pool::private(bytes),
        }?;
        Ok(Self { geometry: geometry.clone(), extent, pool })
    }

    /// Makes it a sender's pool.
    pub fn fill(&self) -> Result<()> {
        let mut step = [0; FILL_BYTES];
        for offset in (0..self.pool.size()).step_by(FILL_BYTES) {
            self.geometry.pattern().fill(&mut step, offset);
            self.pool.write(offset, &step[..FILL_BYTES.min(self.pool.size() - offset)])?;
        }
        Ok(())
    }

    pub fn engine(&self, config: Config) -> Result<Engine> {
        Ok(Engine::new(config, self.geometry.layout(&self.extent)?, [self.pool.clone()])?)
    }

    /// Compares every byte of a request with those in the pool `source`, and then clears them.
    ///
    /// After a lossy codec the bytes must be exactly what that codec makes of the sender's. What
    /// the calibrated codec has coded is only cleared.
    pub fn check_and_clear(&self, request: &Request, source: &Extent, codec: &Codec) -> Result<()> {
        let (geometry, mut landed, mut zeros) = (&self.geometry, Vec::new(), Vec::new());
        let (mut sources, pattern) = (Vec::new(), geometry.pattern());
        let lossy = codec.coding(0..request.tokens).filter(|_| !codec.is_exact());
        for (region, tensor) in geometry.tensors.iter().enumerate() {
            let pages = request.from[tensor.group].iter().zip(&request.to[tensor.group]);
            let group = &geometry.groups[tensor.group];
            let pages = Vec::from_iter(pages.zip(group.pieces(request.tokens)));
            let lossy = lossy.as_ref().filter(|_| !tensor.content.stays_exact());
            let size = lossy.map_or(group.page_tokens, |it| it.piece_tokens(group.page_tokens));
            for piece in pages.chunk_by(|a, b| a.1.start / size == b.1.start / size) {
                let (mut filled, &((_, &page), ref first)) = (0, &piece[0]);
                let tokens = first.start..piece[piece.len() - 1].1.end;
                landed.resize(tokens.len() * tensor.row_bytes(), 0);
                sources.clear();
                for &((&from, &to), ref tokens) in piece {
                    let bytes = tokens.len() * tensor.row_bytes();
                    let offset = geometry.offset(&self.extent, region, to, tokens.start);
                    self.pool.read(offset, &mut landed[filled..][..bytes])?;
                    zeros.resize(bytes, 0);
                    self.pool.write(offset, &zeros)?;
                    let source = geometry.offset(source, region, from, tokens.start);
                    sources.push(source..source + bytes);
                    filled += bytes;
                }
                let right = match lossy {
                    None => pattern.matches(&landed, sources[0].start),
                    Some(Coding::Calibrated { .. }) => true,
                    Some(it) => landed == pattern.through(it, &tensor.piece(tokens), &sources),
                };
                if !right {
                    return Err(Error::WrongBytes { tokens: request.tokens, region, page });
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kvferry_transfer::{Pull, Ticket};

    use super::*;
    use crate::bench::shape_of_size;

    const SENDER_PAGES: u32 = 5;

    fn geometry() -> Geometry {
        Geometry::new(&shape_of_size(4100).unwrap().into()).unwrap()
    }

    fn request() -> Request {
        Request { tokens: 35, from: vec![vec![4, 0, 2]], to: vec![vec![1, 6, 3]] }
    }

    /// A receiver's pool after real engines have moved `request`.
    fn landed(request: &Request) -> Cache {
        let [source, target] =
            [SENDER_PAGES, 7].map(|it| Cache::new(&geometry(), vec![it], false, None).unwrap());
        source.fill().unwrap();
        let [sender, receiver] = [&source, &target].map(|it| it.engine(Config::default()).unwrap());
        let pages = |ids| geometry().lists(request.tokens, ids);
        let offer = sender.offer(Ticket::random(), pages(&request.from)).unwrap();
        let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
        peer.pull(offer.ticket(), Pull::new(pages(&request.to))).unwrap().wait().unwrap();
        target
    }

    fn wrong_place(cache: &Cache) -> Option<(usize, u32)> {
        let source = geometry().extent(vec![SENDER_PAGES]);
        cache.check_and_clear(&request(), &source, &Codec::Raw).err().map(|error| match error {
            Error::WrongBytes { region, page, .. } => (region, page),
            other => panic!("{other}"),
        })
    }

    #[test]
    fn a_request_passes_once_and_not_again_on_its_leftovers() {
        let cache = landed(&request());
        assert_eq!(wrong_place(&cache), None);
        assert_eq!(wrong_place(&cache), Some((0, 1)));
    }

    #[test]
    fn the_very_last_byte_is_checked() {
        let cache = landed(&request());
        let last = geometry().offset(&cache.extent, 3, 3, 35) - 1;
        cache.pool.write(last, &[0]).unwrap();
        assert_eq!(wrong_place(&cache), Some((3, 3)));
    }

    #[test]
    fn pages_from_the_wrong_place_are_found() {
        let cache = landed(&Request { from: vec![vec![4, 1, 2]], ..request() });
        assert_eq!(wrong_place(&cache), Some((0, 6)));
    }
}
