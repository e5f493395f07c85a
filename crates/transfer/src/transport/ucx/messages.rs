//! Active messages: a `u64` as the header, and a body.

use std::{io, slice, sync::Arc};

use super::{
    context::Context,
    ffi::{self, Handle, Received, RequestParams},
};
use crate::sync::Mutex;

pub(super) const ID_BYTES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Its header is an id, and its body three `u64` for each piece: pool, offset and length.
    ReadRequest,
    /// Its header is the request's id, and its body the pieces' bytes.
    ReadResponse,
    /// Its header names the link, and its body is a slice's header and bytes.
    Slice,
}

/// One worker's messages that are on their way. Whatever calls UCX needs that worker's lock.
pub(super) struct Outbox {
    pub context: Arc<Context>,
    sending: Mutex<Vec<Sending>>,
    /// The last message's buffer, which is still in the CPU's cache.
    spare: Mutex<Vec<u8>>,
}

struct Sending {
    request: usize,
    /// UCX reads it until the request ends.
    message: Vec<u8>,
    _tally: Option<Arc<()>>,
}

impl Outbox {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, sending: Mutex::default(), spare: Mutex::default() }
    }

    /// A message of this header, and a body with any content.
    pub fn message(&self, id: [u8; ID_BYTES], body_bytes: usize) -> Vec<u8> {
        let mut message = std::mem::take(&mut *self.spare.lock());
        message.resize(ID_BYTES + body_bytes, 0);
        message[..ID_BYTES].copy_from_slice(&id);
        message
    }

    /// Keeps `tally` until the message has left.
    ///
    /// # Safety
    /// The endpoint must be open, and this worker's.
    pub unsafe fn send(
        &self,
        endpoint: Handle,
        kind: Kind,
        message: Vec<u8>,
        tally: Option<Arc<()>>,
    ) -> io::Result<()> {
        let (ucp, (id, body)) = (self.context.ucp, message.split_at(ID_BYTES));
        let flags =
            ffi::SEND_EAGERLY | if kind == Kind::ReadRequest { ffi::SEND_FOR_REPLY } else { 0 };
        let params = RequestParams { mask: ffi::REQUEST_FLAGS, flags, ..RequestParams::default() };
        // SAFETY: the caller's promise; the message is kept until the send ends.
        let sent = unsafe {
            (ucp.ucp_am_send_nbx)(
                endpoint,
                kind as u32,
                id.as_ptr(),
                id.len(),
                body.as_ptr(),
                body.len(),
                &params,
            )
        };
        match ucp.started("send", sent)? {
            Some(request) => self.sending.lock().push(Sending {
                request: request as usize,
                message,
                _tally: tally,
            }),
            None => self.recycle(message),
        }
        Ok(())
    }

    pub fn free_finished_sends(&self) {
        let ucp = self.context.ucp;
        // SAFETY: the lock is held, and a request is forgotten when it is freed.
        let ended = |&mut Sending { request, .. }: &mut Sending| unsafe {
            let ended = (ucp.ucp_request_check_status)(request as Handle) != ffi::IN_PROGRESS;
            ended.then(|| (ucp.ucp_request_free)(request as Handle)).is_some()
        };
        self.sending.lock().extract_if(.., ended).for_each(|sent| self.recycle(sent.message));
    }

    /// Gives up all sends. Only destroying the worker may follow.
    pub fn abandon(&self) {
        for sending in self.sending.lock().iter() {
            // SAFETY: the lock is held. The messages stay until the outbox is dropped.
            unsafe { (self.context.ucp.ucp_request_free)(sending.request as Handle) };
        }
    }

    fn recycle(&self, message: Vec<u8>) {
        let mut spare = self.spare.lock();
        if message.capacity() > spare.capacity() {
            *spare = message;
        }
    }
}

/// A message's id and body.
///
/// # Safety
/// The arguments must be a handler's, and the result not outlive its call.
pub(super) unsafe fn open<'a>(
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
