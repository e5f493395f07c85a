//! Reads of many pieces at once, for lanes that have no reads of their own.
//!
//! There UCX turns each read into a request and a response, which is two system calls a page. Here
//! one request lists many pieces, and the peer's worker answers with them all.

use std::{collections::HashMap, io, sync::Arc};

use super::{
    ffi::{self, Handle, Received, Status},
    messages::{ID_BYTES, Kind, Outbox, open},
};
use crate::{layout::Segment, memory::scatter, sync::Mutex};

/// An answer fits one of our TCP segments, so UCX need not put it together again.
pub(super) const MAX_BYTES: usize = 256 << 10;
pub(super) const MAX_PIECES: usize = 1024;

/// One worker's requests and responses. Every method needs that worker's lock.
pub(super) struct Gatherer {
    outbox: Arc<Outbox>,
    outstanding: Mutex<Outstanding>,
}

#[derive(Default)]
struct Outstanding {
    next_id: u64,
    /// Where the response to each open request goes, if anywhere.
    awaited: HashMap<u64, Option<Vec<Segment>>>,
}

impl Gatherer {
    pub fn new(outbox: Arc<Outbox>) -> Self {
        Self { outbox, outstanding: Mutex::default() }
    }

    /// Asks for `from`, to be written to `to` unless the returned id is forgotten first.
    ///
    /// # Safety
    /// The endpoint must be open, and this worker's.
    pub unsafe fn ask(
        &self,
        endpoint: Handle,
        from: &[Segment],
        to: Option<Vec<Segment>>,
    ) -> io::Result<u64> {
        let id = {
            let mut outstanding = self.outstanding.lock();
            outstanding.next_id += 1;
            outstanding.next_id
        };
        let pieces = from.iter().flat_map(|it| [it.pool.into(), it.offset as u64, it.len as u64]);
        let message: Vec<u8> = [id].into_iter().chain(pieces).flat_map(u64::to_le_bytes).collect();
        // SAFETY: the caller's promise.
        unsafe { self.outbox.send(endpoint, Kind::ReadRequest, message, None) }?;
        self.outstanding.lock().awaited.insert(id, to);
        Ok(id)
    }

    pub fn is_awaited(&self, id: u64) -> bool {
        self.outstanding.lock().awaited.contains_key(&id)
    }

    pub fn forget(&self, id: u64) {
        self.outstanding.lock().awaited.remove(&id);
    }

    /// The id, then the pieces' bytes. `None` unless all lie in the pools.
    fn answer_to(&self, id: [u8; ID_BYTES], pieces_asked: &[u8]) -> Option<Vec<u8>> {
        let (pools, mut room) = (&self.outbox.context.pools, MAX_BYTES);
        let pieces = pieces_asked.as_chunks().0.as_chunks().0.iter().map(|piece: &[_; 3]| {
            let [pool, offset, len] = piece.map(|word| u64::from_le_bytes(word) as usize);
            room = room.checked_sub(len)?;
            pools.get(pool)?.checked(offset, len).ok()?;
            Some(Segment { pool: pool as u32, offset, len })
        });
        let pieces: Vec<_> = pieces.collect::<Option<_>>()?;
        let mut answer = self.outbox.message(id, MAX_BYTES - room);
        scatter::gather(pools, &pieces, &mut answer[ID_BYTES..]).ok()?;
        Some(answer)
    }
}

/// A request that cannot be answered is dropped, and its pull ends at its deadline.
pub(super) unsafe extern "C" fn on_read_request(
    gatherer: Handle,
    header: *const u8,
    header_len: usize,
    body: *const u8,
    len: usize,
    received: &Received,
) -> Status {
    // SAFETY: the worker registered its own gatherer, which outlives it, and holds its lock now.
    // The reply endpoint is open during this call.
    unsafe {
        let gatherer = &*gatherer.cast::<Gatherer>();
        if let Some((id, pieces_asked)) = open((header, header_len), (body, len), received)
            && let Some(answer) = gatherer.answer_to(id, pieces_asked)
            && received.flags & ffi::HAS_REPLY_ENDPOINT != 0
        {
            let _ = gatherer.outbox.send(received.reply_endpoint, Kind::ReadResponse, answer, None);
        }
    }
    0
}

pub(super) unsafe extern "C" fn on_read_response(
    gatherer: Handle,
    header: *const u8,
    header_len: usize,
    body: *const u8,
    len: usize,
    received: &Received,
) -> Status {
    // SAFETY: as in `on_read_request`.
    let (gatherer, message) = unsafe {
        (&*gatherer.cast::<Gatherer>(), open((header, header_len), (body, len), received))
    };
    if let Some((id, bytes)) = message {
        let (id, mut outstanding) = (u64::from_le_bytes(id), gatherer.outstanding.lock());
        let lands = |to: &[Segment]| {
            Segment::total(to) == bytes.len()
                && scatter::scatter(&gatherer.outbox.context.pools, to, bytes).is_ok()
        };
        if outstanding.awaited.get(&id).is_some_and(|to| to.as_deref().is_none_or(lands)) {
            outstanding.awaited.remove(&id);
        }
    }
    0
}
