//! One worker's connection to a peer, and the reads on it.

use std::{
    collections::VecDeque,
    ffi::CStr,
    fmt, io,
    ptr::{null, null_mut},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    ffi::{self, Handle, RequestParams, Status},
    gather,
    keys::PoolKey,
    messages::Kind,
    worker::Worker,
};
use crate::{
    layout::Segment,
    memory::{Cursor, Mode, RangeLock, locate},
};

const WARM_BYTES: usize = 16 << 10;
/// UCX takes the length of an address or a key from its bytes. Zeros stop a short one's parser.
const PADDING: [u8; 4096] = [0; 4096];

pub(crate) struct Endpoint {
    worker: Arc<Worker>,
    /// Zero once it is closed. Read and changed under the worker's lock.
    handle: AtomicUsize,
    pools: Vec<RemotePool>,
    /// Whether reads go through [`gather`].
    gathers: bool,
}

struct RemotePool {
    address: u64,
    len: u64,
    key: usize,
}

/// A failure shows in the status of the reads.
extern "C" fn ignore_error(_: Handle, _: Handle, _: Status) {}

impl Endpoint {
    pub(super) fn new(worker: Arc<Worker>, address: &[u8], pools: &[PoolKey]) -> io::Result<Self> {
        let address = [address, &PADDING].concat();
        let params = ffi::EndpointParams {
            mask: ffi::ENDPOINT_FIELDS,
            address: address.as_ptr(),
            error_mode: ffi::ERROR_MODE_PEER,
            on_error: ignore_error,
            on_error_argument: 0,
        };
        let mut handle = null_mut();
        // SAFETY: the lock is held. A peer that is given UCX is trusted to send a real address.
        worker.locked(|ucp, worker| unsafe {
            ucp.check("reach the peer", (ucp.ucp_ep_create)(worker, &params, &mut handle))
        })?;
        let mut endpoint =
            Self { worker, handle: (handle as usize).into(), pools: Vec::new(), gathers: false };
        for PoolKey { address, len, key } in pools {
            let (packed, mut key) = ([key, &PADDING[..]].concat(), null_mut());
            // SAFETY: as above.
            endpoint.worker.locked(|ucp, _| unsafe {
                ucp.check("use a key", (ucp.ucp_ep_rkey_unpack)(handle, packed.as_ptr(), &mut key))
            })?;
            endpoint.pools.push(RemotePool { address: *address, len: *len, key: key as usize });
        }
        endpoint.gathers = endpoint.has_only_tcp_lanes();
        Ok(endpoint)
    }

    fn has_only_tcp_lanes(&self) -> bool {
        let mut lanes = [[null(); 2]; 64];
        let mut attributes = ffi::EndpointAttributes {
            mask: ffi::ENDPOINT_LANES,
            unset: [0; 36],
            lanes: lanes.as_mut_ptr(),
            lane_count: lanes.len() as u32,
            lane_bytes: size_of_val(&lanes[0]),
        };
        // SAFETY: the lock is held and the endpoint open. UCX names as many lanes as it then counts.
        self.worker.locked(|ucp, _| unsafe {
            (ucp.ucp_ep_query)(self.handle.load(Relaxed) as Handle, &mut attributes) == 0
                && lanes[..attributes.lane_count as usize]
                    .iter()
                    .all(|lane| CStr::from_ptr(lane[0]) == c"tcp")
        })
    }

    /// Reads a little, which makes UCX set its lanes up now and shows that they work.
    pub(super) fn warm(self: &Arc<Self>, within: Duration) -> io::Result<()> {
        let most = if self.gathers { gather::MAX_BYTES } else { WARM_BYTES };
        let mut scratch = vec![0; most.min(self.pools[0].len as usize)];
        let (mut reads, began) = (Reads::new(self), Instant::now());
        let from = Segment { pool: 0, offset: 0, len: scratch.len() };
        if self.gathers {
            reads.ask(&[from], None);
        } else {
            // SAFETY: `reads` is dropped before `scratch`, and waits for the read's end.
            unsafe { reads.post(&from, scratch.as_mut_ptr(), &RequestParams::default()) };
        }
        let result = loop {
            match reads.poll() {
                Some(result) => break result,
                None if began.elapsed() > within => {
                    break Err(io::Error::other("UCX's lanes are silent"));
                }
                None if self.worker.progress() => {}
                // Ever more rarely, so that many handshakes at once do not starve each other.
                None => std::thread::sleep(Duration::from_micros(100) + began.elapsed() / 4),
            }
        };
        self.worker.wake();
        result
    }

    /// Starts copying all of `from`, in the peer's pools, to `to`, in ours.
    pub fn read(self: &Arc<Self>, from: &mut Cursor, to: &mut Cursor) -> Reads {
        let (mut reads, context) = (Reads::new(self), &self.worker.context);
        // Responses to gathered reads are locked when they are copied.
        reads.lock =
            (!self.gathers).then(|| RangeLock::for_engine(&context.pools, to.rest(), Mode::Write));
        while self.gathers && !from.rest().is_empty() {
            let pieces = from.rest().iter().take(gather::MAX_PIECES);
            let bytes = pieces.map(|piece| piece.len).sum::<usize>().min(gather::MAX_BYTES);
            reads.ask(&from.take(bytes), Some(to.take(bytes)));
        }
        while let (Some(source), Some(target)) = (from.rest().first(), to.rest().first()) {
            let len = source.len.min(target.len);
            let params = RequestParams {
                mask: ffi::REQUEST_REGISTRATION | ffi::REQUEST_ONE_OF_MANY,
                registration: context.registrations[target.pool as usize],
                ..RequestParams::default()
            };
            // SAFETY: the target lies in a pool, which `reads` keeps alive through the context.
            unsafe {
                reads.post(&Segment { len, ..*source }, locate(&context.pools, target), &params)
            };
            from.advance(len);
            to.advance(len);
        }
        reads
    }

