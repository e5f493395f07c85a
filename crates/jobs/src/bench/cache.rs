//! One side's pool: filling the sender's, and checking the receiver's.

use kvferry_transfer::{Codec, Config, Engine, Pool};

use super::error::{Error, Result};
use super::pattern;
use super::shape::Geometry;

/// The sender's pool is filled in steps that stay in the CPU's cache.
const FILL_BYTES: usize = 16 << 10;

/// A pool in a sweep's shape.
pub(super) struct Cache {
    geometry: Geometry,
    pages: u32,
    pool: Pool,
}

/// A request's pages on both sides.
pub(super) struct Request {
    pub tokens: u32,
    pub from: Vec<u32>,
    pub to: Vec<u32>,
}

impl Cache {
    /// A receiver's pool. No peer reads it, so it is private whatever the transport.
    pub fn empty(geometry: Geometry, pages: u32, gpu: Option<u16>) -> Result<Self> {
        Self::allocate(geometry, pages, false, gpu)
    }

    /// A sender's pool, filled with the pattern.
    pub fn filled(geometry: Geometry, pages: u32, shared: bool, gpu: Option<u16>) -> Result<Self> {
        let cache = Self::allocate(geometry, pages, shared, gpu)?;
        let mut step = [0; FILL_BYTES];
        for offset in (0..cache.pool.size()).step_by(FILL_BYTES) {
            pattern::fill(&mut step, offset);
            cache.pool.write(offset, &step[..FILL_BYTES.min(cache.pool.size() - offset)])?;
        }
        Ok(cache)
    }

    fn allocate(geometry: Geometry, pages: u32, shared: bool, gpu: Option<u16>) -> Result<Self> {
        let bytes = geometry.layout(pages)?.pool_bytes(0);
        let pool = match gpu {
            Some(gpu) => Pool::cuda(gpu, bytes),
            None if shared => Pool::shared(bytes),
            None => Pool::private(bytes),
        }?;
        Ok(Self { geometry, pages, pool })
    }

    pub fn engine(&self, config: Config) -> Result<Engine> {
        Ok(Engine::new(config, self.geometry.layout(self.pages)?, [self.pool.clone()])?)
    }

    /// Compares every byte of a request with the sender's, whose pool has `sender_pages`. Then
    /// clears the pages, so that no later request can pass on what this one left.
    ///
    /// After a lossy codec the bytes must be exactly what that codec makes of the sender's.
    pub fn check_and_clear(
        &self,
        request: &Request,
        sender_pages: u32,
        codec: &Codec,
    ) -> Result<()> {
        let geometry = self.geometry;
        let piece_bytes = geometry.page_tokens() as usize * geometry.row_bytes();
        let request_bytes = request.tokens as usize * geometry.row_bytes();
        let (mut piece, zeros) = (vec![0; piece_bytes], vec![0; piece_bytes]);
        let lossy = codec.coding(0..request.tokens).filter(|_| !codec.is_exact());
        for region in 0..geometry.regions() {
            for (place, (&from, &page)) in request.from.iter().zip(&request.to).enumerate() {
                let landed = &mut piece[..piece_bytes.min(request_bytes - place * piece_bytes)];
                let offset = geometry.offset(self.pages, region, page);
                self.pool.read(offset, landed)?;
                let source = geometry.offset(sender_pages, region, from);
                let right = lossy.as_ref().map_or_else(
                    || pattern::matches(landed, source),
                    |coding| {
                        let first = place as u32 * geometry.page_tokens();
                        let tokens = first..first + (landed.len() / geometry.row_bytes()) as u32;
                        *landed
                            == *pattern::through(coding, &geometry.piece(region, tokens), source)
                    },
                );
                if !right {
                    return Err(Error::WrongBytes { tokens: request.tokens, region, page });
                }
                self.pool.write(offset, &zeros)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kvferry_transfer::{Pages, Pull, Ticket};

    use super::*;
    use crate::bench::shape_of_size;

    const SENDER_PAGES: u32 = 5;

    fn geometry() -> Geometry {
        Geometry::new(shape_of_size(4100).unwrap()).unwrap()
    }

    fn request() -> Request {
        Request { tokens: 35, from: vec![4, 0, 2], to: vec![1, 6, 3] }
    }

    /// A receiver's pool after real engines have moved `request`.
    fn landed(request: &Request) -> Cache {
        let source = Cache::filled(geometry(), SENDER_PAGES, false, None).unwrap();
        let target = Cache::empty(geometry(), 7, None).unwrap();
        let [sender, receiver] = [&source, &target].map(|it| it.engine(Config::default()).unwrap());
        let pages = |ids: &[u32]| [Pages::new(ids.to_vec()).tokens(0..request.tokens)];
        let offer = sender.offer(Ticket::random(), pages(&request.from)).unwrap();
        let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
        peer.pull(offer.ticket(), Pull::new(pages(&request.to))).unwrap().wait().unwrap();
        target
    }

    fn wrong_place(cache: &Cache) -> Option<(usize, u32)> {
        cache.check_and_clear(&request(), SENDER_PAGES, &Codec::Raw).err().map(
            |error| match error {
                Error::WrongBytes { region, page, .. } => (region, page),
                other => panic!("{other}"),
            },
        )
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
        let last = geometry().offset(7, 3, 3) + 3 * geometry().row_bytes() - 1;
        cache.pool.write(last, &[0]).unwrap();
        assert_eq!(wrong_place(&cache), Some((3, 3)));
    }

    #[test]
    fn pages_from_the_wrong_place_are_found() {
        let cache = landed(&Request { from: vec![4, 1, 2], ..request() });
        assert_eq!(wrong_place(&cache), Some((0, 6)));
    }
}
