//! What the handshake needs from the transports, which it does not know.

use std::io;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Layout;

/// Where and who the other end of a control connection is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Path {
    /// Both engines run on one kernel.
    pub same_host: bool,
    /// The connection stays within one network namespace.
    pub loopback: bool,
    /// The peer has authenticated itself, or is a process of our own user.
    pub trusted: bool,
}

/// The peer whose pools are to be read.
#[derive(Debug)]
pub(crate) struct RemoteEngine<'a> {
    pub id: u128,
    pub layout: &'a Layout,
    pub path: Path,
    /// What both engines know this link by.
    pub link_token: u128,
}

pub(crate) trait Negotiator {
    type Reader;

    fn advertise(&self, path: Path) -> Vec<Advert>;

    /// A way to read the peer's pools directly, if its adverts show one that works.
    fn attach(
        &self,
        adverts: &[Advert],
        peer: &RemoteEngine<'_>,
    ) -> io::Result<Option<Self::Reader>>;

    fn carries_slices(reader: &Self::Reader) -> bool;

    /// Whether two engines must not attach to each other at the same moment.
    fn attaches_in_turn(&self) -> bool;
}

/// What one transport tells a peer, so that it can read our pools. A peer that was built without
/// that transport skips it.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Advert {
    pub name: String,
    pub bytes: Vec<u8>,
}
