//! Keeps a forked child from disturbing its parent's engines.
//!
//! A child has copies of the parent's descriptors and locks, but none of its threads. Its copies of
//! our sockets are closed at once, or they would keep the parent's port and links open after the
//! parent has gone. Everything else that it inherits is left untouched.

use std::{
    cell::Cell,
    collections::BTreeSet,
    io,
    mem::ManuallyDrop,
    ops::Deref,
    os::fd::{AsRawFd, RawFd},
    sync::{
        MutexGuard, Once,
        atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst},
    },
};

use crate::sync::Mutex;

/// How many forks lie between this process and the one that loaded the library.
static FORKS: AtomicU64 = AtomicU64::new(0);
static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Sockets = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// The lock, while this thread forks.
    static HELD: Cell<Option<ManuallyDrop<Sockets>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(SOCKETS.lock())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    let Some(mut sockets) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    // Not freed, since another library's allocator may not be usable yet.
    for &socket in ManuallyDrop::new(std::mem::take(&mut *sockets)).iter() {
        // SAFETY: its owner is a `CloseOnFork`, which a child neither uses nor closes.
        unsafe { libc::close(socket) };
    }
}

/// The process that something belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only take and release our own lock, and close descriptors.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(FORKS.load(SeqCst))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(SeqCst)
    }
}

/// A socket that is closed in forked children.
#[derive(Debug)]
pub(crate) struct CloseOnFork<T: AsRawFd> {
    socket: ManuallyDrop<T>,
    process: Process,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// No fork comes between making the socket and listing it, so `make` must not block.
    pub fn open(make: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let (process, mut sockets) = (Process::current(), SOCKETS.lock());
        let socket = ManuallyDrop::new(make()?);
        sockets.insert(socket.as_raw_fd());
        Ok(Self { socket, process })
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut sockets = SOCKETS.lock();
            sockets.remove(&self.socket.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}

/// A global of which a forked child gets a fresh one, since the parent's may be locked for good.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let found = self.0.load(SeqCst);
            // SAFETY: it is null, or a box that was leaked below.
            match unsafe { found.as_ref() } {
                Some((process, value)) if process.is_current() => return value,
                _ => {
                    let fresh = Box::leak(Box::new((Process::current(), T::default())));
                    let _ = self.0.compare_exchange(found, fresh, SeqCst, SeqCst);
                }
            }
        }
    }
}
