//! Peers that are real processes, and get killed, stopped or restarted.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    time::Duration,
};

use kvferry_transfer::*;
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, kill_process, set_dumpable_behavior, waitpid,
};

use crate::support::*;

const ROLE: &str = "KVFERRY_TEST_ROLE";
const PAGES: u32 = 256;

fn all_pages() -> Vec<u32> {
    (0..PAGES).collect()
}

/// The other process. It prints one line, then lives until its parent closes its input.
#[test]
#[ignore = "the second process of the other tests in this file"]
fn second_process() {
    let role = std::env::var(ROLE).expect("started by another test");
    let [role, transport, address, ticket] = role.split(' ').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let transport = transport_named(transport);
    let (mut config, ticket) = (config(transport), ticket.parse().unwrap());
    if role != "receive" {
        config.listen = address.into();
    }
    if role == "guard" {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    }
    let rank = match role {
        "virtual" => Rank::over(config, cache(PAGES), crate::cuda::virtual_memory_pool),
        _ => Rank::with(config, transport, cache(PAGES)),
    };
    let _held: Box<dyn std::any::Any> = if role == "receive" {
        let transfer =
            rank.engine.connect(address).unwrap().pull(ticket, pull(&all_pages())).unwrap();
        transfer.wait_for_layer(0).unwrap();
        Box::new(transfer)
    } else {
        rank.fill(1, &all_pages());
        let mut options = OfferOptions::default();
        options.layer_by_layer = true;
        let offer = rank.engine.offer_with(ticket, [Pages::new(all_pages())], &options).unwrap();
        // Without its last layer a pull cannot end, however quick it is.
        offer.mark_ready(if role == "stall" { 2 } else { 3 });
        Box::new(offer)
    };
    println!("\nready {}", rank.address());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

pub struct Process {
    child: Child,
    pub address: String,
}

impl Process {
    pub fn start(role: &str, transport: Transport, address: &str, ticket: Ticket) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "processes::second_process", "--ignored", "--nocapture"])
            .env(ROLE, format!("{role} {transport} {address} {ticket}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines =
            BufReader::new(child.stdout.as_mut().unwrap()).lines().map(|line| line.unwrap());
        let address = lines.find_map(|line| Some(line.strip_prefix("ready ")?.to_owned()));
        Self { child, address: address.expect("the second process failed") }
    }

    fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// A pull from another process that has begun and cannot finish.
fn mid_transfer(
    transport: Transport,
    timeout: Duration,
) -> (Process, Rank, Peer, Ticket, Transfer) {
    let (ticket, receiver) = (Ticket::random(), Rank::new(transport, cache(PAGES)));
    let sender = Process::start("stall", transport, "127.0.0.1:0", ticket);
    let peer = receiver.engine.connect(&sender.address).unwrap();
    assert_eq!(peer.transport(), transport);
    let transfer = peer.pull(ticket, pull(&all_pages()).timeout(timeout)).unwrap();
    transfer.wait_for_layer(0).unwrap();
    (sender, receiver, peer, ticket, transfer)
}

#[test]
fn a_killed_sender_fails_the_pull_at_once_and_its_restart_is_recognised() {
    for transport in transports() {
        let (sender, receiver, old, old_ticket, transfer) = mid_transfer(transport, 100 * PATIENCE);
        let address = sender.address.clone();
        drop(sender);
        assert!(matches!(ended(&transfer), Err(Error::PeerLost(_))));

        let ticket = Ticket::random();
        let _restarted = Process::start("send", transport, &address, ticket);
        eventually("the old link closes", || !old.is_connected());
        assert!(matches!(fetch(&old, ticket, &[0]), Err(Error::PeerLost(_))));
        let new = receiver.engine.connect(&address).unwrap();
        assert_ne!(new.id(), old.id());
        assert_eq!(fetch(&new, old_ticket, &[0]), Err(Error::UnknownOffer));
        let to = shuffled(PAGES, PAGES as usize, 1);
        fetch(&new, ticket, &to).unwrap();
        receiver.assert_holds(1, &to);
    }
}

#[test]
fn another_process_is_resharded_and_summed() {
    let mut shard = cache(PAGES);
    (shard.heads, shard.page_tokens, shard.order) = (1..3, 48, PageOrder::TokensFirst);
    for transport in transports() {
        let (ticket, receiver) = (Ticket::random(), Rank::new(transport, shard.clone()));
        let sender = Process::start("send", transport, "127.0.0.1:0", ticket);
        let (peer, to) =
            (receiver.engine.connect(&sender.address).unwrap(), shuffled(PAGES, 80, 1));
        assert_eq!(peer.transport(), transport);
        let missing = Pull::new([Pages::new(to.clone()).tokens(21..3830)]).checksum(true);
        ended(&peer.pull(ticket, missing).unwrap()).unwrap();
        receiver.assert_holds_only(&[(1, &to, 21..3830)]);
    }
}

#[test]
fn an_abort_does_not_wait_for_a_stopped_sender_and_nothing_is_written_later() {
    for transport in transports() {
        let (sender, receiver, peer, _, transfer) = mid_transfer(transport, 100 * PATIENCE);
        sender.signal(Signal::STOP);
        transfer.cancel();
        assert_eq!(ended(&transfer), Err(Error::Cancelled));
        receiver.clear();
        if transport == Transport::Ucx && !peer.is_connected() {
            continue; // A read was under way, which only closing the link could end.
        }
        let stalled =
            peer.pull(Ticket::random(), pull(&[0]).timeout(Duration::from_millis(50))).unwrap();
        assert_eq!(ended(&stalled), Err(Error::DeadlineExceeded));

        sender.signal(Signal::CONT);
        assert_eq!(fetch(&peer, Ticket::random(), &[0]), Err(Error::UnknownOffer));
        std::thread::sleep(Duration::from_millis(100));
        receiver.assert_holds_only(&[]);
    }
}

#[test]
fn a_sender_that_stops_with_reads_under_way_cannot_hold_or_write_the_pages() {
    for transport in transports() {
        let (ticket, receiver) = (Ticket::random(), Rank::new(transport, cache(PAGES)));
        let sender = Process::start("stall", transport, "127.0.0.1:0", ticket);
        let peer = receiver.engine.connect(&sender.address).unwrap();
        let transfer = peer.pull(ticket, pull(&all_pages())).unwrap();
        let mut first = [0];
        while first == [0] {
            receiver.pool.read(0, &mut first).unwrap();
        }
        sender.signal(Signal::STOP);
        transfer.cancel();
        assert_eq!(ended(&transfer), Err(Error::Cancelled));
        receiver.clear();
        sender.signal(Signal::CONT);
        std::thread::sleep(Duration::from_millis(200));
        receiver.assert_holds_only(&[]);
    }
}

#[test]
fn a_killed_consumer_frees_the_pages_at_once_and_a_stopped_one_after_a_lease() {
    let cases = [
        (Signal::KILL, 100 * PATIENCE, Release::PeerLost),
        (Signal::STOP, Duration::from_secs(3), Release::Expired),
    ];
    std::thread::scope(|scope| {
        for (transport, (signal, lease, why)) in
            transports().into_iter().flat_map(|t| cases.map(|case| (t, case)))
        {
            scope.spawn(move || {
                let sender = Rank::with(with_lease(transport, lease), transport, cache(PAGES));
                let offer = sender.offer_half_ready(1, &all_pages());
                let starting = scope.spawn({
                    let (address, ticket) = (sender.address(), offer.ticket());
                    move || Process::start("receive", transport, &address, ticket)
                });
                eventually("the consumer starts", || {
                    offer.mark_ready(0); // Renews the lease meanwhile.
                    starting.is_finished()
                });
                let receiver = starting.join().unwrap();
                offer.mark_ready(2);
                receiver.signal(signal);
                assert_eq!(released(&offer), why);
            });
        }
    });
}

#[test]
fn where_reading_another_process_is_denied_tcp_is_used() {
    use rustix::{
        process::{Uid, geteuid},
        thread::set_thread_uid,
    };
    let (ticket, transport) = (Ticket::random(), Transport::ProcessMemory);
    let receiver = Rank::new(transport, cache(PAGES));
    let sender = Process::start("guard", transport, "127.0.0.1:0", ticket);
    let connect = || {
        // Root may read any process, so this thread stops being root.
        if geteuid().is_root() {
            set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        receiver.engine.connect(&sender.address).unwrap()
    };
    let peer = std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
    assert_eq!(peer.transport(), Transport::Tcp);
    fetch(&peer, ticket, &all_pages()).unwrap();
    receiver.assert_holds(1, &all_pages());
}
