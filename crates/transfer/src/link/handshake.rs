//! What both sides of a handshake do: compare layouts, agree on features and choose transports.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read},
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use super::{
    Identity, Negotiator, Path, RemoteEngine, Stream, Version,
    frames::{Hello, Tail, Verdict, common_capabilities, encode_capabilities, violation},
    greeting::Role,
    socket,
    timed::Timed,
};
use crate::{
    Cause, Layout, Ucx,
    config::{MAX_DURATION, MIN_LEASE},
    layout::Route,
    os::{self, clock},
    protocol::{Features, LinkParameters},
    sync::{Mutex, Watch},
};

/// Warming opens a lane's windows and buffers. It stops early on a slow link.
const WARM_CHUNK: usize = 256 << 10;
const WARM_CHUNKS: usize = 8;
const WARM_TIME: Duration = Duration::from_millis(3);
const PINGS: usize = 4;

/// A link that is ready for requests.
pub(crate) struct Established<R> {
    pub peer_id: u128,
    pub address: SocketAddr,
    pub peer_clock_origin: u64,
    /// All but `reads` and `directory`, which follow from the reader.
    pub terms: LinkParameters,
    pub reader: Option<R>,
    pub control: Stream,
    /// Bytes of frames that were taken from the control connection already.
    pub control_received: u64,
    /// The express lane, then the bulk lanes. None when each peer reads the other's memory.
    pub lanes: Vec<NewLane>,
    pub(super) needs_lanes: bool,
    /// Known to both peers; ties the lanes to the link.
    pub token: u128,
    /// On the dialling side of a link with failover.
    pub redial: Option<Redial>,
}

pub(crate) struct NewLane {
    pub stream: Stream,
    /// Which of the peer's addresses it goes to, on the dialling side.
    pub address: usize,
}

/// What an engine's concurrent handshakes share.
#[derive(Debug, Default)]
pub(crate) struct Handshakes {
    /// Hands each accepted lane to the thread that is setting up its link.
    pub(super) awaiting_lanes: Mutex<HashMap<u128, mpsc::Sender<(u32, Stream)>>>,
    /// The peers with which transports are being attached.
    attaching: Watch<HashSet<u128>>,
}

/// While this lives, no other handshake with the same peer attaches transports.
pub(super) struct AttachGuard<'a>(&'a Handshakes, u128);

impl Drop for AttachGuard<'_> {
    fn drop(&mut self) {
        self.0.attaching.update(|peers| peers.remove(&self.1));
    }
}

/// One side of one control connection's handshake.
pub(super) struct Handshake<'a, N> {
    pub us: &'a Identity,
    pub transports: &'a N,
    pub others: &'a Handshakes,
    pub control: Timed,
    pub role: Role,
    pub version: Version,
    pub token: u128,
    /// Whether this side could fail over. A dialler can only if it knows several addresses.
    pub failover: bool,
}

impl<'a, N: Negotiator> Handshake<'a, N> {
    fn features(&self) -> Features {
        let (failover, codebook) = (self.failover, self.codebook_id().is_some());
        Features { layer_checks: true, pings: true, failover, xxh3: true, codebook }
    }

    fn codebook_id(&self) -> Option<&str> {
        self.us.config.codebook.as_ref().map(|codebook| codebook.id())
    }

    fn layout(&self) -> Arc<Layout> {
        if self.version == Version::One {
            return Arc::new(self.us.layout.for_version_1());
        }
        self.us.layout.clone()
    }

    fn is_loopback(&self) -> bool {
        socket::stays_on_host(&self.control.stream.socket)
    }

    /// The path as a version 1 peer is told of it. If it knew that we share its clock, it would call
    /// a quick pull a success without asking us, which is wrong when a lease has run out meanwhile.
    fn path_for_version_1(&self) -> Path {
        Path { same_host: false, loopback: self.is_loopback() }
    }

    pub fn hello(&self) -> Hello {
        let (Identity { id, config, clock_identity, .. }, layout) = (self.us, self.layout());
        let (clock_identity, rest) = match self.version {
            Version::One => {
                let adverts = self.transports.advertise(Version::One, self.path_for_version_1());
                (String::new(), Tail(adverts.bytes))
            }
            Version::Two => {
                (clock_identity.clone(), encode_capabilities(self.features(), self.codebook_id()))
            }
        };
        Hello {
            id: *id,
            model: layout.model.clone(),
            dtype: layout.dtype.clone(),
            regions: layout.regions.clone(),
            lease: clock::nanos(config.lease),
            clock_identity,
            clock_origin: clock::origin(),
            rest,
        }
    }

