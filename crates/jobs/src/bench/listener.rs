//! The sending side: it fills a pool for each client, and offers the pages of each request.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transfer::{Capabilities, Engine, Notice, Pages, Peer, Release};

use super::access::PATIENCE;
use super::cache::Cache;
use super::desk::{self, Desk, MESSAGE_TIME, Reply};
use super::error::{Error, Result};
use super::rotation::{Rotation, Side, Stream};
use super::shape::Geometry;
use super::sweep::usable_bytes;
use super::{Access, Sweep, Transport};
use crate::host;

/// Serves sweeps, to one client after another.
pub struct Listener {
    desk: Desk,
    address: SocketAddr,
    access: Access,
    max_pool_bytes: u64,
}

/// How one client's visit ended.
#[derive(Debug)]
pub struct Visit {
    /// Where it came from.
    pub client: SocketAddr,
    /// Whether it got all of its sweep.
    pub outcome: Result<()>,
}

/// A sweep that was accepted, and its pool.
struct Session {
    sweep: Sweep,
    geometry: Geometry,
    pages: u32,
    cache: Cache,
}

impl Listener {
    /// Listens on `HOST:PORT`. No client gets a pool larger than `max_pool_bytes`.
    pub fn bind(address: &str, access: Access, max_pool_bytes: u64) -> Result<Self> {
        let desk = Desk::open(access.config(Some(address))).map_err(|error| match error {
            // The address is the only setting of a desk that is the caller's.
            Error::Engine(kvferry_transfer::Error::Invalid(_)) if access.secret.is_none() => {
                Error::Unguarded
            }
            other => other,
        })?;
        Ok(Self { address: desk.engine.local_addr(), desk, access, max_pool_bytes })
    }

    /// The address, with the port that the system picked in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves for ever, whatever clients do. It returns only if it loses its port.
    pub fn serve(mut self, mut report: impl FnMut(Visit)) -> Result<()> {
        let address = self.address.to_string();
        loop {
            let Some(notice) = self.desk.engine.next_notice(Duration::from_secs(3600)) else {
                continue;
            };
            let client = notice.peer.address();
            let outcome = match self.admit(&notice) {
                Ok(session) => {
                    drop(self.desk);
                    let outcome = session.serve(&self.access, &address);
                    self.desk = Desk::open(self.access.config(Some(&address)))?;
                    outcome
                }
                Err(error) => {
                    notice.peer.close();
                    Err(error)
                }
            };
            report(Visit { client, outcome });
        }
    }

    fn admit(&self, notice: &Notice) -> Result<Session> {
        let session = self.desk.read(notice).and_then(|sweep| self.prepare(sweep));
        let reply = match &session {
            Ok(session) => Reply::Ready { pages: session.pages, machine: host::describe() },
            Err(error) => Reply::Refused(error.to_string()),
        };
        let sent = self.desk.send(&notice.peer, &reply);
        // A refused client is not waited for: that would drop the next one's notice.
        let session = session?;
        sent.and_then(|()| desk::next_notice(&self.desk.engine, &notice.peer, MESSAGE_TIME))?;
        Ok(session)
    }

    fn prepare(&self, sweep: Sweep) -> Result<Session> {
        let sizes = sweep.sizes()?;
        if sweep.transport == Transport::Ucx {
            Capabilities::probe().ucx?;
        }
        let pages = sizes.sender_pages(usable_bytes().min(self.max_pool_bytes))?;
        let cache =
            Cache::filled(sizes.geometry, pages, sweep.transport == Transport::Shm, sweep.gpu)?;
        Ok(Session { sweep, geometry: sizes.geometry, pages, cache })
    }
}

impl Session {
    fn serve(self, access: &Access, address: &str) -> Result<()> {
        let engine = &self.cache.engine(access.config_for(&self.sweep, Some(address)))?;
        let client = &poll(MESSAGE_TIME, || engine.peers().pop())
            .ok_or(Error::OtherSide("ordered a sweep and did not come for it"))?;
        thread::scope(|scope| {
            if let Some(tokens) = self.sweep.beside {
                // It ends when the link closes. The client reports a failure before then.
                let (session, endless) = (&self, std::iter::repeat(tokens));
                scope.spawn(move || session.offer(engine, client, Stream::Beside, endless));
            }
            let outcome = self.offer(engine, client, Stream::Timed, self.sweep.requests());
            if outcome.is_ok() {
                // The last confirmation may still be on its way, so the client hangs up first.
                poll(PATIENCE, || (!client.is_connected()).then_some(()));
            }
            client.close();
            outcome
        })
    }

    /// Offers each request as soon as the one before it is delivered.
    fn offer(
        &self,
        engine: &Engine,
        client: &Peer,
        stream: Stream,
        requests: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let mut rotation = Rotation::new(0..self.pages, self.sweep.placement, Side::Sender);
        for (index, tokens) in (0..).zip(requests) {
            let ids = rotation.take(self.geometry.pages_for(tokens));
            let pages = Pages::new(ids).tokens(0..tokens);
            if desk::push(engine, client, stream.ticket(index), pages)?.wait() != Release::Delivered
            {
                return Err(Error::OtherSide("left before the end of its sweep"));
            }
        }
        Ok(())
    }
}

/// The engine has no call that waits for a peer to come or go.
fn poll<T>(patience: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match look() {
            None if began.elapsed() < patience => thread::sleep(Duration::from_millis(1)),
            seen => return seen,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::bench::{DEFAULT_SHAPE, Sender, run};

    #[test]
    fn clients_that_send_nonsense_or_ask_too_much_are_refused_and_the_next_is_served() {
        let listener = Listener::bind("127.0.0.1:0", Access::default(), 8 * host::MIB).unwrap();
        let address = listener.address().to_string();
        let (visits, ended) = mpsc::channel();
        thread::spawn(move || listener.serve(|visit| visits.send(visit.outcome).unwrap()));

        let mut modest = Sweep::new(DEFAULT_SHAPE, Transport::Tcp);
        (modest.tokens, modest.pool_mib) = (vec![16], 4);
        let with = |field: &str, value: u32| {
            let mut sweep = serde_json::to_value(&modest).unwrap();
            sweep[field] = value.into();
            sweep
        };
        for (message, reason) in [
            (serde_json::json!("hello"), "unreadable"),
            (with("repeat", u32::MAX), "1 to 1000000 requests"),
            (with("pool_mib", 9), "only 8 MiB"),
        ] {
            let client = Desk::open(Access::default().config(None)).unwrap();
            let peer = desk::connect(&client.engine, &address).unwrap();
            client.send(&peer, &message).unwrap();
            let notice = desk::next_notice(&client.engine, &peer, PATIENCE).unwrap();
            let reply = client.read(&notice).unwrap();
            assert!(matches!(&reply, Reply::Refused(why) if why.contains(reason)), "{reply:?}");
            drop(client);
            assert!(ended.recv().unwrap().is_err());
        }
        let result = run(&modest, Sender::Listener(address), Access::default(), &|_| ()).unwrap();
        assert_eq!(result.rows.len(), 5);
        ended.recv().unwrap().unwrap();
    }
}
