//! The decode side: it asks for a prompt and takes each layer as it lands.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use kvferry_host::child::Child;
use kvferry_results::handoff::LayerTimes;
use kvferry_transfer::{
    Claim, ClaimOptions, Codebook, Codec, Offer, Peer, Pull, Receipt, Ticket, Transfer,
};

use super::Handoff;
use super::cache::Cache;
use super::prefill::{self, Prompt, Setup};
use crate::Result;
use crate::runner::{Decoder, Kind, Runner};

pub(super) struct Receiver<'a> {
    cache: Cache,
    peer: Peer,
    sender: Sender<'a>,
}

enum Sender<'a> {
    Process(Child),
    /// A second copy of the weights might not fit on the GPU, so only the engines are two.
    Here(&'a dyn Runner, Cache),
}

/// A prompt whose cache has arrived.
pub(super) struct Stream {
    pub began: Instant,
    pub layers: Vec<LayerTimes>,
    /// They keep the offer for further pulls.
    claims: Vec<Claim>,
    _offer: Option<Offer>,
}

impl<'a> Receiver<'a> {
    pub fn start(
        handoff: &Handoff,
        runner: &'a dyn Runner,
        codebook: Option<Codebook>,
        prefill: Option<Command>,
    ) -> Result<Self> {
        let (secret, model, ctx) = (Ticket::random().to_string(), runner.describe(), handoff.ctx);
        let cache = Cache::new(runner.cache_parts()?, ctx, &secret, codebook.clone())?;
        let (address, sender) = match prefill.filter(|_| model.runner == Kind::Native) {
            Some(command) => {
                let (mut child, codebook) =
                    (Child::start(command)?, handoff.codebook.clone().map(Into::into));
                let (f32, model) = (model.precision == "f32", model.name.clone());
                child.send(&Setup { model, ctx, f32, secret, codebook })?;
                (child.receive()?, Sender::Process(child))
            }
            None => {
                let theirs = Cache::new(cache.parts.clone(), ctx, &secret, codebook)?;
                (theirs.engine.local_addr().to_string(), Sender::Here(runner, theirs))
            }
        };
        Ok(Self { peer: cache.engine.connect(&address)?, cache, sender })
    }

    /// Leaves the decoder ready to go on from `prompt`. Exactly `further_pulls` must follow.
    pub fn stream(
        &mut self,
        prompt: &[u32],
        codec: &Codec,
        further_pulls: usize,
        decoder: &mut dyn Decoder,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Stream> {
        let (ticket, mut shared) = (Ticket::random(), ClaimOptions::default());
        (shared.readers, shared.wait_for_offer) = (1 + further_pulls as u32, true);
        let claim = || self.peer.claim_with(ticket, &shared);
        let claims =
            (0..further_pulls).map(|_| claim()).collect::<kvferry_transfer::Result<_>>()?;
        let transfer = claim()?.pull(self.pull(codec))?;

        let prompt = Prompt { ticket: ticket.into(), tokens: prompt.into() };
        let (began, wall, mut ready, mut offer) =
            (Instant::now(), SystemTime::now(), Vec::new(), None);
        let mut receive = || receive(&self.cache, &transfer, began, decoder, progress);
        let landed = match &mut self.sender {
            Sender::Process(child) => {
                child.send(&prompt)?;
                let landed = receive()?;
                ready = child.receive()?;
                landed
            }
            Sender::Here(runner, cache) => std::thread::scope(|scope| {
                let receiving = scope.spawn(receive);
                let offered = prefill::offer(*runner, cache, &prompt, &mut |done| {
                    (ready, offer) = (done.0, Some(done.1));
                    Ok(())
                });
                offered.inspect_err(|_| transfer.cancel())?;
                receiving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?,
        };
        let layers = ready.into_iter().zip(landed).map(|(ready, (layer, landed_s))| {
            let ready_s = ready.duration_since(wall).unwrap_or_default().as_secs_f64();
            LayerTimes { layer: layer.into(), ready_s, landed_s }
        });
        Ok(Stream { began, layers: layers.collect(), claims, _offer: offer })
    }

    /// Moves the same cache once more, now that all of it is ready.
    pub fn pull_again(&self, stream: &mut Stream, codec: &Codec) -> Result<Receipt> {
        let claim = stream.claims.pop().expect("each further pull has a claim");
        Ok(claim.pull(self.pull(codec))?.wait()?)
    }

    pub fn restore_all(&self, decoder: &mut dyn Decoder) -> Result<()> {
        (0..self.cache.parts.len()).try_for_each(|at| decoder.restore(at, &self.cache.read(at)?))
    }

    /// A prefill may take any time. If its process dies, the link closes.
    fn pull(&self, codec: &Codec) -> Pull {
        Pull::new(self.cache.pages()).codec(codec.clone()).timeout(Duration::MAX)
    }
}

/// Hands each part to the decoder. Returns each layer with the seconds after which it landed.
fn receive(
    cache: &Cache,
    transfer: &Transfer,
    began: Instant,
    decoder: &mut dyn Decoder,
    progress: &dyn Fn(usize),
) -> Result<Vec<(u32, f64)>> {
    let mut landed = Vec::new();
    for (part, own) in cache.parts.iter().enumerate() {
        progress(part);
        if part + 1 < cache.parts.len() {
            transfer.wait_for_layer(own.layer as u32)?;
        } else {
            transfer.wait()?;
        }
        landed.extend(cache.layer_ended_by(part).map(|it| (it, began.elapsed().as_secs_f64())));
        decoder.restore(part, &cache.read(part)?)?;
    }
    Ok(landed)
}
