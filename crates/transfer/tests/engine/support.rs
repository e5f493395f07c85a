//! Engines whose every byte says where it belongs.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use kvferry_transfer::*;

/// Names the transports to test, with commas.
pub const TRANSPORTS_VARIABLE: &str = "KVFERRY_TEST_TRANSPORTS";
/// Puts the pools on the GPU with this ordinal, where the transport allows it.
pub const GPU_VARIABLE: &str = "KVFERRY_TEST_GPU";
/// Far longer than anything here takes, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn transport_named(name: &str) -> Transport {
    use Transport::*;
    [Tcp, SharedMemory, ProcessMemory, CudaIpc, Ucx, Testing]
        .into_iter()
        .find(|it| it.to_string() == name)
        .unwrap()
}

pub fn transports() -> Vec<Transport> {
    let names = std::env::var(TRANSPORTS_VARIABLE).unwrap_or("tcp,shm,cma".into());
    names.split(',').map(transport_named).collect()
}

/// The transport on which this run tests codecs.
pub fn coded() -> Transport {
    transports().into_iter().find(|&it| it == Transport::Ucx).unwrap_or(Transport::Tcp)
}

pub fn config(transport: Transport) -> Config {
    let mut config = Config::default();
    (config.same_host, config.threads, config.connections) = (transport != Transport::Tcp, 2, 2);
    config.ucx = if transport == Transport::Ucx { Ucx::Always } else { Ucx::Never };
    if transport == Transport::Testing {
        config.max_requests = 4095; // That transport's switch.
    }
    config
}

pub fn with_lease(transport: Transport, lease: Duration) -> Config {
    let mut config = config(transport);
    config.lease = lease;
    config
}

/// 4 layers and 16 KiB a page, so a page of all regions is 128 KiB.
pub fn cache(pages: u32) -> PagedCache {
    PagedCache::new(4, 4, 256, pages)
}

pub fn pool(transport: Transport, bytes: usize) -> Pool {
    match (transport, std::env::var(GPU_VARIABLE)) {
        (Transport::SharedMemory, _) => Pool::shared(bytes),
        (Transport::ProcessMemory, _) | (_, Err(_)) => Pool::private(bytes),
        (_, Ok(gpu)) => Pool::cuda(gpu.parse().unwrap(), bytes),
    }
    .unwrap()
}

pub struct Rank {
    pub engine: Engine,
    pub pool: Pool,
    pub cache: PagedCache,
}

impl Rank {
    pub fn new(transport: Transport, cache: PagedCache) -> Self {
        Self::with(config(transport), transport, cache)
    }

    pub fn with(config: Config, transport: Transport, cache: PagedCache) -> Self {
        Self::over(config, cache, |bytes| pool(transport, bytes))
    }

    pub fn over(config: Config, cache: PagedCache, pool: impl FnOnce(usize) -> Pool) -> Self {
        let layout = cache.layout("model", "bf16").unwrap();
        let pool = pool(layout.pool_bytes(0));
        Self { engine: Engine::new(config, layout, [pool.clone()]).unwrap(), pool, cache }
    }

    pub fn address(&self) -> String {
        self.engine.local_addr().to_string()
    }

    pub fn connect(&self, other: &Rank) -> Peer {
        self.engine.connect(&other.address()).unwrap()
    }

    /// Visits the offset and the content of each cell of a request whose page list is `ids`.
    fn cells(
        &self,
        seed: u64,
        ids: &[u32],
        tokens: Range<u32>,
        mut visit: impl FnMut(usize, &[u8]),
    ) {
        let PagedCache { layers, heads, head_bytes, pages, page_tokens, order, .. } = &self.cache;
        let (size, mut cell) = (*page_tokens as usize, vec![0; *head_bytes]);
        for (slot, region) in (2 * layers.start..2 * layers.end).enumerate() {
            for (token, head) in
                tokens.clone().flat_map(|t| heads.clone().map(move |h| (t as usize, h)))
            {
                let local = (head - heads.start) as usize;
                let within = match order {
                    PageOrder::HeadsFirst => local * size + token % size,
                    _ => token % size * heads.len() + local,
                };
                let page = slot * *pages as usize + ids[token / size] as usize;
                let tag =
                    seed << 48 | u64::from(region) << 40 | u64::from(head) << 32 | token as u64;
                let mut state = (tag + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                for chunk in cell.chunks_mut(8) {
                    state = (state ^ state >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                    chunk.copy_from_slice(
                        &(state | 0x0101_0101_0101_0101).to_be_bytes()[..chunk.len()],
                    );
                }
                visit((page * heads.len() * size + within) * head_bytes, &cell);
            }
        }
    }

    pub fn fill(&self, seed: u64, ids: &[u32]) {
        let tokens = 0..ids.len() as u32 * self.cache.page_tokens;
        // Page by page, since each write to a GPU takes a while.
        let size = self.cache.page_tokens as usize * self.cache.heads.len() * self.cache.head_bytes;
        let mut pages = BTreeMap::new();
        self.cells(seed, ids, tokens, |at, cell| {
            let page = pages.entry(at / size).or_insert_with(|| vec![0; size]);
            page[at % size..][..cell.len()].copy_from_slice(cell);
        });
        pages.iter().for_each(|(page, bytes)| self.pool.write(page * size, bytes).unwrap());
    }

    pub fn offer(&self, seed: u64, ids: &[u32]) -> Offer {
        self.fill(seed, ids);
        self.engine.offer(Ticket::random(), [Pages::new(ids.to_vec())]).unwrap()
    }

    /// An offer of which only the first layer is ready, so that a pull stops in the middle.
    pub fn offer_half_ready(&self, seed: u64, ids: &[u32]) -> Offer {
        self.fill(seed, ids);
        let mut options = OfferOptions::default();
        options.layer_by_layer = true;
        let offer =
            self.engine.offer_with(Ticket::random(), [Pages::new(ids.to_vec())], &options).unwrap();
        offer.mark_ready(0);
        offer
    }

    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.pool.size()];
        self.pool.read(0, &mut bytes).unwrap();
        bytes
    }