    /// Within a handshake the dialler attaches first. Between the handshakes of two engines, one of
    /// them keeps order: take this before the step that lets the dialler begin.
    pub fn lock_attaching(&self, peer: u128) -> io::Result<Option<AttachGuard<'a>>> {
        let lower = self.us.id < peer || (self.us.id == peer && self.role == Role::Dialler);
        if !(self.transports.attaches_in_turn() && (lower || self.version == Version::One)) {
            return Ok(None);
        }
        let timeout = self.us.config.connect_timeout;
        let taken = self.others.attaching.wait(timeout, |peers| peers.insert(peer).then_some(()));
        taken.ok_or_else(|| Cause::Silent.io_error(" in another handshake with it"))?;
        Ok(Some(AttachGuard(self.others, peer)))
    }

    /// Checks the peer's hello, and agrees with it on who reads whose memory.
    pub fn negotiate(
        mut self,
        theirs: Hello,
        turn: Option<AttachGuard<'_>>,
    ) -> io::Result<Established<N::Reader>> {
        let (us, own_layout) = (self.us, self.layout());
        let layout = Layout::from_geometry(theirs.model, theirs.dtype, theirs.regions);
        let layout = layout.map_err(|error| violation(format!("an invalid layout: {error}")))?;
        let layout = if layout == *own_layout { own_layout.clone() } else { Arc::new(layout) };
        let (outbound, inbound) = Route::between(&own_layout, &layout).map_err(io::Error::other)?;
        if !(MIN_LEASE..=MAX_DURATION).contains(&Duration::from_nanos(theirs.lease)) {
            return Err(violation("a lease that is out of range"));
        }
        let features = match self.version {
            Version::One => Features::default(),
            Version::Two => common_capabilities(self.features(), self.codebook_id(), &theirs.rest)?,
        };

        let kernels = [&us.clock_identity, &theirs.clock_identity].map(|it| it.lines().next());
        let same_host = kernels[0].is_some() && kernels[0] == kernels[1];
        let same_clock = same_host && us.clock_identity == theirs.clock_identity;
        let path = Path { same_host, loopback: self.is_loopback() };
        self.control.restart_clock();
        let (adverts, open_pools) = self.exchange_adverts(theirs.rest, path)?;
        let peer = RemoteEngine { id: theirs.id, layout: &layout, path, link_token: self.token };
        let (reader, [ours, heard]) = self.attach(&adverts, &peer)?;
        drop(turn);
        if heard.reads && !open_pools {
            return Err(violation("a claim to read memory that was not opened to it"));
        }
        let round_trip = round_trip(&mut self.control, self.role)?;

        let terms = LinkParameters {
            outbound: Arc::new(outbound),
            inbound: Arc::new(inbound),
            peer_lease: theirs.lease,
            features,
            reads: None,
            directory: None,
            peer_reads: heard.reads,
            one_way: (!same_clock).then_some(clock::nanos(round_trip) / 2),
        };
        Ok(Established {
            peer_id: theirs.id,
            address: self.control.stream.socket.peer_addr()?,
            peer_clock_origin: theirs.clock_origin,
            terms,
            reader,
            control: self.control.stream,
            control_received: 0,
            lanes: Vec::new(),
            needs_lanes: [ours, heard].iter().any(|it| !it.reads || it.rest.0.first() == Some(&1)),
            token: self.token,
            redial: None,
        })
    }

    /// The peer's adverts, and whether ours opened our pools. Since version 2 they follow the hellos,
    /// so that only a peer on this host learns addresses within this process.
    fn exchange_adverts(&mut self, in_hello: Tail, path: Path) -> io::Result<(Vec<u8>, bool)> {
        if self.version == Version::One {
            let ours = self.transports.advertise(Version::One, self.path_for_version_1());
            return Ok((in_hello.0, ours.open_pools));
        }
        let ours = self.transports.advertise(self.version, path);
        let heard = (self.role == Role::Dialler).then(|| self.control.receive()).transpose()?;
        self.control.send(&Tail(ours.bytes))?;
        let Tail(theirs) = heard.map_or_else(|| self.control.receive(), Ok)?;
        Ok((theirs, ours.open_pools))
    }

    /// Our reader, our verdict and the peer's.
    fn attach(
        &mut self,
        adverts: &[u8],
        peer: &RemoteEngine<'_>,
    ) -> io::Result<(Option<N::Reader>, [Verdict; 2])> {
        self.control.restart_clock();
        let heard = (self.role == Role::Acceptor).then(|| self.control.receive()).transpose()?;
        let reader = self.transports.attach(self.version, adverts, peer)?;
        // Between network namespaces a program cannot tell that it will get a one-sided transport,
        // and may ask for a codec, which needs lanes.
        let for_codecs =
            peer.path.same_host && !peer.path.loopback && self.us.config.ucx != Ucx::Always;
        let rest = Vec::from_iter((self.version != Version::One).then_some(for_codecs.into()));
        let ours = Verdict { reads: reader.is_some(), rest: Tail(rest) };
        self.control.restart_clock();
        self.control.send(&ours)?;
        Ok((reader, [ours, heard.map_or_else(|| self.control.receive(), Ok)?]))
    }
}

/// Bounces a byte back and forth, which lets both sides time a round trip.
fn round_trip(control: &mut Timed, role: Role) -> io::Result<Duration> {
    if role == Role::Acceptor {
        control.receive_bytes::<1>()?;
    }
    let mut shortest = Duration::MAX;
    for _ in 0..PINGS {
        let sent = Instant::now();
        control.send_bytes(&[0])?;
        control.receive_bytes::<1>()?;
        shortest = shortest.min(sent.elapsed());
    }
    if role == Role::Dialler {
        control.send_bytes(&[0])?;
    }
    Ok(shortest)
}

/// Sends filler each way. A chunk's first byte says whether another follows.
pub(super) fn warm(mut lane: Timed, role: Role) -> io::Result<Stream> {
    let mut chunk = os::zeroed(WARM_CHUNK)?;
    for speaker in [Role::Acceptor, Role::Dialler] {
        let began = Instant::now();
        for index in 1..=WARM_CHUNKS {
            if speaker == role {
                chunk[0] = u8::from(index < WARM_CHUNKS && began.elapsed() < WARM_TIME);
                lane.send_bytes(&chunk)?;
            } else {
                lane.read_exact(&mut chunk)?;
            }
            if chunk[0] == 0 {
                break;
            }
        }
    }
    Ok(lane.stream)
}

/// A peer's addresses, and what it takes to add connections to the link with it.
#[derive(Debug)]
pub(crate) struct Redial {
    pub addresses: Vec<String>,
    /// Which of them did not answer at first.
    pub unreachable: Vec<bool>,
    /// Which of them the first control connection went to.
    pub control_address: usize,
    pub(super) token: u128,
}
