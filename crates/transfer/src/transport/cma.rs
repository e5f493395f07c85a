//! Cross-memory attach: reads any host memory of the peer with `process_vm_readv`.

use std::{io, sync::Arc};

use super::{Batch, InlineReader, OneSided, Reader, Unavailable, same_host};
use crate::{
    link::{EngineContext, RemoteEngine},
    memory::foreign::ProcessPools,
    protocol::OfferDirectory,
};

pub(super) const NEEDS: &str = "one host, one PID namespace, same_host on, pools in host memory, \
    and permission to trace the peer (CAP_SYS_PTRACE, or one user and kernel.yama.ptrace_scope=0)";

pub(super) fn open(us: &Arc<EngineContext>) -> crate::Result<Box<dyn OneSided>> {
    Ok(Box::new(same_host::SameHost { us: us.clone(), attach }))
}

fn attach(
    us: &EngineContext,
    advert: Option<&[u8]>,
    peer: &RemoteEngine<'_>,
) -> Result<Reader, Unavailable> {
    let locations = same_host::parse(us, advert, peer)?;
    if us.device().is_some() || locations.pools.iter().any(|pool| pool.gpu.is_some()) {
        return Err(Unavailable::Unsuited("one side's pools are on a GPU"));
    }
    locations.check_pid_namespace()?;
    let offers = locations.directory(peer);
    let extents = locations.pools.iter().map(|pool| (pool.address, pool.len));
    let pools = ProcessPools::new(locations.pid, extents);
    let process = Process { pools, offers, id: peer.id, id_address: locations.id_address };
    process.check_identity()?;
    Ok(Reader::Inline(Arc::new(process)))
}

struct Process {
    pools: ProcessPools,
    offers: Option<Arc<dyn OfferDirectory>>,
    id: u128,
    id_address: u64,
}

impl Process {
    fn check_identity(&self) -> io::Result<()> {
        match self.pools.read_u128(self.id_address) {
            Ok(id) if id == self.id => Ok(()),
            Ok(_) => Err(io::Error::other("the peer's process id names another process")),
            Err(error) => Err(io::Error::other(format!("process_vm_readv: {error}"))),
        }
    }
}

impl InlineReader for Process {
    fn read(&self, batch: &mut Batch) -> io::Result<()> {
        let (from, pools, to) = batch.copies();
        self.pools.read(from, pools, to)?;
        // The peer's table outlives it, and its process id may pass to another program.
        self.check_identity()
    }

    fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        self.offers.clone()
    }
}
