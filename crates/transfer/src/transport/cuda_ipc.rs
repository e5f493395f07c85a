//! Copies from the peer's GPU memory to ours, within one host.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
};

use super::{Batch, InlineReader, OneSided, Reader, Unavailable, same_host};
use crate::{
    link::{EngineContext, RemoteEngine},
    memory::foreign::MappedPools,
    os::fork::PerProcess,
    sync::Mutex,
};

pub(super) const NEEDS: &str = "one host, same_host on, and both sides' pools on GPUs that both \
    processes see";

/// This process's engines on GPUs, by id. CUDA opens no handle in the process that made it.
static NEIGHBOURS: PerProcess<Mutex<HashMap<u128, Weak<EngineContext>>>> = PerProcess::new();

pub(super) fn open(us: &Arc<EngineContext>) -> crate::Result<Box<dyn OneSided>> {
    if us.device().is_some() {
        let mut neighbours = NEIGHBOURS.get().lock();
        neighbours.retain(|_, engine| engine.strong_count() > 0);
        neighbours.insert(us.id, Arc::downgrade(us));
    }
    Ok(Box::new(same_host::SameHost { us: us.clone(), attach }))
}

fn attach(
    us: &EngineContext,
    advert: Option<&[u8]>,
    peer: &RemoteEngine<'_>,
) -> Result<Reader, Unavailable> {
    let locations = same_host::parse(us, advert, peer)?;
    let neighbour = NEIGHBOURS.get().lock().get(&peer.id).and_then(Weak::upgrade);
    let gpu = |engine: &EngineContext| engine.device().map(|device| device.id);
    if let Some(neighbour) = neighbour.filter(|it| gpu(it) == gpu(us)) {
        let pools = MappedPools::on_our_gpu(neighbour.pools.clone());
        return Ok(Reader::Inline(Arc::new(Opened(pools))));
    }
    let mut handles = Vec::new();
    for pool in &locations.pools {
        let handle = pool.gpu.as_ref();
        let handle = handle.ok_or(Unavailable::Unsuited("the peer's pools are not on a GPU"))?;
        let handle =
            handle.as_ref().map_err(|why| io::Error::other(why.escape_debug().to_string()))?;
        handles.push((handle, pool.len));
    }
    let device = us.device();
    let device = device.ok_or_else(|| io::Error::other("only the peer's pools are on a GPU"))?;
    Ok(Reader::Inline(Arc::new(Opened(MappedPools::on_gpu(device, &handles)?))))
}

struct Opened(MappedPools);

impl InlineReader for Opened {
    fn read(&self, batch: &mut Batch) -> io::Result<()> {
        let (from, pools, to) = batch.copies();
        self.0.read(from, pools, to, false)
    }
}
