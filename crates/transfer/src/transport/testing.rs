//! A transport for the tests alone, which shows that one file and one line make a transport.
//!
//! It reads `/proc/PID/mem` on a thread of its own. It also misbehaves in ways that the engine must
//! cope with: it panics on a marked page, and fails if two engines attach to each other at once.

use std::{collections::BTreeSet, fs::File, io, os::unix::fs::FileExt, sync::Arc, time::Duration};

use super::{Batch, Feed, OneSided, QueuedReader, Reader, Unavailable};
use crate::{
    link::{EngineContext, Path, RemoteEngine},
    memory::scatter::scatter,
    sync::{Mutex, Watch},
};

pub(super) const NEEDS: &str = "a test that asks for it";
/// Only engines with this `max_requests` take part, so that it needs no setting of its own.
const SWITCH: usize = 4095;
const PANIC_MARK: &[u8] = b"panic here";

/// The pairs of engines in this process of which one is attaching to the other.
static ATTACHING: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());

pub(super) fn open(us: &Arc<EngineContext>) -> crate::Result<Box<dyn OneSided>> {
    Ok(Box::new(Testing { us: us.clone(), inbox: Arc::default() }))
}

struct Testing {
    us: Arc<EngineContext>,
    inbox: Arc<Watch<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    woken: Vec<(Feed, Arc<Memory>)>,
    stopping: bool,
}

impl Testing {
    fn is_on(&self) -> bool {
        self.us.config.max_requests == SWITCH
    }
}

impl OneSided for Testing {
    fn advertise(&self, _: Path) -> Option<Vec<u8>> {
        let addresses = Vec::from_iter(self.us.pools.iter().map(|pool| pool.as_ptr() as u64));
        borsh::to_vec(&(std::process::id(), addresses)).ok().filter(|_| self.is_on())
    }

    fn attach(
        &self,
        advert: Option<&[u8]>,
        peer: &RemoteEngine<'_>,
    ) -> Result<Reader, Unavailable> {
        let advert = advert.filter(|_| self.is_on()).ok_or(Unavailable::Unsuited("it is off"))?;
        let pair = self.us.id ^ peer.id;
        if !ATTACHING.lock().insert(pair) {
            return Err(io::Error::other("both engines attach at once").into());
        }
        std::thread::sleep(Duration::from_millis(2));
        ATTACHING.lock().remove(&pair);
        let (pid, pools): (u32, _) = borsh::from_slice(advert)?;
        let memory = Arc::new(Memory { file: File::open(format!("/proc/{pid}/mem"))?, pools });
        let (inbox, feed) = (self.inbox.clone(), Mutex::default());
        Ok(Reader::Queued(Arc::new(MemoryReader { memory, inbox, feed })))
    }

    fn attaches_in_turn(&self) -> bool {
        self.is_on()
    }

    fn threads(&self) -> Vec<Box<dyn FnMut() + Send>> {
        let inbox = self.inbox.clone();
        Vec::from_iter(self.is_on().then(|| Box::new(move || serve(&inbox)) as _))
    }

    fn stop(&self) {
        self.inbox.update(|inbox| inbox.stopping = true);
    }
}

fn serve(inbox: &Watch<Inbox>) {
    let next = |inbox: &mut Inbox| inbox.woken.pop().map(Some).or(inbox.stopping.then_some(None));
    while let Some((feed, memory)) = inbox.wait(Duration::MAX, next).flatten() {
        while let Some(mut batch) = feed.next_batch() {
            let result = memory.read(&mut batch);
            batch.finish(result);
        }
    }
}

struct MemoryReader {
    memory: Arc<Memory>,
    inbox: Arc<Watch<Inbox>>,
    feed: Mutex<Option<Feed>>,
}

impl QueuedReader for MemoryReader {
    fn start(&self, feed: Feed) {
        *self.feed.lock() = Some(feed);
        self.wake();
    }

    fn wake(&self) {
        let woken = self.feed.lock().clone().map(|feed| (feed, self.memory.clone()));
        self.inbox.update(|inbox| inbox.woken.extend(woken));
    }
}

struct Memory {
    file: File,
    pools: Vec<u64>,
}

impl Memory {
    fn read(&self, batch: &mut Batch) -> io::Result<()> {
        let (from, pools, to) = batch.copies();
        for segment in from.rest() {
            let mut bytes = vec![0; segment.len];
            let address = self.pools[segment.pool as usize] + segment.offset as u64;
            self.file.read_exact_at(&mut bytes, address)?;
            assert!(!bytes.starts_with(PANIC_MARK), "the page asks for a panic");
            to.advance(scatter(pools, to.rest(), &bytes)?);
        }
        Ok(())
    }
}
