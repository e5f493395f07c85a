//! The prefill process, and what the two processes say to each other.

use std::ffi::OsString;
use std::time::SystemTime;

use kvferry_kernels::Precision;
use kvferry_model::{Model, Source};
use kvferry_transfer::{Codebook, OfferOptions, Ticket};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::forward_options;
use kvferry_host::child::Parent;

use crate::{Error, Result};

/// Answered with the engine's address.
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub model: String,
    pub ctx: usize,
    pub f32: bool,
    pub secret: String,
    pub codebook: Option<OsString>,
}

/// Answered with the time at which each layer's cache was final in the pool.
#[derive(Serialize, Deserialize)]
pub(super) struct Prompt {
    pub ticket: u128,
    pub tokens: Vec<u32>,
}

/// The whole life of the prefill process.
pub fn serve_parent() -> Result<()> {
    let parent = Parent::attach();
    let setup: Setup = parent.receive()?;
    let options = forward_options(if setup.f32 { Precision::F32 } else { Precision::Bf16 })?;
    let model = Model::open(&Source::resolve(&setup.model)?, &mut |_| ())?;
    let codebook = setup.codebook.map(Codebook::open).transpose()?;
    let cache = Cache::new(model.config(), setup.ctx, &setup.secret, codebook)?;
    parent.send(&cache.engine.local_addr())?;
    let mut streaming = OfferOptions::default();
    streaming.layer_by_layer = true;
    loop {
        let Prompt { ticket, tokens } = parent.receive()?;
        let offer = cache.engine.offer_with(Ticket::from(ticket), cache.pages(), &streaming)?;
        let mut ready = Vec::new();
        model.prefill_cache(&tokens, &options, |layer, contents| {
            cache.write(layer, &contents)?;
            ready.push(SystemTime::now());
            offer.mark_ready(layer as u32);
            // Freeing the prefill's memory any sooner would compete with the last layer's transfer.
            if ready.len() == cache.layers() {
                parent.send(&ready)?;
                offer.wait();
            }
            Ok::<_, Error>(())
        })?;
    }
}