    pub fn clear(&self) {
        self.pool.write(0, &vec![0; self.pool.size()]).unwrap();
    }

    /// The pool holds these requests' tokens, and zeros everywhere else.
    pub fn holds_only(&self, requests: &[(u64, &[u32], Range<u32>)]) -> bool {
        let mut expected = vec![0; self.pool.size()];
        for (seed, ids, tokens) in requests {
            self.cells(*seed, ids, tokens.clone(), |at, cell| {
                expected[at..][..cell.len()].copy_from_slice(cell)
            });
        }
        self.snapshot() == expected
    }

    pub fn assert_holds_only(&self, requests: &[(u64, &[u32], Range<u32>)]) {
        assert!(self.holds_only(requests), "the pool holds wrong or stray bytes");
    }

    pub fn assert_holds(&self, seed: u64, ids: &[u32]) {
        self.assert_holds_only(&[(seed, ids, 0..ids.len() as u32 * self.cache.page_tokens)]);
    }
}

pub fn pull(ids: &[u32]) -> Pull {
    Pull::new([Pages::new(ids.to_vec())])
}

pub fn shuffled(pages: u32, take: usize, seed: u64) -> Vec<u32> {
    use rand::{SeedableRng, seq::SliceRandom};
    let mut ids: Vec<_> = (0..pages).collect();
    ids.shuffle(&mut rand::rngs::SmallRng::seed_from_u64(seed));
    ids.truncate(take);
    ids
}

pub fn shared_by(readers: u32) -> ClaimOptions {
    let mut options = ClaimOptions::default();
    options.readers = readers;
    options
}

pub fn ended(transfer: &Transfer) -> Result<Receipt> {
    transfer.wait_timeout(PATIENCE).expect("the transfer hangs")
}

pub fn fetch(peer: &Peer, ticket: Ticket, ids: &[u32]) -> Result<Receipt> {
    ended(&peer.pull(ticket, pull(ids))?)
}

pub fn released(offer: &Offer) -> Release {
    offer.wait_timeout(PATIENCE).expect("the offer is never released")
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Moves a few pages and checks them, to show that a link works.
pub fn assert_link_works(sender: &Rank, receiver: &Rank, peer: &Peer) {
    receiver.clear();
    let offer = sender.offer(99, &[2, 0]);
    fetch(peer, offer.ticket(), &[1, 3]).unwrap();
    receiver.assert_holds(99, &[1, 3]);
    assert_eq!(released(&offer), Release::Delivered);
}

/// Runs the tests that these arguments choose in a new process. Returns whether they passed, and
/// what they printed.
pub fn run_tests(arguments: &[&str], settings: &[(&str, &str)]) -> (bool, String) {
    let mut suite = std::process::Command::new(std::env::current_exe().unwrap());
    let output = suite.args(arguments).envs(settings.to_vec()).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!printed.contains("running 0 tests"), "no test matches {arguments:?}");
    (output.status.success(), printed)
}

/// Runs the whole suite again, on another transport.
pub fn rerun(transport: &str, settings: &[(&str, &str)]) {
    let settings = [settings, &[(TRANSPORTS_VARIABLE, transport)]].concat();
    // These bring their own transport, which cannot read a GPU's memory.
    let (passed, printed) = run_tests(&["--skip", "test_transport::"], &settings);
    assert!(passed, "{printed}");
}
