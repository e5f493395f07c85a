//! An engine's UCX context, with its pools registered and its workers.

use std::{ffi::CStr, io, ptr::null_mut, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};

use super::{
    endpoint::Endpoint,
    ffi::{self, Handle, Ucp},
    worker::Worker,
};
use crate::{Pool, memory::cuda::Device};

/// Our settings, each unless the environment has its own under `UCX_`.
const SETTINGS: [(&CStr, &CStr); 5] = [
    // With rendezvous on, UCX would emulate reads on most lanes.
    (c"RNDV_THRESH", c"inf"),
    (c"MAX_RMA_RAILS", c"4"),
    // Without it, shared-memory lanes are not used by endpoints that must notice a dead peer.
    (c"MM_ERROR_HANDLING", c"y"),
    // A gathered read then takes one system call.
    (c"TCP_TX_SEG_SIZE", c"260k"),
    (c"TCP_RX_SEG_SIZE", c"260k"),
];
/// Slower than our own TCP, and it would listen on every interface.
const WITHOUT_TCP_LANES: (&CStr, &CStr) = (c"TLS", c"^tcp");

/// The version of the UCX that would be used.
pub(crate) fn version() -> io::Result<String> {
    Ucp::get().map(|ucp| ucp.version().map(|part| part.to_string()).join("."))
}

/// An engine's pools as registered with UCX, and its workers.
pub(super) struct Fabric {
    pub workers: Vec<Arc<Worker>>,
    pub keys: Keys,
}

/// What a peer needs to read an engine's pools. It opens all of them.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Keys {
    workers: Vec<Vec<u8>>,
    pools: Vec<PoolKey>,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct PoolKey {
    pub address: u64,
    pub len: u64,
    pub key: Vec<u8>,
}

impl Keys {
    pub fn pool_sizes(&self) -> Vec<u64> {
        self.pools.iter().map(|pool| pool.len).collect()
    }
}

impl Fabric {
    pub fn open(pools: &[Pool], workers: usize, tcp_lanes: bool) -> io::Result<Self> {
        let device = pools[0].device();
        let _entered = device.map(|device| device.enter()).transpose()?;
        let mut context = Context::new(tcp_lanes, device.cloned())?;
        if device.is_some() {
            context.check_cuda_support()?;
        }
        let pools = pools.iter().map(|pool| context.register(pool)).collect::<io::Result<_>>()?;
        let context = Arc::new(context);
        let workers = (0..workers).map(|_| Worker::new(context.clone()).map(Arc::new));
        let workers = workers.collect::<io::Result<Vec<_>>>()?;
        let addresses = workers.iter().map(|worker| worker.address()).collect::<io::Result<_>>()?;
        Ok(Self { workers, keys: Keys { workers: addresses, pools } })
    }

    /// One endpoint for each of our workers, each proven by a read.
    pub fn connect(
        &self,
        peer: &Keys,
        within: std::time::Duration,
    ) -> io::Result<Vec<Arc<Endpoint>>> {
        if peer.workers.is_empty() || peer.pools.is_empty() {
            return Err(io::Error::other("its UCX keys are empty"));
        }
        let connect = |(worker, address): (&Arc<Worker>, &Vec<u8>)| {
            let endpoint = Arc::new(Endpoint::new(worker.clone(), address, &peer.pools)?);
            endpoint.warm(within).map(|()| endpoint)
        };
        self.workers.iter().zip(peer.workers.iter().cycle()).map(connect).collect()
    }
}

/// Handles are kept as numbers. A context made for several threads locks itself.
pub(super) struct Context {
    pub ucp: &'static Ucp,
    pub handle: usize,
    device: Option<Arc<Device>>,
    pub pools: Vec<Pool>,
    pub registrations: Vec<usize>,
}

