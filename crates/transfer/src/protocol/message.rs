//! What peers say once a link is up, and how it is framed. `docs/protocol.md` is the prose.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use kvferry_codecs::Coding;

use super::{LaneId, Mark, RequestId, StreamState, Time, Violation};
use crate::{
    Error,
    layout::{PageRun, Selection, Span},
};

/// The largest frame body. The largest valid request fits.
pub(crate) const MAX_FRAME_BYTES: usize = 4 << 20;

/// A frame on the control connection. `id` is always the receiver's number for its claim.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Message {
    /// Receiver: I am alive. Like any frame, it renews all my claims.
    Heartbeat,
    /// Receiver: keep this offer for me, one of `readers`; with `wait`, even if it is yet to come.
    Claim { id: RequestId, ticket: u128, readers: u32, wait: bool },
    /// Receiver: move these tokens of the claimed offer.
    Pull { id: RequestId, request: PullRequest },
    /// Receiver: every byte has landed. Did the lease hold?
    Done { id: RequestId },
    /// Receiver: I give the claim up.
    Cancel { id: RequestId },
    /// Sender: these are the pages, or further pages, that you are to read yourself.
    Grant { id: RequestId, pages: Vec<PageRun> },
    /// Sender: this much of them may now be read.
    Ready { id: RequestId, mark: Mark },
    /// Sender: the lease held until the last byte had left the pages.
    Confirm { id: RequestId, digest: u64 },
    /// Sender: the claim is over, and what landed is not to be used.
    Refuse { id: RequestId, why: Refusal },
    /// Sender: here is an offer for you.
    Notice { ticket: u128, spans: Vec<Span> },
    /// Receiver: the layers below `layers` have landed. Has the lease held so far?
    Check { id: RequestId, layers: u32 },
    /// Sender: it has, and this is the digest of those layers.
    Checked { id: RequestId, digest: u64 },
    /// Either side: are you there? I have received this many bytes of frames.
    Ping { received: u64 },
    /// Either side: I am, and have received this many.
    Pong { received: u64 },
    /// Either side: I read no more of this lane, and got this many whole slices from it.
    LaneLost { lane: LaneId, slices: u64 },
    /// Sender: the claim is on a stream, which has come this far.
    Stream { id: RequestId, state: StreamState },
    /// Sender: the stream begins anew. Pull again, under the claim's next number.
    Restart { id: RequestId },
    /// Receiver: I give the claim up, and count as a reader even if the offer is yet to come.
    Decline { id: RequestId },
    /// Either side: I close the link. With failover, a connection that ends does not say so.
    Goodbye,
    /// Either side: these bytes are for your application.
    Application(Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct PullRequest {
    pub spans: Vec<Span>,
    pub selection: Selection,
    pub one_sided: bool,
    pub checksum: bool,
    pub coding: Option<Coding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Refusal {
    UnknownOffer,
    NotOffered,
    LeaseExpired,
    Withdrawn,
    Busy,
    Uncodable,
}

impl From<Refusal> for Error {
    fn from(why: Refusal) -> Self {
        match why {
            Refusal::UnknownOffer => Self::UnknownOffer,
            Refusal::NotOffered => Self::NotOffered,
            Refusal::LeaseExpired => Self::LeaseExpired,
            Refusal::Withdrawn => Self::Withdrawn,
            Refusal::Busy => Self::Busy,
            Refusal::Uncodable => {
                Self::Invalid("the codec cannot act on the sender's pages".into())
            }
        }
    }
}

/// Appends a value as one frame: its length in four bytes, then its Borsh encoding.
pub(crate) fn write_frame(value: &impl BorshSerialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    value.serialize(out).expect("writing to a vector cannot fail");
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// The length of the body that follows a frame's prefix.
pub(crate) fn frame_length(prefix: [u8; 4]) -> Result<usize, Violation> {
    let length = u32::from_le_bytes(prefix) as usize;
    if length > MAX_FRAME_BYTES { Err(Violation("a frame over 4 MiB")) } else { Ok(length) }
}

/// Takes one frame off the front of `input`, if all of it is there.
pub(crate) fn read_frame<T: BorshDeserialize>(input: &mut &[u8]) -> Result<Option<T>, Violation> {
    let Some((prefix, rest)) = input.split_first_chunk() else { return Ok(None) };
    let Some((body, rest)) = rest.split_at_checked(frame_length(*prefix)?) else { return Ok(None) };
    *input = rest;
    borsh::from_slice(body).map(Some).map_err(|_| Violation("a malformed frame"))
}

/// What precedes each slice's payload on a data lane.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct SliceHeader {
    pub id: RequestId,
    pub pieces: Range<u64>,
    /// The payload's length, so that a slice of an ended request can be skipped.
    pub bytes: u64,
    /// From the pull's arrival to the first slice's start, on the sender's clock.
    pub waited: Range<Time>,
}

impl SliceHeader {
    pub const BYTES: usize = 48;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        self.serialize(&mut &mut bytes[..]).expect("the header has a fixed size");
        bytes
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        borsh::from_slice(bytes).expect("any 48 bytes are six integers")
    }
}
