//! Each request's pages and ticket. Both processes work them out alike, so none is exchanged.

use std::ops::Range;

use kvferry_transfer::Ticket;

use super::Placement;

/// A sequence of requests, each offered when the one before it is delivered.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stream {
    Timed,
    Beside,
}

impl Stream {
    /// These can be guessed, which is harmless: each is pushed to the one peer that may pull it.
    pub fn ticket(self, index: u64) -> Ticket {
        Ticket::from((self as u128) << 64 | u128::from(index))
    }
}

/// Which pool the pages are in.
#[derive(Debug, Clone, Copy)]
pub(super) enum Side {
    Sender = 1,
    Receiver = 2,
}

/// Hands out a pool's pages in turn, so that each has left the CPU's cache before its next use.
pub(super) struct Rotation {
    order: Vec<u32>,
    next: usize,
}

impl Rotation {
    pub fn new(pages: Range<u32>, placement: Placement, side: Side) -> Self {
        let mut order: Vec<u32> = pages.collect();
        if placement == Placement::Fragmented {
            order.sort_unstable_by_key(|&page| scramble((side as u64) << 32 | u64::from(page)));
        }
        Self { order, next: 0 }
    }

    /// The next `count` pages. They repeat if the pool has fewer.
    pub fn take(&mut self, count: u32) -> Vec<u32> {
        let places = self.next..self.next + count as usize;
        self.next = places.end % self.order.len();
        places.map(|place| self.order[place % self.order.len()]).collect()
    }
}

/// SplitMix64's finaliser. A library's shuffle may differ between the builds on two hosts.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contiguous_requests_go_round_the_pool() {
        let mut rotation = Rotation::new(10..14, Placement::Contiguous, Side::Sender);
        assert_eq!(rotation.take(3), [10, 11, 12]);
        assert_eq!(rotation.take(6), [13, 10, 11, 12, 13, 10]);
        assert_eq!(rotation.take(1), [11]);
    }

    #[test]
    fn the_sides_are_shuffled_independently_and_use_every_page() {
        let lap = |side| Rotation::new(0..1024, Placement::Fragmented, side).take(1024);
        let (sent, received) = (lap(Side::Sender), lap(Side::Receiver));
        assert!(sent.iter().zip(&received).filter(|(from, to)| from == to).count() < 8);
        for mut pages in [sent, received] {
            assert!(pages.windows(2).filter(|pair| pair[1] == pair[0] + 1).count() < 8);
            pages.sort_unstable();
            assert!(pages.into_iter().eq(0..1024));
        }
    }
}
