//! A loopback relay that counts, holds, damages or cuts the connections of one link.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// One connection: 0 is control, 1 the express lane, and the rest are bulk lanes.
#[derive(Default)]
pub struct Tap {
    pub bytes: AtomicUsize,
    pub hold: AtomicBool,
    /// Flips one bit of the next large read.
    pub damage: AtomicBool,
    /// Closes the connection at its next read.
    pub cut: AtomicBool,
    pub seen: Mutex<Vec<u8>>,
}

pub struct Relay {
    pub address: String,
    pub taps: Arc<[Tap; 4]>,
}

impl Relay {
    /// Passes the first `connections` on. Later ones are accepted by the kernel and never served.
    pub fn new(target: String, connections: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay =
            Self { address: listener.local_addr().unwrap().to_string(), taps: Arc::default() };
        let taps = relay.taps.clone();
        thread::spawn(move || {
            for index in 0..connections {
                let (near, far) =
                    (listener.accept().unwrap().0, TcpStream::connect(&target).unwrap());
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, taps) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), taps.clone());
                    thread::spawn(move || pump(from, to, &taps[index]));
                }
            }
            std::mem::forget(listener);
        });
        relay
    }

    pub fn hold_lanes(&self, hold: bool) {
        self.taps[1..].iter().for_each(|tap| tap.hold.store(hold, SeqCst));
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream, tap: &Tap) {
    let mut buffer = vec![0; 1 << 16];
    to.set_nodelay(true).unwrap();
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        tap.bytes.fetch_add(read, SeqCst);
        tap.seen.lock().unwrap().extend(&buffer[..read]);
        while tap.hold.load(SeqCst) {
            thread::sleep(Duration::from_millis(2));
        }
        if read > 1000 && tap.damage.swap(false, SeqCst) {
            buffer[500] ^= 2;
        }
        if tap.cut.load(SeqCst) || to.write_all(&buffer[..read]).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
