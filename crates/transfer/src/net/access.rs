//! The choice of transport: how one side reads the other's memory, if it can.

use std::{io, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};

use super::Identity;
use crate::{
    Config, Error, Layout, Pool, Result, Transport, Ucx,
    sys::{
        host,
        remote::{Directions, RemotePools},
        ucx::{Endpoints, Fabric, Keys},
    },
};

/// The ways into its pools that an engine shows to one peer.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) struct Doors {
    on_host: Option<Directions>,
    ucx: Option<Keys>,
}

impl Doors {
    pub fn between_hosts(self) -> Self {
        Self { on_host: None, ..self }
    }
}

/// A peer's pools, ready to be read.
#[derive(Debug, Clone)]
pub(crate) enum Remote {
    OnHost(Arc<RemotePools>),
    Ucx(Endpoints),
}

impl Remote {
    pub fn transport(&self) -> Transport {
        match self {
            Self::OnHost(pools) => pools.transport(),
            Self::Ucx(_) => Transport::Ucx,
        }
    }
}

/// Registers the pools with UCX, if the settings and the machine call for it.
pub(crate) fn open_fabric(config: &Config, pools: &[Pool]) -> Result<Option<Fabric>> {
    match config.ucx {
        Ucx::Always => {
            Fabric::open(pools, config.threads, true).map(Some).map_err(Error::system("use UCX"))
        }
        Ucx::Auto if !config.uses_tls() && !host::rdma_ports().is_empty() => {
            let warn = |why: &io::Error| tracing::warn!(%why, "this host has RDMA, but it will not be used");
            Ok(Fabric::open(pools, config.threads, false).inspect_err(warn).ok())
        }
        _ => Ok(None),
    }
}

impl Identity {
    /// `on_host` says that the connection does not leave this host.
    fn shares_memory(&self, on_host: bool) -> bool {
        on_host && self.config.same_host && self.config.ucx != Ucx::Always
    }

    /// Within one host, `same_host` covers UCX too, unless UCX was insisted on.
    fn fabric_for(&self, on_host: bool) -> Option<&Fabric> {
        let allowed = !on_host || self.config.same_host || self.config.ucx == Ucx::Always;
        self.fabric.as_ref().filter(|_| allowed)
    }

    pub(super) fn doors(&self, on_host: bool) -> Doors {
        Doors {
            on_host: self.shares_memory(on_host).then(|| Directions::new(&self.id, &self.pools)),
            ucx: self.fabric_for(on_host).map(|fabric| fabric.keys.clone()),
        }
    }

    pub(super) fn opens_a_door(&self, on_host: bool) -> bool {
        self.shares_memory(on_host) || self.fabric_for(on_host).is_some()
    }

    /// Tries the peer's doors, the fastest first, and says why each that fails does.
    pub(super) fn enter(
        &self,
        doors: Doors,
        (peer_id, layout): (u128, &Layout),
        on_host: bool,
    ) -> io::Result<Option<Remote>> {
        let peer = format_args!("{peer_id:032x}");
        if let Some(directions) = doors.on_host.filter(|_| self.shares_memory(on_host)) {
            layout.check_fits(&directions.pool_sizes()).map_err(io::Error::other)?;
            match RemotePools::attach(&directions, peer_id, self.device()) {
                Ok(pools) => return Ok(Some(Remote::OnHost(Arc::new(pools)))),
                Err(why) => tracing::warn!(%peer, %why, "cannot read the peer's memory directly"),
            }
        }
        let reached = match (self.fabric_for(on_host), doors.ucx) {
            (None, None) => return Ok(None),
            (None, Some(_)) => Err(io::Error::other("only the peer has UCX")),
            (Some(_), None) => Err(io::Error::other("the peer does not use UCX")),
            (Some(fabric), Some(keys)) => {
                layout.check_fits(&keys.pool_sizes()).map_err(io::Error::other)?;
                fabric.connect(&keys, self.config.connect_timeout / 2)
            }
        };
        match reached {
            Ok(endpoints) => Ok(Some(Remote::Ucx(endpoints))),
            Err(why) if self.config.ucx == Ucx::Always => Err(why),
            Err(why) => {
                tracing::warn!(%peer, %why, "cannot use UCX; falling back to TCP");
                Ok(None)
            }
        }
    }
}
