//! One open port for a program that must agree on a cache with its peer before it has an engine.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        mpsc::{self, TrySendError},
    },
    thread,
    time::Duration,
};

use super::Engine;
use crate::{
    Config, Error, Result,
    link::{Call, Listener, Socket},
    runtime::{Connector, MAX_HANDSHAKES},
    sync::Mutex,
};

/// How soon the port closes after its handle has gone, and how long a shortage pauses it.
const PAUSE: Duration = Duration::from_millis(100);

/// Takes one [`Call`] at a time, and can then be lent to an engine. It never closes in between.
pub struct Port {
    address: SocketAddr,
    shared: Arc<Shared>,
    calls: mpsc::Receiver<Call>,
}

struct Shared {
    config: Config,
    borrower: Mutex<Weak<Connector>>,
    /// It has no room, so it takes a call only while the owner waits for one.
    calls: mpsc::SyncSender<Call>,
}

impl Port {
    /// Listens as an engine with these settings would.
    pub fn open(config: Config) -> Result<Self> {
        config.validate()?;
        let listener = Listener::open(&config)?;
        let address = listener.address().map_err(Error::system("read the listening address"))?;
        let (ring, calls) = mpsc::sync_channel(0);
        let shared = Arc::new(Shared { config, borrower: Mutex::default(), calls: ring });
        let port = Arc::downgrade(&shared);
        thread::Builder::new()
            .name("kvferry-port".into())
            .spawn(move || accept_all(&listener, &port))
            .map_err(Error::system("start a thread to listen on"))?;
        Ok(Self { address, shared, calls })
    }

    /// With the port that the system picked in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes the port back, and waits for a call. At any other time callers hear that it is busy.
    pub fn next_call(&self) -> Call {
        *self.shared.borrower.lock() = Weak::new();
        loop {
            let mut call = self.calls.recv().expect("this handle holds the other end");
            if call.reply(true).is_ok() {
                return call;
            }
        }
    }

    /// Gives new connections to `engine`, which checks them under its own settings.
    pub fn lend(&self, engine: &Engine) {
        *self.shared.borrower.lock() = Arc::downgrade(&engine.runtime.connector);
    }
}

fn accept_all(listener: &Listener, port: &Weak<Shared>) {
    let tally = Arc::new(());
    while port.strong_count() > 0 {
        let has_room = Arc::strong_count(&tally) <= MAX_HANDSHAKES;
        match has_room.then(|| listener.accept_within(PAUSE)) {
            Some(Ok(Some(socket))) => {
                let (port, tally) = (port.clone(), tally.clone());
                // Without a thread the connection closes, and its dialler reports that.
                let _ = thread::Builder::new().name("kvferry-accept".into()).spawn(move || {
                    if let Some(port) = port.upgrade() {
                        port.answer(socket);
                    }
                    drop(tally);
                });
            }
            Some(Ok(None)) => {}
            _ => thread::sleep(PAUSE),
        }
    }
}

impl Shared {
    fn answer(&self, socket: Socket) {
        let borrower = self.borrower.lock().upgrade();
        if let Some(runtime) = borrower {
            return runtime.serve(socket);
        }
        let Ok(peer) = socket.peer_addr() else { return }; // It has left already.
        let answered =
            Call::answer(&self.config, socket).and_then(|call| match self.calls.try_send(call) {
                Err(TrySendError::Full(mut call)) => call.reply(false),
                _ => Ok(()),
            });
        if let Err(error) = answered {
            tracing::warn!(%peer, %error, "refused a connection");
        }
    }
}
