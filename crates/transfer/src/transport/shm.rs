//! Copies from a mapping of the peer's shared pools.

use std::{io, sync::Arc};

use super::{Batch, InlineReader, OneSided, Reader, Unavailable, same_host};
use crate::{
    link::{EngineContext, RemoteEngine},
    memory::foreign::MappedPools,
    protocol::OfferDirectory,
};

pub(super) const NEEDS: &str = "one host, one PID namespace and one user (pods: hostPID, or \
    shareProcessNamespace within one), same_host on, and shared pools at the sender";

pub(super) fn open(us: &Arc<EngineContext>) -> crate::Result<Box<dyn OneSided>> {
    Ok(Box::new(same_host::SameHost { us: us.clone(), attach }))
}

fn attach(
    us: &EngineContext,
    advert: Option<&[u8]>,
    peer: &RemoteEngine<'_>,
) -> Result<Reader, Unavailable> {
    let locations = same_host::parse(us, advert, peer)?;
    let files = locations.pools.iter().map(|pool| Some((pool.file?, pool.len)));
    let files: Option<Vec<_>> = files.collect();
    let files = files.ok_or(Unavailable::Unsuited("the peer's pools are not shared"))?;
    locations.check_pid_namespace()?;
    let pools = MappedPools::on_host(locations.pid, &files)?;
    Ok(Reader::Inline(Arc::new(Mapped { pools, offers: locations.directory(peer) })))
}

struct Mapped {
    pools: MappedPools,
    offers: Option<Arc<dyn OfferDirectory>>,
}

impl InlineReader for Mapped {
    fn read(&self, batch: &mut Batch) -> io::Result<()> {
        let keep_cached = batch.is_hashed();
        let (from, pools, to) = batch.copies();
        self.pools.read(from, pools, to, keep_cached)
    }

    fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        self.offers.clone()
    }
}
