//! The receiving side: it finds its sender, runs the sweep and describes it.

use std::process::Command;
use std::time::Duration;

use kvferry_results::transfer::{TransferResult, TransferRow};
use kvferry_transfer::Transport as Carrier;

use super::cache::Cache;
use super::child::start_sender;
use super::error::{Error, Result};
use super::order::{self, Order, Reply};
use super::session::{Link, Session};
use super::sizes::{Sizes, usable_bytes};
use super::timing;
use super::{Access, Sweep, Transport};
use crate::host;

/// How long the sender may take to fill its pool.
const FILL_TIME: Duration = Duration::from_secs(300);

/// The other end of a sweep.
#[derive(Debug)]
pub enum Sender {
    /// A process to start on this host, which calls [`serve_parent`](super::serve_parent).
    Process(Box<Command>),
    /// The `HOST:PORT` of a [`Listener`](super::Listener); or several, with commas, of its NICs.
    Listener(String),
}

/// Runs a sweep. `progress` is told the share that is done, from 0 to 1.
pub fn run(
    sweep: &Sweep,
    sender: Sender,
    mut access: Access,
    progress: &dyn Fn(f64),
) -> Result<TransferResult> {
    let sizes = sweep.sizes()?;
    sizes.check_fit(matches!(sender, Sender::Process(_)).into(), usable_bytes())?;
    if sweep.transport == Transport::Ucx {
        kvferry_transfer::Capabilities::probe().ucx?;
    }
    let (address, child) = match sender {
        Sender::Listener(address) => (address, None),
        Sender::Process(command) => {
            let (child, address) = start_sender(*command, &mut access)?;
            (address, Some(child))
        }
    };

    // This pool comes first, so that a sender on the same host sees how much memory is left.
    let cache = Cache::new(&sizes.geometry, sizes.receiver.clone(), false, sweep.gpu)?;
    let mut config = access.config_for(sweep.transport);
    config.connections = sweep.connections.unwrap_or(config.connections);
    let (engine, codec, announced) = (cache.engine(config)?, sweep.codec()?, Default::default());
    let session = Session { sweep, sizes: &sizes, cache, engine, codec, announced };
    let order = Order::new(sweep, &sizes, vec![sweep.requests().collect()]);
    let (links, sender_machine) = place(&order, &address, &session, &access)?;
    let mut rows = timing::in_turn(&session, &links[0], progress)?;

    let mut notes = pool_notes(&sizes, &links[0].pool.pages);
    notes.extend(setting_notes(sweep, &access, links[0].peer.transport()));
    if child.is_none() {
        notes.push(format!("The sender at {address}: {sender_machine}."));
        rows.iter_mut().for_each(add_clock_offset);
    }
    Ok(TransferResult {
        machine: Some(host::describe()),
        model: sweep.model.clone(),
        cache_shape: sweep.shape.uniform,
        notes,
        ..TransferResult::new(rows)
    })
}

/// Places an order with a listener. Returns the links to it, and its machine.
fn place(
    order: &Order,
    address: &str,
    session: &Session,
    access: &Access,
) -> Result<(Vec<Link>, String)> {
    let call = &mut order::dial(access, address)?;
    // Whether shared pools can be mapped shows later, and may be so across containers too.
    if order.transport == Transport::PrivateMemory && !host_is_ours(call.address().ip()) {
        return Err(Error::NoSharedMemory);
    }
    order::send(call, order)?;
    let (pages, machine) = match order::receive(call, FILL_TIME)? {
        Reply::Ready { pages, machine } if order.pools.contains(&pages) => (pages, machine),
        Reply::Ready { .. } => return Err(Error::OtherSide("made a pool that was not asked for")),
        Reply::Refused(reason) => return Err(Error::Refused(reason)),
    };
    let link = |number| {
        let peer = session.engine.connect(address)?;
        let shared = matches!(peer.transport(), Carrier::SharedMemory | Carrier::CudaIpc);
        if order.transport == Transport::Shm && !shared {
            return Err(Error::NoSharedMemory);
        }
        Ok(Link { peer, pool: session.sizes.geometry.extent(pages.clone()), number })
    };
    Ok(((0..order.links.len() as u32).map(link).collect::<Result<_>>()?, machine))
}

/// Only an address of this host can be bound. Nothing is sent.
fn host_is_ours(address: std::net::IpAddr) -> bool {
    std::net::UdpSocket::bind((address, 0)).is_ok()
}

fn add_clock_offset(row: &mut TransferRow) {
    if let (Some(asked), Some(sent), Some(queue)) =
        (row.rx_t_start_unix, row.send_t_start_unix, row.queue_s)
    {
        row.clock_offset_s = Some(sent - asked - queue);
    }
}

fn pool_notes(sizes: &Sizes, sender_pages: &[u32]) -> Vec<String> {
    let mut notes = vec![format!(
        "The sender's pool holds {} MiB and the receiver's pool holds {} MiB. Requests rotate \
         through them, and every byte was checked.",
        sizes.mib(sender_pages),
        sizes.mib(&sizes.receiver),
    )];
    if sender_pages != sizes.sender[0] {
        let fits = |tokens: &u32| {
            sizes
                .geometry
                .pages_for(*tokens)
                .iter()
                .zip(sender_pages)
                .all(|(need, has)| need <= has)
        };
        notes.push(format!(
            "The sender had no room for the largest request, so those above {} tokens reuse \
             source pages.",
            (1..=sizes.largest_tokens).take_while(fits).count()
        ));
    }
    notes
}

/// What makes these times differ from those of a default sweep.
fn setting_notes(sweep: &Sweep, access: &Access, carrier: Carrier) -> Vec<String> {
    let denied = sweep.transport == Transport::PrivateMemory && carrier == Carrier::Tcp;
    let notes = [
        denied.then(|| "The system denied reads of the sender's memory, so TCP was used.".into()),
        sweep.gpu.map(|gpu| format!("The pools were on GPU {gpu}.")),
        sweep.checksum.then(|| "The end-to-end checksum was on.".into()),
        access.tls.as_ref().map(|_| "The connections used TLS.".into()),
        sweep.connections.map(|count| format!("Connections for large requests: {count}.")),
        (!sweep.gap.is_zero()).then(|| format!("Requests were {:?} apart.", sweep.gap)),
        sweep.beside.map(|tokens| format!("Each request began during one of {tokens} tokens.")),
    ];
    notes.into_iter().flatten().collect()
}
