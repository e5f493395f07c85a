//! What the transports within one host have in common: when they are allowed, and their advert.

use std::{io, os::unix::fs::MetadataExt, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};

use super::{OneSided, Reader, Unavailable};
use crate::{
    Ucx,
    link::{EngineContext, Path, RemoteEngine},
    memory::{
        cuda::IpcHandle,
        foreign::SharedFile,
        offer_table::{MappedOfferTable, OfferTable},
    },
    protocol::OfferDirectory,
};

type Attach = fn(&EngineContext, Option<&[u8]>, &RemoteEngine<'_>) -> Result<Reader, Unavailable>;

/// A transport within one host. They all advertise alike, and differ in how they read.
pub(super) struct SameHost {
    pub us: Arc<EngineContext>,
    pub attach: Attach,
}

impl OneSided for SameHost {
    fn advertise(&self, path: Path) -> Option<Vec<u8>> {
        advertise(&self.us, path)
    }

    fn attach(
        &self,
        advert: Option<&[u8]>,
        peer: &RemoteEngine<'_>,
    ) -> Result<Reader, Unavailable> {
        (self.attach)(&self.us, advert, peer)
    }
}

/// How a process on the same host can reach an engine's pools.
#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub(super) struct PoolLocations {
    pub pid: i32,
    /// Where the engine's id lies, which proves that `pid` means the same process to the reader.
    pub id_address: u64,
    pub pools: Vec<PoolLocation>,
    pid_namespace: Option<u64>,
    offers: Option<OfferTableLocation>,
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub(super) struct OfferTableLocation {
    pid: i32,
    pid_namespace: Option<u64>,
    file: SharedFile,
}

impl OfferTableLocation {
    pub fn of(us: &EngineContext, path: Path) -> Option<Self> {
        let file = us.offer_table.as_ref().filter(|_| path.same_host).and_then(OfferTable::file)?;
        Some(Self { pid: std::process::id() as i32, pid_namespace: pid_namespace(), file })
    }

    /// Without the peer's table, pulls merely take a little longer.
    pub fn open(&self, peer: &RemoteEngine<'_>) -> Option<Arc<dyn OfferDirectory>> {
        (peer.path.same_host && self.pid_namespace == pid_namespace()).then_some(())?;
        Some(Arc::new(MappedOfferTable::open(self.pid, self.file, peer.link_token).ok()?))
    }
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub(super) struct PoolLocation {
    pub address: u64,
    pub len: u64,
    pub file: Option<SharedFile>,
    /// For a pool on a GPU: its handle, or why it has none.
    pub gpu: Option<Result<IpcHandle, String>>,
}

fn check_allowed(us: &EngineContext, path: Path) -> Result<(), Unavailable> {
    Err(Unavailable::Unsuited(match () {
        () if !us.config.same_host => "same_host is off",
        () if us.config.ucx == Ucx::Always => "ucx is set to always",
        () if !path.same_host => "the peer is on another host",
        () => return Ok(()),
    }))
}

fn advertise(us: &EngineContext, path: Path) -> Option<Vec<u8>> {
    check_allowed(us, path).ok()?;
    let pools = us.pools.iter().map(|pool| PoolLocation {
        address: pool.as_ptr() as u64,
        len: pool.size() as u64,
        file: SharedFile::of(pool),
        gpu: pool
            .device()
            .map(|it| it.export(pool.as_ptr() as usize).map_err(|why| why.to_string())),
    });
    let (pid, id_address) = (std::process::id() as i32, std::ptr::from_ref(&us.id) as u64);
    let (pools, pid_namespace) = (pools.collect(), pid_namespace());
    let offers = OfferTableLocation::of(us, path);
    borsh::to_vec(&PoolLocations { pid, id_address, pools, pid_namespace, offers }).ok()
}

/// The peer's advert, if both sides allow its use and it suits the peer's layout.
pub(super) fn parse(
    us: &EngineContext,
    advert: Option<&[u8]>,
    peer: &RemoteEngine<'_>,
) -> Result<PoolLocations, Unavailable> {
    check_allowed(us, peer.path)?;
    let advert = advert.ok_or(Unavailable::Unsuited("the peer does not offer it"))?;
    let locations = PoolLocations::try_from_slice(advert)?;
    let sizes: Vec<_> = locations.pools.iter().map(|pool| pool.len).collect();
    peer.layout.check_fits(&sizes).map_err(io::Error::other)?;
    Ok(locations)
}

impl PoolLocations {
    /// In another namespace the peer's process id names some other process, or none.
    pub fn check_pid_namespace(&self) -> io::Result<()> {
        match (self.pid_namespace, pid_namespace()) {
            (Some(theirs), Some(ours)) if theirs != ours => {
                Err(io::Error::other("the peer is in another PID namespace"))
            }
            _ => Ok(()),
        }
    }

    pub fn directory(&self, peer: &RemoteEngine<'_>) -> Option<Arc<dyn OfferDirectory>> {
        self.offers.as_ref()?.open(peer)
    }
}

fn pid_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/pid").ok().map(|namespace| namespace.ino())
}
