//! An engine's UCX context, with its pools registered and its workers.

use std::{io, sync::Arc};

use super::{context::Context, endpoint::Endpoint, ffi::Ucp, keys::Keys, worker::Worker};
use crate::Pool;

/// The version of the UCX that would be used.
pub(crate) fn version() -> io::Result<String> {
    Ucp::get().map(|ucp| ucp.version().map(|part| part.to_string()).join("."))
}

/// An engine's pools as registered with UCX, and its workers.
pub(super) struct Fabric {
    pub workers: Vec<Arc<Worker>>,
    pub keys: Keys,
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
