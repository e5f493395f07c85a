//! The sending side: it fills a pool for each client, and offers the pages of each request.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use kvferry_codecs::calibrated::Synthetic;
use kvferry_transfer::{
    Capabilities, Codebook, CompletionQueue, Engine, Notice, OfferOptions, Outcome, Peer, Release,
};

use super::access::TIMEOUT;
use super::cache::Cache;
use super::error::{Error, Result};
use super::messenger::{MESSAGE_TIME, Messenger};
use super::order::{Order, Reply};
use super::port::Port;
use super::rotation::{Rotation, Side, Stream};
use super::sizes::usable_bytes;
use super::{Access, Transport, calibrated};
use kvferry_host as host;

/// A stream offers no further ahead once its open offers list this many pages.
const MAX_OPEN_PAGES: usize = 1 << 18;

/// Serves sweeps, to one client after another.
pub struct Listener {
    port: Port,
    messenger: Messenger,
    access: Access,
    max_pool_bytes: u64,
    codebook: Option<Codebook>,
}

/// How one client's visit ended.
#[derive(Debug)]
pub struct ClientOutcome {
    /// Where it came from.
    pub client: SocketAddr,
    /// Whether it got all of its sweep.
    pub outcome: Result<()>,
}

/// An order that was accepted.
struct Service {
    order: Order,
    cache: Cache,
    engine: Arc<Engine>,
}

impl Listener {
    /// Listens on `HOST:PORT`. No client gets a pool larger than `max_pool_bytes`. Those that want
    /// the calibrated codec must hold the same `codebook`.
    pub fn bind(
        address: &str,
        access: Access,
        max_pool_bytes: u64,
        codebook: Option<Codebook>,
    ) -> Result<Self> {
        let failed = |error| Error::Listen(address.into(), error);
        let addresses = Vec::from_iter(address.to_socket_addrs().map_err(failed)?);
        if !(access.allows_other_hosts() || addresses.iter().all(|it| it.ip().is_loopback())) {
            return Err(Error::Unguarded);
        }
        let messenger = Messenger::new(&access)?;
        let port =
            TcpListener::bind(&addresses[..]).and_then(|it| Port::open(it, &messenger.engine));
        Ok(Self { port: port.map_err(failed)?, messenger, access, max_pool_bytes, codebook })
    }

    /// The address, with the port that the system picked in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    /// Serves for ever, whatever clients do.
    pub fn serve(self, mut report: impl FnMut(ClientOutcome)) -> ! {
        loop {
            let notice = self.messenger.engine.next_notice(Duration::MAX);
            // A client that came while another was being served may have given up.
            let Some(notice) = notice.filter(|it| it.peer.is_connected()) else { continue };
            let service = self.admit(&notice);
            let outcome = service.as_ref().map_or(Ok(()), Service::serve);
            self.port.hand_to(&self.messenger.engine);
            report(ClientOutcome { client: notice.peer.address(), outcome: service.and(outcome) });
        }
    }

    fn admit(&self, notice: &Notice) -> Result<Service> {
        let service = self.messenger.read(notice).and_then(|order| self.prepare(order));
        let reply = match &service {
            Ok(it) => {
                Reply::Ready { pages: it.cache.extent.pages.clone(), machine: host::describe() }
            }
            Err(error) => Reply::Refused(error.to_string()),
        };
        let heard = self.messenger.send(&notice.peer, &reply).unwrap_or(false);
        let unheard = Error::OtherSide("asked for a sweep and then left");
        service.and_then(|service| if heard { Ok(service) } else { Err(unheard) })
    }

    fn prepare(&self, order: Order) -> Result<Service> {
        let (geometry, pages) = order.pool(usable_bytes().min(self.max_pool_bytes))?;
        if order.transport == Transport::Ucx {
            Capabilities::probe().ucx?;
        }
        let synthetic = match (&order.synthetic, &self.codebook) {
            (None, _) => None,
            (Some((id, spread)), Some(codebook)) if id == codebook.id() => {
                Some(Synthetic { codebook, spread: *spread })
            }
            (Some(_), held) => {
                let held = if held.is_some() { "another" } else { "no" };
                return Err(Error::Invalid(format!(
                    "the listener holds {held} codebook; start it with the same --codebook"
                )));
            }
        };
        let cache = Cache::new(&geometry, pages, order.transport == Transport::Shm, order.gpu)?;
        // The engine comes first, since it checks that the codebook fits the cache.
        let config = self.access.config_for(order.transport, synthetic.map(|it| it.codebook));
        let engine = Arc::new(cache.engine(config)?);
        cache.fill()?;
        synthetic.into_iter().try_for_each(|it| calibrated::fill(&cache, it, order.placement))?;
        self.port.hand_to(&engine);
        Ok(Service { order, cache, engine })
    }
}

