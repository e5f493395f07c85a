//! Where the two sides agree on a sweep: an engine with one page for each direction.
//!
//! Being an engine, it has the engine's secret, TLS and limits, and no protocol of its own. The
//! client sends a [`Sweep`](super::Sweep), reads a [`Reply`], and says that it has. The listener then
//! closes its desk and starts the engine that is timed on the same port, so that one open port, or
//! one tunnel, is enough.

use std::thread;
use std::time::{Duration, Instant};

use kvferry_transfer::{
    Config, Engine, Error as EngineError, Layout, Notice, Offer, OfferOptions, Pages, Peer, Pool,
    Pull, Region, Release, Ticket,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// Room for a sweep with the most sizes.
const MESSAGE_BYTES: usize = 64 << 10;
const OUTBOX: u32 = 0;
const INBOX: u32 = 1;
/// Covers the messages, the pattern and the order of pages. Peers must agree on it.
const VERSION: &str = "version 1 of the sweep";
/// How long a message may take.
pub(super) const MESSAGE_TIME: Duration = Duration::from_secs(10);
/// How long a port may stay closed, or busy, while one engine gives way to the next.
const CHANGEOVER: Duration = Duration::from_secs(3);

/// The listener's answer to a sweep.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Ready { pages: u32, machine: String },
    Refused(String),
}

pub(super) struct Desk {
    pub engine: Engine,
    pool: Pool,
}

impl Desk {
    pub fn open(mut config: Config) -> Result<Self> {
        (config.threads, config.connections, config.lease) = (1, 1, MESSAGE_TIME);
        let region = Region::new(0, "messages", MESSAGE_BYTES).pages(2, MESSAGE_BYTES);
        let layout = Layout::new("kvferry bench: the desk", VERSION, [region])?;
        let pool = Pool::private(layout.pool_bytes(0))?;
        Ok(Self { engine: Engine::new(config, layout, [pool.clone()])?, pool })
    }

    /// Returns once the peer has read the message.
    pub fn send(&self, to: &Peer, message: &impl Serialize) -> Result<()> {
        let mut page = serde_json::to_vec(message).expect("messages have no maps");
        page.resize(MESSAGE_BYTES, b' ');
        self.pool.write(OUTBOX as usize * MESSAGE_BYTES, &page)?;
        match self.announce(to)?.wait_timeout(MESSAGE_TIME) {
            Some(Release::Delivered) => Ok(()),
            _ => Err(Error::OtherSide("took no message; it may be busy with another client")),
        }
    }

    pub fn read<T: DeserializeOwned>(&self, notice: &Notice) -> Result<T> {
        let pull = Pull::new([Pages::new([INBOX])]).timeout(MESSAGE_TIME);
        notice.peer.pull(notice.ticket, pull)?.wait()?;
        let mut page = vec![0; MESSAGE_BYTES];
        self.pool.read(INBOX as usize * MESSAGE_BYTES, &mut page)?;
        serde_json::from_slice(&page).map_err(|_| Error::OtherSide("sent an unreadable message"))
    }

    /// Tells the listener that its reply has arrived, and waits until it closes its desk.
    pub fn leave(self, listener: &Peer) -> Result<()> {
        self.announce(listener)?.wait_timeout(MESSAGE_TIME);
        Ok(())
    }

    fn announce(&self, to: &Peer) -> Result<Offer> {
        push(&self.engine, to, Ticket::random(), Pages::new([OUTBOX]))
    }
}

/// Offers pages to one peer, and tells it so.
pub(super) fn push(engine: &Engine, to: &Peer, ticket: Ticket, pages: Pages) -> Result<Offer> {
    let mut options = OfferOptions::default();
    options.push_to = Some(to.clone());
    Ok(engine.offer_with(ticket, [pages], &options)?)
}

/// The next notice from one peer. Those of others are dropped.
pub(super) fn next_notice(engine: &Engine, from: &Peer, patience: Duration) -> Result<Notice> {
    let began = Instant::now();
    while began.elapsed() < patience {
        match engine.next_notice(Duration::from_millis(100)) {
            Some(notice) if notice.peer.id() == from.id() => return Ok(notice),
            _ if !from.is_connected() => return Err(Error::OtherSide("has gone")),
            _ => {}
        }
    }
    Err(Error::OtherSide("has stopped answering"))
}

/// Connects to a listener's port, allowing for a changeover.
pub(super) fn connect(engine: &Engine, address: &str) -> Result<Peer> {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        let passing = match engine.connect(address) {
            Err(EngineError::Mismatch { field, .. }) if field == "model" => {
                Error::Busy(address.into())
            }
            Err(error) if found_port_closed(&error) => error.into(),
            settled => return Ok(settled?),
        };
        if began.elapsed() + pause > CHANGEOVER {
            return Err(passing);
        }
        thread::sleep(pause);
        pause *= 2;
    }
}

fn found_port_closed(error: &EngineError) -> bool {
    let EngineError::Connect { cause, .. } = error else { return false };
    ["Connection refused", "Connection reset"].iter().any(|words| cause.contains(words))
}
