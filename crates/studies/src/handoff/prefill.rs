//! The prefill side, and what two processes say to each other.

use std::ffi::OsString;
use std::time::SystemTime;

use kvferry_host::child::Parent;
use kvferry_kernels::Precision;
use kvferry_transfer::{Codebook, Offer, OfferOptions, Ticket};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use crate::Result;
use crate::runner::{self, Runner, Settings, Sink};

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
    let mut parent = Parent::attach();
    let setup: Setup = parent.receive()?;
    let precision = if setup.f32 { Precision::F32 } else { Precision::Bf16 };
    let runner = runner::open(&Settings::new(&setup.model, precision), None, &|_| ())?;
    runner.load(&|_| ())?;
    let codebook = setup.codebook.map(Codebook::open).transpose()?;
    let cache = Cache::new(runner.cache_parts()?, setup.ctx, &setup.secret, codebook)?;
    parent.send(&cache.engine.local_addr())?;
    loop {
        let (prompt, parent) = (parent.receive()?, &mut parent);
        offer(&*runner, &cache, &prompt, &mut move |(ready, offer)| {
            parent.send(&ready)?;
            // Freeing the prefill's memory any sooner would compete with the last layer's transfer.
            offer.wait();
            Ok(())
        })?;
    }
}

/// Prefills the prompt, and offers each layer as soon as it is final. `done` gets those times.
pub(super) fn offer(
    runner: &dyn Runner,
    cache: &Cache,
    prompt: &Prompt,
    done: Sink<'_, (Vec<SystemTime>, Offer)>,
) -> Result<()> {
    let (mut streaming, mut ready) = (OfferOptions::default(), Vec::new());
    streaming.layer_by_layer = true;
    let mut offer =
        Some(cache.engine.offer_with(Ticket::from(prompt.ticket), cache.pages(), &streaming)?);
    runner.prefill(&prompt.tokens, &mut |(part, contents)| {
        cache.write(part, &contents)?;
        if let Some((layer, offer)) = cache.layer_ended_by(part).zip(offer.as_ref()) {
            ready.push(SystemTime::now());
            offer.mark_ready(layer);
        }
        let finished = offer.take_if(|_| part + 1 == cache.parts.len());
        finished.map_or(Ok(()), |offer| done((std::mem::take(&mut ready), offer)))
    })
}
