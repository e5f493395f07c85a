//! The receiving side: it finds its senders, runs the sweep and describes it.

use std::process::Command;
use std::time::Duration;

use kvferry_codecs::calibrated::Synthetic;
use kvferry_results::transfer::{TransferResult, TransferRow};
use kvferry_transfer::{Ticket, Transport as Carrier};

use super::cache::Cache;
use super::child::start_sender;
use super::error::{Error, Result, require};
use super::messenger::Messenger;
use super::order::{MAX_AHEAD, Order, Reply};
use super::session::{Link, Session};
use super::sizes::usable_bytes;
use super::{Access, Sweep, Transport, arrivals, calibrated, notes, timing};
use kvferry_host as host;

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
///
/// A load's senders are spread over `ends`, each with a link of its own.
pub fn run(
    sweep: &Sweep,
    ends: Vec<Sender>,
    mut access: Access,
    progress: &dyn Fn(f64),
) -> Result<TransferResult> {
    let sizes = sweep.sizes(ends.len())?;
    let local = ends.iter().filter(|end| matches!(end, Sender::Process(_))).count();
    sizes.check_fit(local, usable_bytes())?;
    let schedule = sweep.load.as_ref().map(|load| load.schedule()).transpose()?;
    let mut requests = vec![Vec::new(); sweep.senders()];
    match &schedule {
        Some(schedule) => schedule.iter().for_each(|due| requests[due.sender].push(due.tokens)),
        None => requests[0].extend(sweep.requests()),
    }
    require(local == 0 || local == ends.len(), "senders are all processes or all listeners")?;
    if sweep.transport == Transport::Ucx {
        kvferry_transfer::Capabilities::probe().ucx?;
    }
    if local > 0 {
        // It keeps other local users out.
        access.secret = Some(Ticket::random().to_string().into());
    }

    // This pool comes first, so that a sender on the same host sees how much memory is left.
    let cache = Cache::new(&sizes.geometry, sizes.receiver.clone(), false, sweep.gpu)?;
    let mut config = access.config_for(sweep.transport, sweep.codebook.as_ref());
    config.connections = sweep.connections.unwrap_or(config.connections);
    let mut children = Vec::new();
    let (engine, codec, announced) = (cache.engine(config)?, sweep.codec()?, Default::default());
    let source = sweep.codebook.as_ref().map(|codebook| {
        let synthetic = Synthetic::fitted(codebook, codebook.facts().ratio);
        let copy = Cache::new(&sizes.geometry, sizes.sender[0].clone(), false, None)?;
        calibrated::fill(&copy, synthetic, sweep.placement).map(|()| (synthetic, copy))
    });
    let source = source.transpose()?;
    let synthetic = source.as_ref().map(|(it, _)| (it.codebook.id().to_owned(), it.spread));
    let session = Session { sweep, sizes: &sizes, cache, engine, codec, source, announced };
    let (count, mut links, mut machines) = (ends.len(), Vec::new(), Vec::new());
    for (index, end) in ends.into_iter().enumerate() {
        let own = requests.iter().skip(index).step_by(count).cloned();
        let mut order = Order::new(sweep, &sizes, own.collect());
        order.synthetic.clone_from(&synthetic);
        order.ahead = if schedule.is_some() { MAX_AHEAD } else { 1 };
        let address = match end {
            Sender::Listener(address) => address,
            Sender::Process(command) => {
                // Those that start later need their least pool too.
                let others = sizes.geometry.bytes(&order.pools[1]) * (count - index - 1) as u64;
                let room = usable_bytes().saturating_sub(others);
                let (child, address) = start_sender(*command, &access, room)?;
                children.push(child);
                address
            }
        };
        let (own, machine) = place(&order, &address, &session, &access)?;
        links.extend(own.into_iter().map(|link| (link.number as usize * count + index, link)));
        machines.push((address, machine));
    }
    links.sort_by_key(|link| link.0);
    let links = Vec::from_iter(links.into_iter().map(|link| link.1));

    let mut notes = notes::on_pools(sweep, &sizes, &links);
    notes.extend(notes::on_settings(sweep, &access, links[0].peer.transport()));
    let (mut rows, load) = match sweep.load.as_ref().zip(schedule) {
        None => (timing::in_turn(&session, &links[0], progress)?, None),
        Some((load, schedule)) => {
            let (mut rows, waited) = arrivals::on_schedule(&session, &links, &schedule, progress)?;
            for (row, sender) in rows.iter_mut().zip(schedule.iter().map(|due| due.sender)) {
                let (address, number) = (&machines[sender % count].0, sender / count + 1);
                row.peer = Some(match (local > 0, links.len() > count) {
                    (true, _) => format!("sender {}", sender + 1),
                    (false, true) => format!("{address} #{number}"),
                    (false, false) => address.clone(),
                });
            }
            let took = Vec::from_iter(rows.iter().map(|row| row.rx_total_s));
            let (load, said) = load.describe(&schedule, &took);
            notes.splice(0..0, said);
            notes.extend((waited > 0).then(|| {
                format!("{waited} requests waited for room in the receiver's pool; see --pool-mib.")
            }));
            (rows, Some(load))
        }
    };
    if local == 0 {
        notes
            .extend(machines.iter().map(|(at, machine)| format!("The sender at {at}: {machine}.")));
        rows.iter_mut().for_each(add_clock_offset);
    }
    Ok(TransferResult {
        machine: Some(host::describe()),
        model: sweep.model.clone(),
        cache_shape: sweep.shape.uniform,
        load,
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
    let messenger = Messenger::new(access)?;
    let listener = messenger.dial(address)?;
    // Whether shared pools can be mapped shows later, and may be so across containers too.
    if order.transport == Transport::PrivateMemory && !host_is_ours(listener.address().ip()) {
        return Err(Error::NoSharedMemory);
    }
    if !messenger.send(&listener, order)? {
        return Err(Error::Busy(address.into()));
    }
    let (pages, machine) = match messenger.receive(&listener, FILL_TIME)? {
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
