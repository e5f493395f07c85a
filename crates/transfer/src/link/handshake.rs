//! What both sides of a handshake do: compare layouts, agree on terms and choose transports.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read},
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use super::{
    Advert, EngineContext, Negotiator, Path, RemoteEngine, Stream,
    frames::{Hello, Verdict},
    greeting::Role,
    socket,
    timed::Timed,
};
use crate::{
    Cause, Error, Layout,
    config::{MAX_DURATION, MIN_LEASE},
    layout::Route,
    os::{self, clock},
    protocol::{LinkParameters, violation},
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
    pub leaves_host: bool,
    /// Whether payload on the lanes is encrypted.
    pub encrypted: bool,
    /// All but `reads` and `directory`, which follow from the reader.
    pub terms: LinkParameters,
    pub reader: Option<R>,
    pub control: Stream,
    /// Bytes of frames that were taken from the control connection already.
    pub control_received: u64,
    /// The express lane, then the bulk lanes. None when each peer reads the other's memory.
    pub lanes: Vec<NewLane>,
    /// Both readers carry slices, and so there are no lanes.
    pub reader_carries_slices: bool,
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
    pub us: &'a EngineContext,
    pub transports: &'a N,
    pub others: &'a Handshakes,
    pub control: Timed,
    pub role: Role,
    pub token: u128,
    /// See [`Hello::failover`].
    pub failover: bool,
}

impl<'a, N: Negotiator> Handshake<'a, N> {
    fn codebook_id(&self) -> Option<&str> {
        self.us.config.codebook.as_ref().map(|codebook| codebook.id())
    }

    pub fn hello(&self) -> Hello {
        let EngineContext { id, config, layout, clock_identity, .. } = self.us;
        Hello {
            id: *id,
            model: layout.model.clone(),
            dtype: layout.dtype.clone(),
            regions: layout.regions.clone(),
            lease: clock::nanos(config.lease),
            clock_identity: clock_identity.clone(),
            clock_origin: clock::origin(),
            failover: self.failover,
            codebook: self.codebook_id().map(Into::into),
        }
    }

    /// Within a handshake the dialler attaches first. Between the handshakes of two engines, one of
    /// them keeps order: take this before the step that lets the dialler begin.
    pub fn lock_attaching(&self, peer: u128) -> io::Result<Option<AttachGuard<'a>>> {
        let lower = self.us.id < peer || (self.us.id == peer && self.role == Role::Dialler);
        if !(self.transports.attaches_in_turn() && lower) {
            return Ok(None);
        }
        let timeout = self.us.config.connect_timeout;
        let taken = self.others.attaching.wait(timeout, |peers| peers.insert(peer).then_some(()));
        taken.ok_or_else(|| Cause::Silent.io_error("no answer in another handshake with it"))?;
        Ok(Some(AttachGuard(self.others, peer)))
    }

    /// Checks the peer's hello, and agrees with it on who reads whose memory.
    pub fn negotiate(
        mut self,
        theirs: Hello,
        turn: Option<AttachGuard<'_>>,
    ) -> io::Result<Established<N::Reader>> {
        let (us, own_layout) = (self.us, &self.us.layout);
        let layout = Layout::from_geometry(theirs.model, theirs.dtype, theirs.regions);
        let layout = layout.map_err(|error| violation(format!("an invalid layout: {error}")))?;
        let layout = if layout == **own_layout { own_layout.clone() } else { Arc::new(layout) };
        let (outbound, inbound) = Route::between(own_layout, &layout).map_err(io::Error::other)?;
        if !(MIN_LEASE..=MAX_DURATION).contains(&Duration::from_nanos(theirs.lease)) {
            return Err(violation("a lease that is out of range"));
        }
        let codebooks = self.codebook_id().zip(theirs.codebook.as_deref());
        if let Some((ours, theirs)) = codebooks.filter(|ids| ids.0 != ids.1) {
            return Err(io::Error::other(Error::mismatch("codebook", ours, theirs)));
        }
        let shares_codebook = codebooks.is_some();

        let kernels = [&us.clock_identity, &theirs.clock_identity].map(|it| it.lines().next());
        let same_host = kernels[0].is_some() && kernels[0] == kernels[1];
        let same_clock = same_host && us.clock_identity == theirs.clock_identity;
        let Stream { socket, encrypts_payload, .. } = &self.control.stream;
        let (loopback, encrypted) = (socket::stays_on_host(socket), *encrypts_payload);
        let trusted = us.config.authenticates() || (loopback && os::tcp::peer_is_our_user(socket));
        let path = Path { same_host, loopback, trusted };
        self.control.restart_clock();
        let (adverts, open_pools) = self.exchange_adverts(path)?;
        let peer = RemoteEngine { id: theirs.id, layout: &layout, path, link_token: self.token };
        let (reader, [ours, heard]) = self.attach(&adverts, &peer)?;
        drop(turn);
        if heard.reads && !open_pools {
            return Err(violation("a claim to read memory that was not opened to it"));
        }
        let round_trip = round_trip(&mut self.control, self.role)?;

        let reader_carries_slices = ours.carries_slices && heard.carries_slices;
        let terms = LinkParameters {
            outbound: Arc::new(outbound),
            inbound: Arc::new(inbound),
            peer_lease: theirs.lease,
            failover: self.failover && theirs.failover,
            shares_codebook,
            reads: None,
            directory: None,
            peer_reads: heard.reads,
            one_way: (!same_clock).then_some(clock::nanos(round_trip) / 2),
        };
        Ok(Established {
            peer_id: theirs.id,
            address: self.control.stream.socket.peer_addr()?,
            peer_clock_origin: theirs.clock_origin,
            leaves_host: !(same_host && loopback),
            encrypted,
            terms,
            reader,
            control: self.control.stream,
            control_received: 0,
            lanes: Vec::new(),
            reader_carries_slices,
            needs_lanes: !reader_carries_slices
                && [ours, heard].iter().any(|it| !it.reads || it.wants_lanes),
            token: self.token,
            redial: None,
        })
    }

    /// The peer's adverts, and whether ours opened our pools. They follow the hellos, so that only
    /// a trusted peer learns addresses within this process.
    fn exchange_adverts(&mut self, path: Path) -> io::Result<(Vec<Advert>, bool)> {
        let ours = self.transports.advertise(path);
        let heard = (self.role == Role::Dialler).then(|| self.control.receive()).transpose()?;
        self.control.send(&ours)?;
        Ok((heard.map_or_else(|| self.control.receive(), Ok)?, !ours.is_empty()))
    }

    /// Our reader, our verdict and the peer's.
    fn attach(
        &mut self,
        adverts: &[Advert],
        peer: &RemoteEngine<'_>,
    ) -> io::Result<(Option<N::Reader>, [Verdict; 2])> {
        self.control.restart_clock();
        let heard = (self.role == Role::Acceptor).then(|| self.control.receive()).transpose()?;
        let reader = self.transports.attach(adverts, peer)?;
        // Between network namespaces a program cannot tell that it will get a one-sided transport,
        // and may ask for a codec, which needs lanes.
        let wants_lanes = peer.path.same_host && !peer.path.loopback;
        let carries_slices = reader.as_ref().is_some_and(N::carries_slices);
        let ours = Verdict { reads: reader.is_some(), carries_slices, wants_lanes };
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
