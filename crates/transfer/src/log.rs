//! An engine's log. A subscriber may block, on a full pipe for one, so a thread of its own calls it.
//!
//! `tracing-appender` does this for a subscriber's writer, but the subscriber is the host program's.

use std::{
    collections::VecDeque,
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::sync::{Mutex, Watch};

/// Beyond this many unwritten events, new ones are only counted.
const MAX_BACKLOG: usize = 8192;
/// How long a caller waits for the backlog to be written.
const PATIENCE: Duration = Duration::from_millis(50);

/// Like the `tracing` macro of that level, but never blocks. The event must own its values.
macro_rules! log {
    ($log:expr, $level:ident, $($event:tt)+) => {
        if tracing::enabled!(tracing::Level::$level) {
            $log.push(Box::new(move || tracing::event!(tracing::Level::$level, $($event)+)));
        }
    };
}
pub(crate) use log;

type Event = Box<dyn FnOnce() + Send>;

pub(crate) struct Log {
    backlog: Arc<Watch<Backlog>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Backlog {
    events: VecDeque<Event>,
    /// Events that are queued or being written.
    unwritten: usize,
    dropped: usize,
    closed: bool,
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let backlog = Arc::<Watch<Backlog>>::default();
        let theirs = backlog.clone();
        let writer =
            thread::Builder::new().name("kvferry-log".into()).spawn(move || write(&theirs))?;
        Ok(Self { backlog, writer: Mutex::new(Some(writer)) })
    }

    pub fn push(&self, event: Event) {
        self.backlog.update(|backlog| {
            if backlog.closed || backlog.unwritten >= MAX_BACKLOG {
                backlog.dropped += 1;
            } else {
                backlog.events.push_back(event);
                backlog.unwritten += 1;
            }
        });
    }

    /// Waits briefly for what was logged so far. False if the subscriber is stuck.
    pub fn flush(&self) -> bool {
        self.backlog.wait(PATIENCE, |backlog| (backlog.unwritten == 0).then_some(())).is_some()
    }

    /// Ends the thread, or leaves it to end by itself if it is stuck.
    pub fn close(&self) {
        self.backlog.update(|backlog| backlog.closed = true);
        let writer = self.writer.lock().take();
        if let Some(writer) = writer.filter(|_| self.flush()) {
            let _ = writer.join();
        }
    }
}

fn write(backlog: &Watch<Backlog>) {
    let next = |backlog: &mut Backlog| match backlog.events.pop_front() {
        Some(event) => Some(Some((event, std::mem::take(&mut backlog.dropped)))),
        None => backlog.closed.then_some(None),
    };
    while let Some((event, dropped)) = backlog.wait(Duration::MAX, next).flatten() {
        // A subscriber's panic costs one event.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if dropped > 0 {
                tracing::warn!(dropped, "the log was not read in time, so events were left out");
            }
            event();
        }));
        backlog.update(|backlog| backlog.unwritten -= 1);
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Log").finish_non_exhaustive()
    }
}
