//! The timed part of a load. One thread starts requests as they arrive and sees them end, as a
//! serving loop would; others check what has landed.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use kvferry_results::transfer::TransferRow;
use kvferry_transfer::{CompletionQueue, Outcome};

use super::cache::Request;
use super::error::Result;
use super::geometry::Ids;
use super::load::{MAX_SPAN, ScheduledRequest};
use super::rotation::{Rotation, Side, Stream};
use super::session::{Link, Session, Times};

/// Lets the senders make their first offers before the first arrival.
const LEAD_TIME: Duration = Duration::from_millis(100);
/// How often a request that is held back looks for pages or for its offer.
const RETRY: Duration = Duration::from_micros(200);
/// The most threads that check. One alone cannot keep up with the engine.
const CHECKERS: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The receiver's pages that no request holds, for each group, longest free first.
struct FreePages(Vec<VecDeque<u32>>);

impl FreePages {
    fn take(&mut self, counts: &[u32]) -> Option<Ids> {
        let enough = self.0.iter().zip(counts).all(|(free, &count)| free.len() >= count as usize);
        let groups = self.0.iter_mut().zip(counts);
        enough.then(|| groups.map(|(free, &it)| free.drain(..it as usize).collect()).collect())
    }

    fn give(&mut self, ids: Ids) {
        self.0.iter_mut().zip(ids).for_each(|(free, ids)| free.extend(ids));
    }
}

/// One row for each request, and how many of them had to wait for pages.
pub(super) fn on_schedule(
    session: &Session,
    links: &[Link],
    schedule: &[ScheduledRequest],
    progress: &dyn Fn(f64),
) -> Result<(Vec<TransferRow>, usize)> {
    let mut cursors =
        Vec::from_iter(links.iter().map(|link| session.cursor(link, Stream::Timed(link.number))));
    let order = Rotation::whole(&session.sizes.timed, session.sweep.placement, Side::Receiver);
    let mut free = FreePages(order.order.into_iter().map(Into::into).collect());
    let (queue, mut running) = (CompletionQueue::new()?, HashMap::new());
    let mut rows = vec![TransferRow::default(); schedule.len()];
    let (mut started, mut ended, mut short_of_pages) = (0, 0, 0);
    let mut last_shortage = None;
    let (landed, to_check) = mpsc::channel::<(Request, &Link)>();
    let to_check = &Mutex::new(to_check);
    let (done, checked) = mpsc::channel();

    thread::scope(|scope| {
        for done in vec![done; thread::available_parallelism().map_or(1, usize::from).min(CHECKERS)]
        {
            let next = || to_check.lock().ok()?.recv().ok();
            scope.spawn(move || {
                // The check is no part of a transfer, so it takes only the CPU that is left over.
                let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
                let check = |(request, link)| session.check(&request, link).map(|()| request.to);
                std::iter::from_fn(next).map(check).try_for_each(|it| done.send(it)).is_ok()
            });
        }
        let (landed, checked) = (landed, checked);
        let (wall, clock) = (SystemTime::now() + LEAD_TIME, Instant::now() + LEAD_TIME);
        while ended < schedule.len() {
            checked.try_iter().try_for_each(|pages| pages.map(|pages| free.give(pages)))?;
            let mut pause = LONGEST_PAUSE;
            if let Some(&ScheduledRequest { at, tokens, sender }) = schedule.get(started) {
                let (cursor, now) = (&mut cursors[sender], Instant::now());
                if now < clock + at {
                    pause = pause.min(clock + at - now);
                } else if !running.is_empty() && !session.is_offered(cursor, Duration::ZERO)? {
                    pause = RETRY;
                } else if let Some(to) = free.take(&session.sizes.geometry.pages_for(tokens)) {
                    let (request, ticket, pull) = session.next(cursor, tokens, to)?;
                    let held = (clock + at).elapsed();
                    // It may get any small share of the link. A dead sender shows by itself.
                    let transfer = cursor.link.peer.pull(ticket, pull.timeout(MAX_SPAN))?;
                    queue.watch_transfer(&transfer, started as u64);
                    running.insert(started, (request, held, transfer));
                    short_of_pages += usize::from(last_shortage.is_some_and(|it| it >= clock + at));
                    (started, pause) = (started + 1, Duration::ZERO);
                } else {
                    (last_shortage, pause) = (Some(now), RETRY);
                }
            }
            let (completions, now) = (queue.wait(pause)?, Instant::now());
            for completion in completions {
                let Outcome::Transfer(receipt) = completion.outcome else { continue };
                let index = completion.key as usize;
                let (request, held, _) = running.remove(&index).expect("it ends only once");
                let ScheduledRequest { at, tokens, sender } = schedule[index];
                let (asked, total) = (wall + at, now - (clock + at));
                let times = Times { asked, held, total, receipt: receipt? };
                rows[index] = session.row(index, &links[sender], tokens, &times);
                landed
                    .send((request, &links[sender]))
                    .expect("the receiving end outlives this loop");
                ended += 1;
                progress(ended as f64 / schedule.len() as f64);
            }
        }
        drop(landed);
        checked.into_iter().try_for_each(|pages| pages.map(drop))
    })?;
    Ok((rows, short_of_pages))
}
