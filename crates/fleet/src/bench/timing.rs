//! The timed part of a sweep: the requests, one after another.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use kvferry_results::transfer::TransferRow;
use kvferry_transfer::Transfer;

use super::cache::Request;
use super::error::Result;
use super::rotation::{Rotation, Side, Stream};
use super::session::{Link, Session, Times};

/// Only for the progress bar: bytes a second, checking included.
const USUAL_SPEED: f64 = 2e9;

/// One row for each request. `progress` is told the share that is done.
pub(super) fn in_turn(
    session: &Session,
    link: &Link,
    progress: &dyn Fn(f64),
) -> Result<Vec<TransferRow>> {
    let Session { sweep, sizes, .. } = *session;
    let [mut timed, mut beside] =
        [Stream::Timed(link.number), Stream::Beside].map(|stream| session.cursor(link, stream));
    let mut pages = Rotation::whole(&sizes.timed, sweep.placement, Side::Receiver);
    let rest = sizes.timed.iter().zip(&sizes.receiver).map(|(&first, &end)| first..end);
    let mut beside_pages = Rotation::new(rest, sweep.placement, Side::Receiver);
    // The request beside the sweep is checked like any other.
    let conclude = |running: Option<(Request, Transfer)>| {
        let Some((request, transfer)) = running else { return Ok(()) };
        transfer.wait()?;
        session.check(&request, link)
    };
    let cost = |tokens| sweep.shape.bytes(tokens) as f64 / USUAL_SPEED + sweep.gap.as_secs_f64();
    let (mut done, whole) = (0.0, sweep.requests().map(cost).sum::<f64>());

    let (mut rows, mut running) = (Vec::new(), None::<(Request, Transfer)>);
    for tokens in sweep.requests() {
        progress(done / whole);
        let to = pages.take(&sizes.geometry, tokens);
        let (request, ticket, pull) = session.next(&mut timed, tokens, to)?;
        if !rows.is_empty() {
            thread::sleep(sweep.gap);
        }
        if let Some(tokens) = sweep.beside
            && running.as_ref().is_none_or(|it| it.1.wait_timeout(Duration::ZERO).is_some())
        {
            conclude(running.take())?;
            let to = beside_pages.take(&sizes.geometry, tokens);
            let (request, ticket, pull) = session.next(&mut beside, tokens, to)?;
            running = Some((request, link.peer.pull(ticket, pull)?));
        }

        let (asked, clock) = (SystemTime::now(), Instant::now());
        let transfer = link.peer.pull(ticket, pull)?;
        let receipt = transfer.wait()?;
        let times = Times { asked, held: Duration::ZERO, total: clock.elapsed(), receipt };

        session.check(&request, link)?;
        rows.push(session.row(rows.len(), link, tokens, &times));
        done += cost(tokens);
    }
    conclude(running)?;
    Ok(rows)
}
