//! UCX's context, with an engine's pools registered in it.

use std::{ffi::CStr, io, ptr::null_mut, sync::Arc};

use super::{
    ffi::{self, Handle, Ucp},
    keys::PoolKey,
};
use crate::{Pool, memory::cuda::Device};

/// Our settings, each unless the environment has its own under `UCX_`.
pub(super) const SETTINGS: [(&CStr, &CStr); 5] = [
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
pub(super) const WITHOUT_TCP_LANES: (&CStr, &CStr) = (c"TLS", c"^tcp");

/// Handles are kept as numbers. A context made for several threads locks itself.
pub(super) struct Context {
    pub ucp: &'static Ucp,
    pub handle: usize,
    pub(super) device: Option<Arc<Device>>,
    pub pools: Vec<Pool>,
    pub registrations: Vec<usize>,
}

impl Context {
    pub(super) fn new(tcp_lanes: bool, device: Option<Arc<Device>>) -> io::Result<Self> {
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
    pub(super) fn check_cuda_support(&self) -> io::Result<()> {
        let mut attributes =
            ffi::ContextAttributes { mask: ffi::CONTEXT_MEMORY_TYPES, ..Default::default() };
        // SAFETY: it writes only the field that the mask names.
        let status =
            unsafe { (self.ucp.ucp_context_query)(self.handle as Handle, &mut attributes) };
        self.ucp.check("list its kinds of memory", status)?;
        if attributes.memory_types & 1 << ffi::CUDA_MEMORY == 0 {
            return Err(io::Error::other(
                "this UCX cannot move GPU memory; install one that was built with CUDA, and if \
                 UCX_TLS is set, add cuda to it",
            ));
        }
        Ok(())
    }

    pub(super) fn register(&mut self, pool: &Pool) -> io::Result<PoolKey> {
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
