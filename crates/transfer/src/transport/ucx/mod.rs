//! One-sided reads through UCX: RDMA where there is a card, and UCX's own lanes elsewhere.

mod context;
mod endpoint;
mod fabric;
mod ffi;
mod gather;
#[cfg(test)]
mod header_check;
mod keys;
mod messages;
mod progress;
mod slices;
mod worker;

use std::{io, sync::Arc};

use borsh::BorshDeserialize;
use fabric::Fabric;
pub(crate) use fabric::version;
use keys::Keys;
use progress::{Progress, UcxReader};

use super::{OneSided, Reader, Unavailable, same_host::OfferTableLocation};
use crate::{
    Error, Ucx,
    link::{EngineContext, Path, RemoteEngine},
    log::log,
    os::host,
};

pub(super) const NEEDS: &str = "on both sides UCX 1.14 or later and an RDMA port that is up (or \
    ucx set to always), and no TLS";

/// Registers the pools with UCX, if the settings and the machine call for it.
pub(super) fn open(us: &Arc<EngineContext>) -> crate::Result<Box<dyn OneSided>> {
    let start = |tcp_lanes| Fabric::open(&us.pools, us.config.threads, tcp_lanes);
    let fabric = match us.config.ucx {
        Ucx::Always => Ok(start(true).map_err(Error::system("use UCX"))?),
        Ucx::Never => Err("ucx is set to never"),
        Ucx::Auto if us.config.uses_tls() => Err("TLS does not cover it"),
        Ucx::Auto if host::rdma_ports().is_empty() => Err("this host has no RDMA port up"),
        Ucx::Auto => start(false).map_err(|why| {
            log!(us.log, WARN, %why, "this host has RDMA, but it will not be used");
            "UCX did not start"
        }),
    };
    let workers = fabric.iter().flat_map(|fabric| &fabric.workers);
    let threads = workers.map(|worker| Arc::new(Progress::new(worker.clone()))).collect();
    Ok(Box::new(UcxTransport { us: us.clone(), fabric, threads }))
}

struct UcxTransport {
    us: Arc<EngineContext>,
    fabric: Result<Fabric, &'static str>,
    /// One for each of the fabric's workers.
    threads: Vec<Arc<Progress>>,
}

impl UcxTransport {
    /// Within one host, `same_host` covers UCX too, unless UCX was insisted on.
    fn fabric_for(&self, path: Path) -> Result<&Fabric, &'static str> {
        let fabric = self.fabric.as_ref().map_err(|why| *why)?;
        let allowed = !path.loopback || self.us.config.same_host || self.is_required();
        if allowed { Ok(fabric) } else { Err("same_host is off") }
    }
}

impl OneSided for UcxTransport {
    fn advertise(&self, path: Path) -> Option<Vec<u8>> {
        borsh::to_vec(&(&self.fabric_for(path).ok()?.keys, OfferTableLocation::of(&self.us, path)))
            .ok()
    }

    fn attach(
        &self,
        advert: Option<&[u8]>,
        peer: &RemoteEngine<'_>,
    ) -> Result<Reader, Unavailable> {
        let (fabric, mut advert) = match (self.fabric_for(peer.path), advert) {
            (Ok(fabric), Some(advert)) => (fabric, advert),
            (Ok(_), None) => Err(io::Error::other("the peer does not use UCX"))?,
            (Err(why), Some(_)) => Err(io::Error::other(format!("only the peer has UCX: {why}")))?,
            (Err(why), None) => return Err(Unavailable::Unsuited(why)),
        };
        let (keys, offers) = <(Keys, Option<OfferTableLocation>)>::deserialize(&mut advert)?;
        let offers = offers.filter(|_| self.us.config.same_host).and_then(|it| it.open(peer));
        peer.layout.check_fits(&keys.pool_sizes()).map_err(io::Error::other)?;
        let endpoints = fabric.connect(&keys, self.us.config.connect_timeout / 2)?;
        Ok(Reader::Queued(Arc::new(UcxReader::new(&self.threads, endpoints, offers))))
    }

    fn is_required(&self) -> bool {
        self.us.config.ucx == Ucx::Always
    }

    /// On verbs, UCX can abort the process when two workers dial each other at once.
    fn attaches_in_turn(&self) -> bool {
        self.fabric.is_ok()
    }

    fn threads(&self) -> Vec<Box<dyn FnMut() + Send>> {
        let run = |thread: Arc<Progress>| Box::new(move || thread.run()) as _;
        self.threads.iter().cloned().map(run).collect()
    }

    fn stop(&self) {
        self.threads.iter().for_each(|thread| thread.stop());
    }
}
