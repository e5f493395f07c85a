//! The sending side: it fills a pool for each client, and offers the pages of each request.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transfer::{Call, Capabilities, Engine, OfferOptions, Pages, Peer, Port, Release};

use super::access::PATIENCE;
use super::cache::Cache;
use super::error::{Error, Result};
use super::order::{self, MESSAGE_TIME, PURPOSE, Reply};
use super::rotation::{Rotation, Side, Stream};
use super::shape::Geometry;
use super::sweep::usable_bytes;
use super::{Access, Sweep, Transport};
use crate::host;

/// Serves sweeps, to one client after another.
pub struct Listener {
    port: Port,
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
    engine: Engine,
}

impl Listener {
    /// Listens on `HOST:PORT`. No client gets a pool larger than `max_pool_bytes`.
    pub fn bind(address: &str, access: Access, max_pool_bytes: u64) -> Result<Self> {
        let port =
            Port::open(access.config(Some(address)), PURPOSE).map_err(|error| match error {
                // The address is the only setting of a port that is the caller's.
                kvferry_transfer::Error::Invalid(_) if access.secret.is_none() => Error::Unguarded,
                other => other.into(),
            })?;
        Ok(Self { port, access, max_pool_bytes })
    }

    /// The address, with the port that the system picked in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Serves for ever, whatever clients do.
    pub fn serve(self, mut report: impl FnMut(Visit)) -> ! {
        loop {
            let call = self.port.next_call();
            let client = call.address();
            report(Visit { client, outcome: self.admit(call).and_then(Session::serve) });
        }
    }

    fn admit(&self, mut call: Call) -> Result<Session> {
        let session = order::receive(&mut call, MESSAGE_TIME).and_then(|it| self.prepare(it));
        let reply = match &session {
            Ok(session) => Reply::Ready { pages: session.pages, machine: host::describe() },
            Err(error) => Reply::Refused(error.to_string()),
        };
        let sent = order::send(&mut call, &reply);
        session.and_then(|session| sent.map(|()| session))
    }

    fn prepare(&self, sweep: Sweep) -> Result<Session> {
        let sizes = sweep.sizes()?;
        if sweep.transport == Transport::Ucx {
            Capabilities::probe().ucx?;
        }
        let pages = sizes.sender_pages(usable_bytes().min(self.max_pool_bytes))?;
        let cache =
            Cache::filled(sizes.geometry, pages, sweep.transport == Transport::Shm, sweep.gpu)?;
        let engine = cache.engine(self.access.config_for(&sweep))?;
        self.port.lend(&engine);
        Ok(Session { sweep, geometry: sizes.geometry, pages, engine })
    }
}

impl Session {
    fn serve(self) -> Result<()> {
        let engine = &self.engine;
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
            let mut options = OfferOptions::default();
            options.push_to = Some(client.clone());
            let offer = engine.offer_with(stream.ticket(index), [pages], &options)?;
            if offer.wait() != Release::Delivered {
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
        let (mut endless, mut greedy) = (modest.clone(), modest.clone());
        (endless.repeat, greedy.pool_mib) = (u32::MAX, 9);
        for (message, reason) in [
            (None, "unreadable"),
            (Some(endless), "1 to 1000000 requests"),
            (Some(greedy), "only 8 MiB"),
        ] {
            let call = &mut order::dial(&Access::default(), &address).unwrap();
            match message {
                Some(sweep) => order::send(call, &sweep).unwrap(),
                None => order::send(call, &"hello").unwrap(),
            }
            let reply = order::receive(call, PATIENCE).unwrap();
            assert!(matches!(&reply, Reply::Refused(why) if why.contains(reason)), "{reply:?}");
            assert!(ended.recv().unwrap().is_err());
        }
        let result = run(&modest, Sender::Listener(address), Access::default(), &|_| ()).unwrap();
        assert_eq!(result.rows.len(), 5);
        ended.recv().unwrap().unwrap();
    }
}
