//! The pushes that the application has yet to read.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::peer::PeerInfo;
use crate::{Ticket, layout::Span, sync::Watch};

/// The most token ranges that unread notices may hold together.
const MAX_SPANS: usize = 1 << 18;

pub(crate) type Notice = (Arc<PeerInfo>, Ticket, Vec<Span>);

#[derive(Debug, Default)]
pub(crate) struct Notices(Watch<Unread>);

#[derive(Debug, Default)]
struct Unread {
    notices: VecDeque<Notice>,
    spans: usize,
}

impl Notices {
    /// False if there is no room for it.
    pub(super) fn push(&self, notice: Notice, most: usize) -> bool {
        self.0.update(|unread| {
            let fits = unread.notices.len() < most && unread.spans + notice.2.len() <= MAX_SPANS;
            if fits {
                unread.spans += notice.2.len();
                unread.notices.push_back(notice);
            }
            fits
        })
    }

    pub fn pop(&self, timeout: Duration) -> Option<Notice> {
        self.0.wait(timeout, |unread| {
            unread.notices.pop_front().inspect(|notice| unread.spans -= notice.2.len())
        })
    }
}
