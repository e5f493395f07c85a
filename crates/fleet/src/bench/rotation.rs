//! Each request's pages and ticket. Both processes work them out alike, so none is exchanged.

use std::ops::Range;

use kvferry_codecs::splitmix64;
use kvferry_transfer::Ticket;

use super::Placement;
use super::geometry::{Geometry, Group, Ids};

/// A sequence of requests, offered in order.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stream {
    /// On the link with this number.
    Timed(u32),
    Beside,
}

impl Stream {
    /// These can be guessed, which is harmless: each is pushed to the one peer that may pull it.
    pub fn ticket(self, index: u64) -> Ticket {
        let stream = if let Self::Timed(link) = self { 1 + u128::from(link) } else { 0 };
        Ticket::from(stream << 64 | u128::from(index))
    }
}

/// Which pool the pages are in.
#[derive(Debug, Clone, Copy)]
pub(super) enum Side {
    Sender(Stream),
    Receiver,
}

/// Hands out a pool's pages in turn, so that each has left the CPU's cache before its next use.
pub(super) struct Rotation {
    /// For each group.
    pub order: Ids,
    next: Vec<usize>,
    /// The pool holds one prompt, so each request has the pages at its own positions.
    by_position: bool,
}

impl Rotation {
    /// `pages` has a range for each group.
    pub fn new(pages: impl Iterator<Item = Range<u32>>, placement: Placement, side: Side) -> Self {
        // Links that share a pool start apart, so that none reads what another has just warmed.
        let (salt, start) = match side {
            Side::Sender(Stream::Timed(link)) => (1, splitmix64(link.into()) as usize),
            Side::Sender(Stream::Beside) => (1, 0),
            Side::Receiver => (2, 0),
        };
        let mut order: Ids = pages.map(Iterator::collect).collect();
        for order in order.iter_mut().filter(|_| placement == Placement::Fragmented) {
            order.sort_unstable_by_key(|&page| splitmix64(salt << 32 | u64::from(page)));
        }
        Self {
            next: order.iter().map(|it| start % it.len().max(1)).collect(),
            order,
            by_position: false,
        }
    }

    /// Over all of a pool with so many pages.
    pub fn whole(pages: &[u32], placement: Placement, side: Side) -> Self {
        Self::new(pages.iter().map(|&count| 0..count), placement, side)
    }

    /// For a pool that holds one prompt, if `on`.
    pub fn by_position(self, on: bool) -> Self {
        Self { by_position: on, ..self }
    }

    /// The pages of the next request. They repeat if the pool has fewer.
    pub fn take(&mut self, geometry: &Geometry, tokens: u32) -> Ids {
        let groups = self.order.iter().zip(&mut self.next).zip(&geometry.groups);
        let take = |((order, next), group): ((&Vec<u32>, &mut usize), &Group)| {
            let own = group.places(tokens);
            let first = if self.by_position { own.start as usize } else { *next };
            let places = first..first + own.len();
            *next = places.end % order.len().max(1);
            places.map(|place| order[place % order.len()]).collect()
        };
        groups.map(take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::DEFAULT_SHAPE;

    fn take(rotation: &mut Rotation, pages: u32) -> Vec<u32> {
        rotation.take(&Geometry::new(&DEFAULT_SHAPE.into()).unwrap(), 16 * pages).remove(0)
    }

    #[test]
    fn contiguous_requests_go_round_the_pool() {
        let side = Side::Sender(Stream::Timed(0));
        let rotation = &mut Rotation::new(std::iter::once(10..14), Placement::Contiguous, side);
        assert_eq!(take(rotation, 3), [10, 11, 12]);
        assert_eq!(take(rotation, 6), [13, 10, 11, 12, 13, 10]);
        assert_eq!(take(rotation, 1), [11]);
    }

    #[test]
    fn the_sides_are_shuffled_independently_and_use_every_page() {
        let lap = |side| take(&mut Rotation::whole(&[1024], Placement::Fragmented, side), 1024);
        let (sent, received) = (lap(Side::Sender(Stream::Timed(0))), lap(Side::Receiver));
        assert!(sent.iter().zip(&received).filter(|(from, to)| from == to).count() < 8);
        for mut pages in [sent, received] {
            assert!(pages.windows(2).filter(|pair| pair[1] == pair[0] + 1).count() < 8);
            pages.sort_unstable();
            assert!(pages.into_iter().eq(0..1024));
        }
    }
}
