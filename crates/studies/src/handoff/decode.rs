//! The decode process's side: it asks for a prompt and takes each layer as it lands.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use kvferry_model::{Config, Decoder};
use kvferry_results::handoff::LayerTimes;
use kvferry_transfer::{Claim, ClaimOptions, Codebook, Codec, Peer, Pull, Receipt, Ticket};

use super::cache::Cache;
use super::prefill::{Prompt, Setup};
use super::{Handoff, forward_options};
use kvferry_host::child::Child;

use crate::Result;

pub(super) struct Receiver {
    cache: Cache,
    peer: Peer,
    child: Child,
}

/// A prompt whose cache has arrived.
pub(super) struct Stream {
    pub began: Instant,
    pub layers: Vec<LayerTimes>,
    /// They keep the offer for further pulls.
    claims: Vec<Claim>,
}

impl Receiver {
    pub fn start(
        handoff: &Handoff,
        config: &Config,
        codebook: Option<Codebook>,
        prefill: Command,
    ) -> Result<Self> {
        let (secret, mut child) = (Ticket::random().to_string(), Child::start(prefill)?);
        let cache = Cache::new(config, handoff.ctx, &secret, codebook)?;
        let f32 = forward_options(handoff.precision)?.context.element_bytes() == size_of::<f32>();
        let (model, codebook) = (handoff.model.clone(), handoff.codebook.clone().map(Into::into));
        child.send(&Setup { model, ctx: handoff.ctx, f32, secret, codebook })?;
        let peer = cache.engine.connect(&child.receive::<String>()?)?;
        Ok(Self { cache, peer, child })
    }

    /// Leaves the decoder ready to go on from `prompt`. Exactly `further_pulls` must follow.
    pub fn stream(
        &mut self,
        prompt: &[u32],
        codec: &Codec,
        further_pulls: usize,
        decoder: &mut Decoder<'_>,
        progress: &dyn Fn(usize),
    ) -> Result<Stream> {
        let (ticket, mut shared) = (Ticket::random(), ClaimOptions::default());
        (shared.readers, shared.wait_for_offer) = (1 + further_pulls as u32, true);
        let claim = || self.peer.claim_with(ticket, &shared);
        let claims =
            (0..further_pulls).map(|_| claim()).collect::<kvferry_transfer::Result<_>>()?;
        let transfer = claim()?.pull(self.pull(codec))?;

        let (began, wall) = (Instant::now(), SystemTime::now());
        self.child.send(&Prompt { ticket: ticket.into(), tokens: prompt.into() })?;
        let mut landed = Vec::new();
        for layer in 0..self.cache.layers() {
            progress(layer);
            if layer + 1 < self.cache.layers() {
                transfer.wait_for_layer(layer as u32)?;
            } else {
                transfer.wait()?;
            }
            landed.push(began.elapsed().as_secs_f64());
            decoder.restore(layer, &self.cache.read(layer)?)?;
        }
        let ready: Vec<SystemTime> = self.child.receive()?;
        let layers = (0..).zip(ready).zip(landed).map(|((layer, ready), landed_s)| {
            let ready_s = ready.duration_since(wall).unwrap_or_default().as_secs_f64();
            LayerTimes { layer, ready_s, landed_s }
        });
        Ok(Stream { began, layers: layers.collect(), claims })
    }

    /// Moves the same cache once more, now that all of it is ready.
    pub fn pull_again(&self, stream: &mut Stream, codec: &Codec) -> Result<Receipt> {
        let claim = stream.claims.pop().expect("each further pull has a claim");
        Ok(claim.pull(self.pull(codec))?.wait()?)
    }

    pub fn restore_all(&self, decoder: &mut Decoder<'_>) -> Result<()> {
        (0..self.cache.layers()).try_for_each(|at| Ok(decoder.restore(at, &self.cache.read(at)?)?))
    }

    /// A prefill may take any time. If its process dies, the link closes.
    fn pull(&self, codec: &Codec) -> Pull {
        Pull::new(self.cache.pages()).codec(codec.clone()).timeout(Duration::MAX)
    }
}
