//! Reads of many pieces at once, for lanes that have no reads of their own.
//!
//! There UCX turns each read into a request and a response, which is two system calls a page. Here
//! one request lists many pieces, and the peer's worker answers with them all.

use std::{collections::HashMap, io, slice, sync::Arc};

use super::{
    context::Context,
    ffi::{self, Handle, Received, RequestParams, Status},
};
use crate::{layout::Segment, memory::scatter, sync::Mutex};

/// An answer fits one of our TCP segments, so UCX need not put it together again.
pub(super) const MAX_BYTES: usize = 256 << 10;
pub(super) const MAX_PIECES: usize = 1024;
pub(super) const HANDLERS: [(u32, ffi::Handler); 2] =
    [(READ_REQUEST, on_read_request), (READ_RESPONSE, on_read_response)];
/// Its header is a `u64` id, and its body three more for each piece: pool, offset and length.
const READ_REQUEST: u32 = 0;
/// Its header is the request's id, and its body the pieces' bytes.
const READ_RESPONSE: u32 = 1;
const ID_BYTES: usize = 8;

/// One worker's requests and responses. Every method needs that worker's lock.
pub(super) struct Gatherer {
    context: Arc<Context>,
    outstanding: Mutex<Outstanding>,
}

#[derive(Default)]
struct Outstanding {
    next_id: u64,
    /// Where the response to each open request goes, if anywhere.
    awaited: HashMap<u64, Option<Vec<Segment>>>,
    /// Requests under way, each with the message that UCX reads until it ends.
    sending: Vec<(usize, Vec<u8>)>,
    /// The last answer's buffer, which is still in the CPU's cache.
    spare: Vec<u8>,
}

impl Gatherer {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, outstanding: Mutex::default() }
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
        unsafe { self.send(endpoint, READ_REQUEST, message) }?;
        self.outstanding.lock().awaited.insert(id, to);
        Ok(id)
    }

    pub fn is_awaited(&self, id: u64) -> bool {
        self.outstanding.lock().awaited.contains_key(&id)
    }

    pub fn forget(&self, id: u64) {
        self.outstanding.lock().awaited.remove(&id);
    }

    /// Frees the sends that have ended.
    pub fn free_finished_sends(&self) {
        let (ucp, Outstanding { sending, spare, .. }) =
            (self.context.ucp, &mut *self.outstanding.lock());
        // SAFETY: the lock is held, and a request is forgotten when it is freed.
        let ended = |&mut (request, _): &mut (usize, _)| unsafe {
            let ended = (ucp.ucp_request_check_status)(request as Handle) != ffi::IN_PROGRESS;
            ended.then(|| (ucp.ucp_request_free)(request as Handle)).is_some()
        };
        sending.extract_if(.., ended).for_each(|(_, message)| keep_larger(spare, message));
    }

    /// Gives up all sends. Only destroying the worker may follow.
    pub fn abandon(&self) {
        for &(request, _) in &self.outstanding.lock().sending {
            // SAFETY: the lock is held. The messages stay until the gatherer is dropped.
            unsafe { (self.context.ucp.ucp_request_free)(request as Handle) };
        }
    }

    /// Sends the id at the message's start as the header, and the rest as the body.
    ///
    /// # Safety
    /// The endpoint must be open.
    unsafe fn send(&self, endpoint: Handle, kind: u32, message: Vec<u8>) -> io::Result<()> {
        let (ucp, (id, body)) = (self.context.ucp, message.split_at(ID_BYTES));
        let flags = ffi::SEND_EAGERLY | if kind == READ_REQUEST { ffi::SEND_FOR_REPLY } else { 0 };
        let params = RequestParams { mask: ffi::REQUEST_FLAGS, flags, ..RequestParams::default() };
        // SAFETY: the caller's promise; the message is kept until the send ends.
        let sent = unsafe {
            (ucp.ucp_am_send_nbx)(
                endpoint,
                kind,
                id.as_ptr(),
                id.len(),
                body.as_ptr(),
                body.len(),
                &params,
            )
        };
        match ucp.started("send", sent)? {
            Some(request) => self.outstanding.lock().sending.push((request as usize, message)),
            None => keep_larger(&mut self.outstanding.lock().spare, message),
        }
        Ok(())
    }

    /// The id, then the pieces' bytes. `None` unless all lie in the pools.
    fn answer_to(&self, id: [u8; ID_BYTES], pieces_asked: &[u8]) -> Option<Vec<u8>> {
        let (pools, mut room) = (&self.context.pools, MAX_BYTES);
        let pieces = pieces_asked.as_chunks().0.as_chunks().0.iter().map(|piece: &[_; 3]| {
            let [pool, offset, len] = piece.map(|word| u64::from_le_bytes(word) as usize);
            room = room.checked_sub(len)?;
            pools.get(pool)?.checked(offset, len).ok()?;
            Some(Segment { pool: pool as u32, offset, len })
        });
        let pieces: Vec<_> = pieces.collect::<Option<_>>()?;
        let mut answer = std::mem::take(&mut self.outstanding.lock().spare);
        answer.resize(ID_BYTES + MAX_BYTES - room, 0);
        answer[..ID_BYTES].copy_from_slice(&id);
        scatter::gather(pools, &pieces, &mut answer[ID_BYTES..]).ok()?;
        Some(answer)
    }
}

fn keep_larger(spare: &mut Vec<u8>, message: Vec<u8>) {
    if message.capacity() > spare.capacity() {
        *spare = message;
    }
}

/// A message's id and body.
///
/// # Safety
/// The arguments must be a handler's, and the result not outlive its call.
unsafe fn open<'a>(
    (header, header_len): (*const u8, usize),
    (body, len): (*const u8, usize),
    received: &Received,
) -> Option<([u8; ID_BYTES], &'a [u8])> {
    let whole =
        header_len == ID_BYTES && !body.is_null() && received.flags & ffi::BY_RENDEZVOUS == 0;
    // SAFETY: UCX holds both until the handler returns.
    whole.then(|| unsafe {
        (header.cast::<[u8; ID_BYTES]>().read(), slice::from_raw_parts(body, len))
    })
}

/// A request that cannot be answered is dropped, and its pull ends at its deadline.
unsafe extern "C" fn on_read_request(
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
            let _ = gatherer.send(received.reply_endpoint, READ_RESPONSE, answer);
        }
    }
    0
}

unsafe extern "C" fn on_read_response(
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
                && scatter::scatter(&gatherer.context.pools, to, bytes).is_ok()
        };
        if outstanding.awaited.get(&id).is_some_and(|to| to.as_deref().is_none_or(lands)) {
            outstanding.awaited.remove(&id);
        }
    }
    0
}
