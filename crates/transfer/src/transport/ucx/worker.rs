//! A UCX worker: what must be polled for reads to advance, ours and on some lanes the peers'.

use std::{
    io,
    os::fd::{BorrowedFd, RawFd},
    ptr::null_mut,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    context::Context,
    ffi::{self, Handle, Ucp},
    gather::{self, Gatherer},
    messages::{Kind, Outbox},
    slices::{self, Inbox},
};
use crate::sync::Mutex;

pub(crate) struct Worker {
    pub(super) context: Arc<Context>,
    handle: usize,
    pub(super) outbox: Arc<Outbox>,
    /// These are boxed, since UCX keeps their addresses.
    pub(super) gatherer: Box<Gatherer>,
    pub(super) inbox: Box<Inbox>,
    /// Held for every call on the worker, its endpoints or their requests.
    turn: Mutex<()>,
    events: RawFd,
    called: AtomicBool,
}

impl Worker {
    pub(super) fn new(context: Arc<Context>) -> io::Result<Self> {
        let (ucp, mut handle) = (context.ucp, null_mut());
        let params = ffi::WorkerParams {
            mask: ffi::WORKER_FIELDS,
            thread_mode: ffi::THREAD_MODE_SERIALIZED,
        };
        // SAFETY: the context is alive, and the worker holds it.
        let status =
            unsafe { (ucp.ucp_worker_create)(context.handle as Handle, &params, &mut handle) };
        ucp.check("make a worker", status)?;
        let (inbox, turn, called) = Default::default();
        let outbox = Arc::new(Outbox::new(context.clone()));
        let gatherer = Box::new(Gatherer::new(outbox.clone()));
        let mut worker = Self {
            context,
            handle: handle as usize,
            outbox,
            gatherer,
            inbox,
            turn,
            events: -1,
            called,
        };
        // SAFETY: nothing else knows the worker yet.
        ucp.check("wait for events", unsafe {
            (ucp.ucp_worker_get_efd)(handle, &mut worker.events)
        })?;
        let gatherer = (&raw const *worker.gatherer).cast();
        let handlers: [(_, ffi::Handler, _); 3] = [
            (Kind::ReadRequest, gather::on_read_request, gatherer),
            (Kind::ReadResponse, gather::on_read_response, gatherer),
            (Kind::Slice, slices::on_slice, (&raw const *worker.inbox).cast()),
        ];
        for (kind, handler, argument) in handlers {
            let params = ffi::HandlerParams {
                mask: ffi::HANDLER_FIELDS,
                kind: kind as u32,
                flags: ffi::WHOLE_MESSAGES,
                handler,
                argument,
            };
            // SAFETY: as above; the argument is dropped after the worker is destroyed.
            ucp.check("take messages", unsafe {
                (ucp.ucp_worker_set_am_recv_handler)(handle, &params)
            })?;
        }
        Ok(worker)
    }

    pub(super) fn locked<T>(&self, call: impl FnOnce(&'static Ucp, Handle) -> T) -> T {
        let (_turn, _entered) = (self.turn.lock(), self.context.enter_device());
        call(self.context.ucp, self.handle as Handle)
    }

    pub(super) fn address(&self) -> io::Result<Vec<u8>> {
        // SAFETY: the address has `len` bytes until it is released.
        self.locked(|ucp, worker| unsafe {
            let (mut address, mut len) = (null_mut(), 0);
            ucp.check(
                "get its address",
                (ucp.ucp_worker_get_address)(worker, &mut address, &mut len),
            )?;
            let bytes = std::slice::from_raw_parts(address.cast(), len).to_vec();
            (ucp.ucp_worker_release_address)(worker, address);
            Ok(bytes)
        })
    }

    /// True if anything moved.
    pub fn progress(&self) -> bool {
        self.locked(|ucp, worker| {
            // SAFETY: the lock is held.
            let moved = unsafe { (ucp.ucp_worker_progress)(worker) > 0 };
            self.outbox.free_finished_sends();
            moved
        })
    }

    /// Returns at the next event, [`Worker::wake`] or timeout. Only after a `progress` of false.
    pub fn sleep(&self, timeout: Option<Duration>) {
        // SAFETY: the lock is held.
        if self.locked(|ucp, worker| unsafe { (ucp.ucp_worker_arm)(worker) }) == ffi::BUSY
            || self.called.load(SeqCst)
        {
            return;
        }
        // SAFETY: the descriptor is the worker's, and lives as long.
        let events = unsafe { BorrowedFd::borrow_raw(self.events) };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted wait is one more turn of the caller's loop.
        let _ = poll(&mut [PollFd::new(&events, PollFlags::IN)], timeout.as_ref());
    }

    /// Wakes the worker's thread.
    pub fn wake(&self) {
        self.called.store(true, SeqCst);
        // SAFETY: this is the one call that UCX allows from any thread at any time.
        unsafe { (self.context.ucp.ucp_worker_signal)(self.handle as Handle) };
    }

    pub fn was_woken(&self) -> bool {
        self.called.swap(false, SeqCst)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _entered = self.context.enter_device();
        self.outbox.abandon();
        // SAFETY: each endpoint holds its worker, so none is left.
        unsafe { (self.context.ucp.ucp_worker_destroy)(self.handle as Handle) };
    }
}
