//! Carries an order and its reply, before either side has the engine that will be timed.
//!
//! A message is a push between two small engines, and so has their secret and TLS.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transfer::{
    Cause, Engine, Layout, Notice, OfferOptions, Pages, Peer, Pool, Pull, Region, Release, Ticket,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Access;
use super::error::{Error, Result};

/// How long a message may take.
pub(super) const MESSAGE_TIME: Duration = Duration::from_secs(10);
/// How long a listener may take to start, or to see that its last client has gone.
const CHANGEOVER: Duration = Duration::from_secs(3);
const MAX_BYTES: usize = 4 << 20;
/// A message takes as many tokens of this size as it needs, in one page.
const TOKEN_BYTES: usize = 16;
const OUTGOING: u32 = 0;
const INCOMING: u32 = 1;

pub(super) struct Messenger {
    pub engine: Arc<Engine>,
    pool: Pool,
}

impl Messenger {
    pub fn new(access: &Access) -> Result<Self> {
        let pages = Region::new(0, "messages", TOKEN_BYTES).pages(2, MAX_BYTES);
        let region = pages.tokens((MAX_BYTES / TOKEN_BYTES) as u32, TOKEN_BYTES);
        let layout = Layout::new("kvferry bench messages", "bytes", [region])?;
        let (pool, mut config) = (Pool::private(layout.pool_bytes(0))?, access.config());
        (config.threads, config.connections) = (1, 1);
        Ok(Self { engine: Arc::new(Engine::new(config, layout, [pool.clone()])?), pool })
    }

    /// Connects to a listener, allowing for a changeover.
    pub fn dial(&self, address: &str) -> Result<Peer> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
        loop {
            let passing = match self.engine.connect(address) {
                Ok(peer) => return Ok(peer),
                // The engine of another client's sweep has answered.
                Err(kvferry_transfer::Error::Mismatch { field, .. }) if field == "model" => {
                    Error::Busy(address.into())
                }
                Err(error) if found_port_closed(&error) => error.into(),
                Err(error) => return Err(error.into()),
            };
            if began.elapsed() + pause > CHANGEOVER {
                return Err(passing);
            }
            thread::sleep(pause);
            pause *= 2;
        }
    }

    /// False if the peer does not take it.
    pub fn send(&self, to: &Peer, message: &impl Serialize) -> Result<bool> {
        let bytes = postcard::to_stdvec(message).expect("every list in a message knows its length");
        self.pool.write(0, &bytes)?;
        let mut options = OfferOptions::default();
        options.push_to = Some(to.clone());
        let pages = Pages::new([OUTGOING]).tokens(0..bytes.len().div_ceil(TOKEN_BYTES) as u32);
        let offer = self.engine.offer_with(Ticket::random(), [pages], &options)?;
        Ok(offer.wait_timeout(MESSAGE_TIME) == Some(Release::Delivered))
    }

    /// The next message of this peer.
    pub fn receive<T: DeserializeOwned>(&self, from: &Peer, patience: Duration) -> Result<T> {
        let began = Instant::now();
        while from.is_connected() && began.elapsed() < patience {
            if let Some(notice) = self.engine.next_notice(Duration::from_millis(100)) {
                return self.read(&notice);
            }
        }
        Err(Error::OtherSide(if from.is_connected() {
            "has stopped answering"
        } else {
            "has gone"
        }))
    }

    pub fn read<T: DeserializeOwned>(
        &self,
        Notice { peer, ticket, tokens, .. }: &Notice,
    ) -> Result<T> {
        let pages = tokens.first().map(|it| Pages::new([INCOMING]).tokens(0..it.1.end));
        let receipt = peer.pull(*ticket, Pull::new(pages).timeout(MESSAGE_TIME))?.wait()?;
        let mut bytes = vec![0; receipt.bytes as usize];
        self.pool.read(MAX_BYTES, &mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|_| Error::OtherSide("sent an unreadable message"))
    }
}

fn found_port_closed(error: &kvferry_transfer::Error) -> bool {
    error.root_cause() == Cause::Os(std::io::ErrorKind::ConnectionRefused)
}