impl Service {
    fn serve(&self) -> Result<()> {
        let links = &self.order.links;
        let all_came = || Some(self.engine.peers()).filter(|peers| peers.len() >= links.len());
        let clients = poll(MESSAGE_TIME * links.len() as u32, all_came)
            .ok_or(Error::OtherSide("asked for a sweep and then did not connect"))?;
        thread::scope(|scope| {
            if let Some(tokens) = self.order.beside {
                // It ends when the link closes. The client reports a failure before then.
                let (client, endless) = (&clients[0], std::iter::repeat(tokens));
                scope.spawn(move || self.offer(client, Stream::Beside, endless));
            }
            let start = |(link, (client, requests)): (u32, (_, &Vec<u32>))| {
                let requests = requests.clone().into_iter();
                scope.spawn(move || self.offer(client, Stream::Timed(link), requests))
            };
            let streams: Vec<_> = (0..).zip(clients.iter().zip(links)).map(start).collect();
            let outcome = streams.into_iter().try_for_each(|it| it.join().expect("none panics"));
            if outcome.is_ok() {
                // The last confirmation may still be on its way, so the client hangs up first.
                poll(TIMEOUT, || (!clients[0].is_connected()).then_some(()));
            }
            clients.iter().for_each(Peer::close);
            outcome
        })
    }

    /// Offers a further request whenever one is delivered.
    fn offer(&self, to: &Peer, stream: Stream, requests: impl Iterator<Item = u32>) -> Result<()> {
        let Cache { geometry, extent, .. } = &self.cache;
        let mut pages = Rotation::whole(&extent.pages, self.order.placement, Side::Sender(stream))
            .by_position(self.order.synthetic.is_some());
        let mut options = OfferOptions::default();
        options.push_to = Some(to.clone());
        let (queue, mut requests) = (CompletionQueue::new()?, (0..).zip(requests));
        let (mut open, mut open_pages) = (HashMap::new(), 0);
        loop {
            while open.len() < self.order.ahead
                && open_pages < MAX_OPEN_PAGES
                && let Some((index, tokens)) = requests.next()
            {
                let ids = pages.take(geometry, tokens);
                let lists = geometry.lists(tokens, &ids);
                let offer = self.engine.offer_with(stream.ticket(index), lists, &options)?;
                queue.watch_offer(&offer, index);
                let count = ids.iter().map(Vec::len).sum::<usize>();
                open.insert(index, (offer, count));
                open_pages += count;
            }
            if open.is_empty() {
                return Ok(());
            }
            for ended in queue.wait(Duration::from_secs(3600))? {
                if ended.outcome != Outcome::Offer(Release::Delivered) {
                    return Err(Error::OtherSide("left before the end of its sweep"));
                }
                open_pages -= open.remove(&ended.key).map_or(0, |it| it.1);
            }
        }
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
    use crate::bench::{DEFAULT_SHAPE, Sender, Sweep, run};

    #[test]
    fn clients_that_send_nonsense_or_ask_too_much_are_refused_and_the_next_is_served() {
        let listener =
            Listener::bind("127.0.0.1:0", Access::default(), 8 * host::MIB, None).unwrap();
        let address = listener.address().to_string();
        let (visits, ended) = mpsc::channel();
        thread::spawn(move || listener.serve(|visit| visits.send(visit.outcome).unwrap()));

        let mut modest = Sweep::new(DEFAULT_SHAPE, Transport::Tcp);
        (modest.tokens, modest.pool_mib) = (vec![16], 4);
        let order = Order::new(&modest, &modest.sizes(1).unwrap(), vec![vec![16]]);
        for (message, reason) in [
            (None, "unreadable"),
            (Some(Order { ahead: usize::MAX, ..order.clone() }), "limits"),
            (Some(Order { links: vec![vec![u32::MAX]], ..order.clone() }), "limits"),
            (Some(Order { pools: [vec![], vec![0]], ..order.clone() }), "limits"),
            (Some(Order { pools: [vec![7], vec![6]], ..order }), "only 8 MiB"),
        ] {
            let messenger = Messenger::new(&Access::default()).unwrap();
            let peer = messenger.dial(&address).unwrap();
            assert!(match message {
                Some(order) => messenger.send(&peer, &order).unwrap(),
                None => messenger.send(&peer, &"hello").unwrap(),
            });
            let reply = messenger.receive(&peer, TIMEOUT).unwrap();
            assert!(matches!(&reply, Reply::Refused(why) if why.contains(reason)), "{reply:?}");
            assert!(ended.recv().unwrap().is_err());
        }
        let result =
            run(&modest, vec![Sender::Listener(address)], Access::default(), &|_| ()).unwrap();
        assert_eq!(result.rows.len(), 5);
        ended.recv().unwrap().unwrap();
    }
}
