//! What peers have sent, and the application has yet to read.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::peer::PeerInfo;
use crate::sync::Watch;

/// The most bytes that the unread items may hold together.
const MAX_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(crate) struct Inbox<T>(Watch<Unread<T>>);

#[derive(Debug)]
struct Unread<T> {
    /// Each with its sender and its bytes.
    items: VecDeque<(Arc<PeerInfo>, T, usize)>,
    bytes: usize,
}

impl<T> Default for Unread<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), bytes: 0 }
    }
}

impl<T> Inbox<T> {
    pub(super) fn new() -> Self {
        Self(Watch::default())
    }

    /// False if there is no room for it.
    pub(super) fn push(&self, from: &Arc<PeerInfo>, item: T, bytes: usize, most: usize) -> bool {
        self.0.update(|unread| {
            let fits = unread.items.len() < most && unread.bytes + bytes <= MAX_BYTES;
            if fits {
                unread.bytes += bytes;
                unread.items.push_back((from.clone(), item, bytes));
            }
            fits
        })
    }

    pub fn pop(&self, timeout: Duration) -> Option<(Arc<PeerInfo>, T)> {
        self.0.wait(timeout, |unread| {
            let (from, item, bytes) = unread.items.pop_front()?;
            unread.bytes -= bytes;
            Some((from, item))
        })
    }
}
