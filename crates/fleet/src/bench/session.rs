//! A receiver that is connected to its senders: what it does for any one request.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use kvferry_codecs::calibrated::Synthetic;
use kvferry_kernels::on_this_thread;
use kvferry_results::transfer::TransferRow;
use kvferry_transfer::{Codec, Engine, Peer, Pull, Receipt, Ticket};

use super::access::TIMEOUT;
use super::cache::{Cache, Request};
use super::error::{Error, Result};
use super::geometry::{Extent, Ids};
use super::rotation::{Rotation, Side, Stream};
use super::sizes::Sizes;
use super::{Sweep, calibrated};

/// A request's deadline allows for a link as slow as this, in bytes a second.
const SLOWEST_LINK: u64 = 1_000_000;

pub(super) struct Session<'a> {
    pub sweep: &'a Sweep,
    pub sizes: &'a Sizes,
    pub cache: Cache,
    pub engine: Engine,
    pub codec: Codec,
    /// For the calibrated codec: what the senders' pools hold, and a copy of them.
    pub source: Option<(Synthetic<'a>, Cache)>,
    /// The offers that were announced and are not pulled yet, each with its sender's id.
    pub announced: Mutex<HashSet<(u128, Ticket)>>,
}

/// One sender, as the receiver knows it.
pub(super) struct Link {
    pub peer: Peer,
    pub pool: Extent,
    /// Its place among the links to its listener.
    pub number: u32,
}

/// How far one stream has come.
pub(super) struct Cursor<'a> {
    pub link: &'a Link,
    stream: Stream,
    index: u64,
    from: Rotation,
}

impl Cursor<'_> {
    fn offer(&self) -> (u128, Ticket) {
        (self.link.peer.id(), self.stream.ticket(self.index))
    }
}

impl Session<'_> {
    pub fn cursor<'a>(&self, link: &'a Link, stream: Stream) -> Cursor<'a> {
        let side = Side::Sender(stream);
        let from = Rotation::whole(&link.pool.pages, self.sweep.placement, side);
        let from = from.by_position(self.source.is_some());
        Cursor { link, stream, index: 0, from }
    }

    /// Whether the sender has offered a stream's next request, or does so within `patience`.
    pub fn is_offered(&self, cursor: &Cursor, patience: Duration) -> Result<bool> {
        let mut announced = self.announced.lock().expect("no holder of this lock panics");
        let began = Instant::now();
        while !announced.contains(&cursor.offer()) {
            let left = patience.saturating_sub(began.elapsed());
            match self.engine.next_notice(left.min(Duration::from_millis(100))) {
                Some(notice) => drop(announced.insert((notice.peer.id(), notice.ticket))),
                None if !cursor.link.peer.is_connected() => {
                    return Err(Error::OtherSide("has gone"));
                }
                None if left.is_zero() => return Ok(false),
                None => {}
            }
        }
        Ok(true)
    }

    pub fn await_offer(&self, cursor: &Cursor) -> Result<()> {
        let offered = self.is_offered(cursor, TIMEOUT)?;
        offered.then_some(()).ok_or(Error::OtherSide("has stopped answering"))
    }

    /// A stream's next request, into the pages `to`, once the sender has offered it.
    pub fn next(&self, at: &mut Cursor, tokens: u32, to: Ids) -> Result<(Request, Ticket, Pull)> {
        self.await_offer(at)?;
        let (offer, geometry) = (at.offer(), &self.sizes.geometry);
        self.announced.lock().expect("no holder of this lock panics").remove(&offer);
        at.index += 1;
        let bytes = geometry.bytes(&geometry.pages_for(tokens));
        let pull = Pull::new(geometry.lists(tokens, &to))
            .prompt_tokens(tokens)
            .checksum(self.sweep.checksum)
            .codec(self.codec.clone())
            .timeout(TIMEOUT + Duration::from_secs(bytes / SLOWEST_LINK));
        Ok((Request { tokens, from: at.from.take(geometry, tokens), to }, offer.1, pull))
    }

    /// Checks what has landed, and clears it, so that no later request can pass on its leftovers.
    pub fn check(&self, request: &Request, link: &Link) -> Result<()> {
        if let Some((synthetic, source)) = &self.source {
            // On this thread alone, which under load leaves the CPUs to the transfers.
            on_this_thread(|| calibrated::check(&self.cache, source, *synthetic, request))?;
        }
        self.cache.check_and_clear(request, &link.pool, &self.codec)?;
        tracing::debug!(tokens = request.tokens, "checked a request");
        Ok(())
    }

    pub fn row(&self, index: usize, link: &Link, tokens: u32, times: &Times) -> TransferRow {
        let Times { asked, held, total, receipt } = times;
        let unix = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|since| since.as_secs_f64())
        };
        let (total_s, wire_s) = (total.as_secs_f64(), receipt.wire.as_secs_f64());
        let queue = *held + receipt.queue;
        TransferRow {
            input_tokens_est: tokens.into(),
            total_bytes: receipt.bytes,
            pure_transfer_s: wire_s,
            rx_total_s: total_s,
            rx_overhead_s: total_s - wire_s,
            rx_t_start_unix: unix(*asked),
            send_t_start_unix: unix(receipt.send_started),
            req_ids: vec![format!("bench-{index}")],
            transport: Some(link.peer.transport().to_string()),
            layout: Some(self.sweep.placement.name().into()),
            codec: (self.codec != Codec::Raw).then(|| self.codec.to_string()),
            wire_bytes: Some(receipt.wire_bytes),
            queue_s: Some(queue.as_secs_f64()),
            wire_s: Some(wire_s),
            // The receipt ends in the engine; waking this thread is part of completion too.
            completion_s: Some(total.saturating_sub(queue + receipt.wire).as_secs_f64()),
            ..TransferRow::default()
        }
    }
}

/// One request by the receiver's clock.
pub(super) struct Times {
    pub asked: SystemTime,
    /// From then until the engine was called.
    pub held: Duration,
    pub total: Duration,
    pub receipt: Receipt,
}
