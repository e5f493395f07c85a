//! A listener's one port, which stays open while the engines behind it come and go.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use kvferry_transfer::Engine;
use socket2::SockRef;

/// How long a shortage of descriptors pauses the port.
const PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 4096;

pub(super) struct Port {
    pub address: SocketAddr,
    engine: Arc<Mutex<Weak<Engine>>>,
}

impl Port {
    pub fn open(listener: TcpListener, first: &Arc<Engine>) -> io::Result<Self> {
        SockRef::from(&listener).listen(BACKLOG)?;
        // As on an engine's own port, so that BBR cannot pace a connection within this host.
        let _ = SockRef::from(&listener).set_tcp_congestion(b"reno");
        let (address, engine) =
            (listener.local_addr()?, Arc::new(Mutex::new(Arc::downgrade(first))));
        let current = engine.clone();
        thread::Builder::new().name("kvferry-port".into()).spawn(move || {
            for connection in listener.incoming() {
                let engine = current.lock().expect("no holder of this lock panics").upgrade();
                match (connection, engine) {
                    // On an error the connection closes, and its dialler reports that.
                    (Ok(connection), Some(engine)) => _ = engine.accept(connection),
                    (Ok(_), None) => {}
                    (Err(_), _) => thread::sleep(PAUSE),
                }
            }
        })?;
        Ok(Self { address, engine })
    }

    pub fn hand_to(&self, engine: &Arc<Engine>) {
        *self.engine.lock().expect("no holder of this lock panics") = Arc::downgrade(engine);
    }
}