    pub(super) fn message(&self, address: u64, body_bytes: usize) -> Vec<u8> {
        self.worker.outbox.message(address.to_le_bytes(), body_bytes)
    }

    pub(super) fn send_slice(&self, message: Vec<u8>, tally: Arc<()>) -> io::Result<()> {
        // SAFETY: the lock is held, and the endpoint is open.
        self.worker.locked(|_, _| unsafe {
            self.worker.outbox.send(self.open_handle()?, Kind::Slice, message, Some(tally))
        })
    }

    /// The handle, which stays open while the worker's lock is held.
    fn open_handle(&self) -> io::Result<Handle> {
        match self.handle.load(Relaxed) {
            0 => Err(io::Error::other("the UCX endpoint is closed")),
            open => Ok(open as Handle),
        }
    }

    /// Ends the reads under way, with no word from the peer. Later ones fail.
    pub fn abort(&self) {
        let params = RequestParams {
            mask: ffi::REQUEST_FLAGS,
            flags: ffi::CLOSE_BY_FORCE,
            ..Default::default()
        };
        // SAFETY: the lock is held, and the handle is taken so that it is never used again.
        self.worker.locked(|ucp, worker| unsafe {
            let handle = self.handle.swap(0, Relaxed) as Handle;
            if !handle.is_null()
                && let Ok(Some(closing)) =
                    ucp.started("close", (ucp.ucp_ep_close_nbx)(handle, &params))
            {
                while (ucp.ucp_request_check_status)(closing) == ffi::IN_PROGRESS {
                    (ucp.ucp_worker_progress)(worker);
                }
                (ucp.ucp_request_free)(closing);
            }
        });
        self.worker.wake();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        for pool in &self.pools {
            // SAFETY: the lock is held, and every read holds its endpoint, so none uses the key.
            self.worker.locked(|ucp, _| unsafe { (ucp.ucp_rkey_destroy)(pool.key as Handle) });
        }
        self.abort();
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}

/// Reads under way. Dropping them before their end aborts the endpoint.
pub(crate) struct Reads {
    endpoint: Arc<Endpoint>,
    requests: VecDeque<usize>,
    read_ids: Vec<u64>,
    result: io::Result<()>,
    lock: Option<RangeLock>,
}

impl Reads {
    fn new(endpoint: &Arc<Endpoint>) -> Self {
        Self {
            endpoint: endpoint.clone(),
            requests: VecDeque::new(),
            read_ids: Vec::new(),
            result: Ok(()),
            lock: None,
        }
    }

    /// # Safety
    /// `to` must be valid for writing `from.len` bytes until `self` is dropped.
    unsafe fn post(&mut self, from: &Segment, to: *mut u8, params: &RequestParams) {
        let pool = &self.endpoint.pools[from.pool as usize];
        assert!((from.offset + from.len) as u64 <= pool.len, "layouts are checked against pools");
        let (address, key) = (pool.address.wrapping_add(from.offset as u64), pool.key as Handle);
        let started = self.endpoint.worker.locked(|ucp, _| {
            let open = self.endpoint.open_handle()?;
            // SAFETY: the lock is held, the endpoint is open, and the caller vouches for `to`.
            ucp.started("read", unsafe {
                (ucp.ucp_get_nbx)(open, to, from.len, address, key, params)
            })
        });
        match started {
            Ok(request) => self.requests.extend(request.map(|request| request as usize)),
            Err(error) => self.result = Err(error),
        }
    }

    fn ask(&mut self, from: &[Segment], to: Option<Vec<Segment>>) {
        let worker = &self.endpoint.worker;
        // SAFETY: the lock is held, and the endpoint is open.
        let asked = worker
            .locked(|_, _| unsafe { worker.gatherer.ask(self.endpoint.open_handle()?, from, to) });
        match asked {
            Ok(id) => self.read_ids.push(id),
            Err(error) => self.result = Err(error),
        }
    }

    /// The outcome, once none of the reads can write any more.
    pub fn poll(&mut self) -> Option<io::Result<()>> {
        self.endpoint.worker.locked(|ucp, _| {
            let gatherer = &self.endpoint.worker.gatherer;
            self.read_ids.retain(|&id| gatherer.is_awaited(id));
            if !self.read_ids.is_empty() {
                self.result = Err(self.endpoint.open_handle().err()?);
                self.read_ids.drain(..).for_each(|id| gatherer.forget(id));
            }
            while let Some(&request) = self.requests.front() {
                // SAFETY: the lock is held, and a request is forgotten when it is freed.
                let status = unsafe { (ucp.ucp_request_check_status)(request as Handle) };
                if status == ffi::IN_PROGRESS {
                    return None;
                }
                // SAFETY: as above.
                unsafe { (ucp.ucp_request_free)(request as Handle) };
                self.requests.pop_front();
                if let Err(error) = ucp.check("read", status) {
                    self.result = Err(error);
                }
            }
            Some(std::mem::replace(&mut self.result, Ok(())))
        })
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        while self.poll().is_none() {
            self.endpoint.abort();
            self.endpoint.worker.progress();
        }
    }
}
