//! A peer with two addresses, each behind a relay that can go down and come back.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use kvferry_transfer::*;

use crate::support::*;

#[derive(Default)]
pub struct Nic {
    pub address: String,
    pub down: AtomicBool,
    pub bytes: AtomicUsize,
    /// It goes down once `bytes` passes this, and loses what it holds just then.
    pub fails_at: Mutex<Option<usize>>,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Nic {
    pub fn new(target: String) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let nic = Arc::new(Self { address, ..Default::default() });
        let weak = Arc::downgrade(&nic);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(nic) = weak.upgrade() else { return };
                let far = (!nic.down.load(SeqCst)).then(|| TcpStream::connect(&target));
                let Some(Ok(far)) = far else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let [from, to, kept] = [from, to, to].map(|it| it.try_clone().unwrap());
                    nic.sockets.lock().unwrap().push(kept);
                    let nic = nic.clone();
                    thread::spawn(move || nic.pump(from, to));
                }
            }
        });
        nic
    }

    fn pump(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            let bytes = self.bytes.fetch_add(read, SeqCst);
            if self.fails_at.lock().unwrap().take_if(|at| bytes > *at).is_some() {
                self.go_down();
            }
            if to.write_all(&buffer[..read]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }

    fn go_down(&self) {
        self.down.store(true, SeqCst);
        self.sockets.lock().unwrap().drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

const PAGES: u32 = 96;

fn two_nics() -> (Rank, Rank, [Arc<Nic>; 2], String) {
    let [listener, dialler] = [0; 2].map(|_| Rank::new(Transport::Tcp, cache(PAGES)));
    let nics = [0; 2].map(|_| Nic::new(listener.address()));
    let both = format!("{},{}", nics[0].address, nics[1].address);
    (listener, dialler, nics, both)
}

fn assert_large_pull_works(sender: &Rank, receiver: &Rank, peer: &Peer, codec: Codec) {
    receiver.clear();
    let [from, to] = [1, 2].map(|seed| shuffled(PAGES, PAGES as usize, seed));
    let offer = sender.offer(5, &from);
    ended(&peer.pull(offer.ticket(), pull(&to).checksum(true).codec(codec)).unwrap()).unwrap();
    receiver.assert_holds(5, &to);
    assert_eq!(released(&offer), Release::Delivered);
}

fn assert_is_used_again(nic: &Nic, mut pull: impl FnMut()) {
    let before = nic.bytes.load(SeqCst);
    nic.down.store(false, SeqCst);
    eventually("the address carries payload", || {
        pull();
        nic.bytes.load(SeqCst) > before + (1 << 20)
    });
}

#[test]
fn a_pull_outlives_either_address_in_either_direction() {
    for (codec, dialler_pulls) in [(Codec::Raw, true), (Codec::Raw, false), (Codec::Lossless, true)]
    {
        let (listener, dialler, nics, both) = two_nics();
        let dialled = dialler.engine.connect(&both).unwrap();
        let (sender, receiver, peer) = match dialler_pulls {
            true => (&listener, &dialler, dialled),
            false => (&dialler, &listener, listener.engine.peers().remove(0)),
        };
        let pull = || assert_large_pull_works(sender, receiver, &peer, codec.clone());
        // The control connection begins on the first, and has moved to the second by its turn.
        for nic in &nics {
            *nic.fails_at.lock().unwrap() = Some(nic.bytes.load(SeqCst) + 700_000);
            eventually("the address fails", || {
                pull();
                nic.down.load(SeqCst)
            });
            assert_link_works(sender, receiver, &peer);
            assert_is_used_again(nic, pull);
        }
    }
}

#[test]
fn connect_makes_do_with_one_address_and_takes_up_the_other_later() {
    for down in [0, 1] {
        let (sender, receiver, nics, both) = two_nics();
        nics[down].go_down();
        let peer = receiver.engine.connect(&both).unwrap();
        assert_link_works(&sender, &receiver, &peer);
        assert_is_used_again(&nics[down], || {
            assert_large_pull_works(&sender, &receiver, &peer, Codec::Raw)
        });

        nics.iter().for_each(|nic| nic.go_down());
        assert!(matches!(receiver.engine.connect(&both), Err(Error::Connect { .. })));
    }
}

#[test]
fn an_address_that_was_down_is_tried_when_the_only_one_in_use_closes() {
    for (used, dialler_pulls) in [(0, true), (1, true), (0, false)] {
        let (listener, dialler, nics, both) = two_nics();
        nics[1 - used].go_down();
        let dialled = dialler.engine.connect(&both).unwrap();
        let (sender, receiver, peer) = match dialler_pulls {
            true => (&listener, &dialler, dialled),
            false => (&dialler, &listener, listener.engine.peers().remove(0)),
        };
        let offer = sender.offer_half_ready(1, &[4, 2]);
        let transfer = peer.pull(offer.ticket(), pull(&[0, 1])).unwrap();
        transfer.wait_for_layer(0).unwrap();
        nics[1 - used].down.store(false, SeqCst);
        nics[used].go_down();
        offer.mark_ready(3);
        ended(&transfer).unwrap();
        receiver.assert_holds(1, &[0, 1]);
    }
}

#[test]
fn a_peer_that_leaves_is_not_taken_for_a_failed_address() {
    for dialler_leaves in [true, false] {
        let (listener, dialler, _nics, both) = two_nics();
        let dialled = dialler.engine.connect(&both).unwrap();
        let (leaving, peer) = match dialler_leaves {
            true => (dialler, listener.engine.peers().remove(0)),
            false => (listener, dialled),
        };
        drop(leaving);
        eventually("the link closes", || !peer.is_connected());
        assert_eq!(
            fetch(&peer, Ticket::random(), &[0]).unwrap_err().root_cause(),
            Cause::ClosedByPeer
        );
    }
}