impl Context {
    fn new(tcp_lanes: bool, device: Option<Arc<Device>>) -> io::Result<Self> {
        let (ucp, mut config, mut handle) = (Ucp::get()?, null_mut(), null_mut());
        let params = ffi::ContextParams {
            mask: ffi::CONTEXT_FIELDS,
            features: ffi::FEATURES,
            unset: [0; 4],
            workers_on_several_threads: 1,
        };
        let settings = SETTINGS.into_iter().chain((!tcp_lanes).then_some(WITHOUT_TCP_LANES));
        let unset =
            |name: &CStr| std::env::var_os(format!("UCX_{}", name.to_string_lossy())).is_none();
        let (major, minor) = ffi::OLDEST_VERSION;
        // SAFETY: the strings are terminated, and the config lives from its read to its release.
        let status = unsafe {
            let none = std::ptr::null();
            ucp.check("read its settings", (ucp.ucp_config_read)(none, none, &mut config))?;
            for (name, value) in settings.filter(|setting| unset(setting.0)) {
                // A version that lacks a setting works without it.
                (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            }
            let status = (ucp.ucp_init_version)(major, minor, &params, config, &mut handle);
            (ucp.ucp_config_release)(config);
            status
        };
        ucp.check("start", status)?;
        Ok(Self {
            ucp,
            handle: handle as usize,
            device,
            pools: Vec::new(),
            registrations: Vec::new(),
        })
    }

    /// UCX calls CUDA on whichever thread calls it, and before 1.19 sets no context there.
    pub fn enter_device(&self) -> Option<impl Sized> {
        self.device.as_ref().and_then(|device| device.enter().ok())
    }

    /// Without it UCX would register a GPU's pool all the same, and then read it as host memory.
    fn check_cuda_support(&self) -> io::Result<()> {
        let mut facts = ffi::ContextFacts { mask: ffi::CONTEXT_MEMORY_TYPES, ..Default::default() };
        // SAFETY: it writes only the field that the mask names.
        let status = unsafe { (self.ucp.ucp_context_query)(self.handle as Handle, &mut facts) };
        self.ucp.check("list its kinds of memory", status)?;
        if facts.memory_types & 1 << ffi::CUDA_MEMORY == 0 {
            return Err(io::Error::other(
                "this UCX cannot move GPU memory; install one that was built with CUDA, and if \
                 UCX_TLS is set, add cuda to it",
            ));
        }
        Ok(())
    }

    fn register(&mut self, pool: &Pool) -> io::Result<PoolKey> {
        let (ucp, context) = (self.ucp, self.handle as Handle);
        let params = ffi::MapParams {
            mask: ffi::MAP_FIELDS,
            address: pool.as_ptr(),
            length: pool.size(),
            flags: 0,
            protection: ffi::PROTECTION,
            memory_type: if pool.device().is_some() { ffi::CUDA_MEMORY } else { ffi::HOST_MEMORY },
        };
        let (mut registration, mut packed, mut len) = (null_mut(), null_mut(), 0);
        // SAFETY: the pool is kept alive until it is unmapped; the packed key has `len` bytes.
        let key = unsafe {
            let status = (ucp.ucp_mem_map)(context, &params, &mut registration);
            ucp.check("register a pool (is `ulimit -l` large enough?)", status)?;
            self.pools.push(pool.clone());
            self.registrations.push(registration as usize);
            let status = (ucp.ucp_rkey_pack)(context, registration, &mut packed, &mut len);
            ucp.check("pack a key", status)?;
            let key = std::slice::from_raw_parts(packed.cast(), len).to_vec();
            (ucp.ucp_rkey_buffer_release)(packed);
            key
        };
        Ok(PoolKey { address: pool.as_ptr() as u64, len: pool.size() as u64, key })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _entered = self.enter_device();
        // SAFETY: each worker holds the context, so none is left.
        unsafe {
            for &registration in &self.registrations {
                (self.ucp.ucp_mem_unmap)(self.handle as Handle, registration as Handle);
            }
            (self.ucp.ucp_cleanup)(self.handle as Handle);
        }
    }
}
