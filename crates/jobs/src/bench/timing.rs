//! The timed part of a sweep: the requests, one after another.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use kvferry_results::transfer::TransferRow;
use kvferry_transfer::{Codec, Engine, Pages, Peer, Pull, Receipt, Ticket, Transfer};

use super::Sweep;
use super::access::PATIENCE;
use super::cache::{Cache, Request};
use super::error::{Error, Result};
use super::rotation::{Rotation, Side, Stream};
use super::sweep::Sizes;

/// A request's deadline allows for a link as slow as this, in bytes a second.
const SLOWEST_LINK: u64 = 1_000_000;
/// Only for the progress bar: bytes a second, checking included.
const USUAL_SPEED: f64 = 2e9;

/// A receiver that is connected to its sender.
pub(super) struct Timing<'a> {
    pub sweep: &'a Sweep,
    pub sizes: Sizes,
    pub cache: &'a Cache,
    pub engine: &'a Engine,
    pub sender: &'a Peer,
    pub sender_pages: u32,
    pub codec: Codec,
    /// The offers that were announced and are not pulled yet: at most one for each stream.
    pub announced: Vec<Ticket>,
}

/// How far one stream has come.
struct Cursor {
    stream: Stream,
    index: u64,
    from: Rotation,
    to: Rotation,
}

impl Timing<'_> {
    /// One row for each request. `progress` is told the share that is done.
    pub fn run(&mut self, progress: &dyn Fn(f64)) -> Result<Vec<TransferRow>> {
        let Self { sweep, sizes, .. } = *self;
        let mut timed = self.cursor(Stream::Timed, 0..sizes.sweep_pages);
        let mut beside = self.cursor(Stream::Beside, sizes.sweep_pages..sizes.receiver_pages());
        let mut running: Option<(Request, Transfer)> = None;
        let cost = |tokens| {
            let bytes = f64::from(tokens) * sizes.geometry.token_bytes() as f64;
            bytes / USUAL_SPEED + sweep.gap.as_secs_f64()
        };
        let (mut done, whole) = (0.0, sweep.requests().map(cost).sum::<f64>());

        let mut rows = Vec::new();
        for tokens in sweep.requests() {
            progress(done / whole);
            let (request, ticket, pull) = self.next(&mut timed, tokens)?;
            if !rows.is_empty() {
                thread::sleep(sweep.gap);
            }
            if let Some(tokens) = sweep.beside
                && running.as_ref().is_none_or(|it| it.1.wait_timeout(Duration::ZERO).is_some())
            {
                self.conclude(running.take())?;
                let (request, ticket, pull) = self.next(&mut beside, tokens)?;
                running = Some((request, self.sender.pull(ticket, pull)?));
            }

            let (asked, clock) = (SystemTime::now(), Instant::now());
            let transfer = self.sender.pull(ticket, pull)?;
            let receipt = transfer.wait()?;
            let total = clock.elapsed();

            self.cache.check_and_clear(&request, self.sender_pages, &self.codec)?;
            tracing::debug!(tokens, ?total, "checked a request");
            rows.push(self.row(rows.len(), tokens, asked, total, &receipt));
            done += cost(tokens);
        }
        self.conclude(running)?;
        Ok(rows)
    }

    fn cursor(&self, stream: Stream, own_pages: Range<u32>) -> Cursor {
        let from = Rotation::new(0..self.sender_pages, self.sweep.placement, Side::Sender);
        let to = Rotation::new(own_pages, self.sweep.placement, Side::Receiver);
        Cursor { stream, index: 0, from, to }
    }

    /// A stream's next request, once the sender has offered it.
    fn next(&mut self, cursor: &mut Cursor, tokens: u32) -> Result<(Request, Ticket, Pull)> {
        let count = self.sizes.geometry.pages_for(tokens);
        let request = Request { tokens, from: cursor.from.take(count), to: cursor.to.take(count) };
        let bytes = u64::from(tokens) * self.sizes.geometry.token_bytes();
        let pull = Pull::new([Pages::new(request.to.iter().copied()).tokens(0..tokens)])
            .checksum(self.sweep.checksum)
            .codec(self.codec.clone())
            .timeout(PATIENCE + Duration::from_secs(bytes / SLOWEST_LINK));

        let ticket = cursor.stream.ticket(cursor.index);
        cursor.index += 1;
        while !self.announced.contains(&ticket) {
            self.announced.push(self.next_notice()?);
        }
        self.announced.retain(|&other| other != ticket);
        Ok((request, ticket, pull))
    }

    fn next_notice(&self) -> Result<Ticket> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            match self.engine.next_notice(Duration::from_millis(100)) {
                Some(notice) => return Ok(notice.ticket),
                None if !self.sender.is_connected() => return Err(Error::OtherSide("has gone")),
                None => {}
            }
        }
        Err(Error::OtherSide("has stopped answering"))
    }

    /// Waits for the request beside the sweep, and checks it like any other.
    fn conclude(&self, running: Option<(Request, Transfer)>) -> Result<()> {
        let Some((request, transfer)) = running else { return Ok(()) };
        transfer.wait()?;
        self.cache.check_and_clear(&request, self.sender_pages, &self.codec)
    }

    fn row(
        &self,
        index: usize,
        tokens: u32,
        asked: SystemTime,
        total: Duration,
        receipt: &Receipt,
    ) -> TransferRow {
        let unix = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|since| since.as_secs_f64())
        };
        let (total_s, wire_s) = (total.as_secs_f64(), receipt.wire.as_secs_f64());
        TransferRow {
            input_tokens_est: tokens.into(),
            total_bytes: receipt.bytes,
            pure_transfer_s: wire_s,
            rx_total_s: total_s,
            rx_overhead_s: total_s - wire_s,
            rx_t_start_unix: unix(asked),
            send_t_start_unix: unix(receipt.send_started),
            req_ids: vec![format!("bench-{index}")],
            transport: Some(self.sender.transport().to_string()),
            layout: Some(self.sweep.placement.name().into()),
            codec: (self.codec != Codec::Raw).then(|| self.codec.to_string()),
            wire_bytes: Some(receipt.wire_bytes),
            queue_s: Some(receipt.queue.as_secs_f64()),
            wire_s: Some(wire_s),
            // The receipt ends in the engine; waking this thread is part of completion too.
            completion_s: Some(total.saturating_sub(receipt.queue + receipt.wire).as_secs_f64()),
            ..TransferRow::default()
        }
    }
}
