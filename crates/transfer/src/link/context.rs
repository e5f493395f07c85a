//! An engine's id, settings, pools and log.

use std::sync::Arc;

use crate::{
    Config, Layout, Pool,
    log::Log,
    memory::{
        cuda::{Device, GpuCodebook},
        offer_table::OfferTable,
    },
};

/// What every part of an engine reads, and none changes.
#[derive(Debug)]
pub(crate) struct EngineContext {
    /// Random for each engine, so a restart on the same address shows.
    pub id: u128,
    pub config: Config,
    pub layout: Arc<Layout>,
    pub pools: Vec<Pool>,
    /// Present if the calibrated codec runs on the pools' GPU.
    pub gpu_codebook: Option<Arc<GpuCodebook>>,
    /// Absent where no peer could read it.
    pub offer_table: Option<OfferTable>,
    /// See [`clock::identity`](crate::os::clock::identity).
    pub clock_identity: String,
    pub log: Log,
}

impl EngineContext {
    /// The GPU that the pools are on.
    pub fn device(&self) -> Option<&Arc<Device>> {
        self.pools[0].device()
    }
}
