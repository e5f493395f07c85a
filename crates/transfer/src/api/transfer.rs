use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use crate::{
    Error, Result,
    os::clock::{self, Time},
    protocol::PullTimeline,
    runtime::{OpenClaim, PeerInfo, RequestStatus, WaitMode},
};

/// How long after the call a waiter stays awake, to help copy a small transfer.
const SPIN_TIME: Time = 600_000;

/// A pull in progress. It is also a future of its end.
///
/// Dropping it cancels the pull, and returns once nothing can write to its pages any more. That
/// takes at most one slice's time, or over UCX a second, whatever the peer does.
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    claims: Vec<OpenClaim>,
    pub(super) progress: Progress,
}

/// Proof that every byte landed, and where the time went. The three phases add up to the whole.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The payload's size.
    pub bytes: u64,
    /// Its size after the codec, scales included.
    pub wire_bytes: u64,
    /// From the call until the first payload copy or send began. Between hosts the request's
    /// flight is taken as half the round trip that was measured at connect.
    pub queue: Duration,
    /// From then until the last byte landed.
    pub wire: Duration,
    /// From then until the sender had confirmed its lease.
    pub completion: Duration,
    /// From the call until its stream was finished, which overlaps the phases. Zero if it had been
    /// by then, or if the offer is no stream.
    pub streaming: Duration,
    /// When the first payload copy or send began, by the wall clock of the host that did it.
    pub send_started: SystemTime,
}

impl Transfer {
    pub(super) fn new(claims: Vec<OpenClaim>, began: Time) -> Self {
        let parts = claims.iter().map(|it| (it.status.clone(), it.peer.clone())).collect();
        Self { claims, progress: Progress { parts, began } }
    }

    /// Waits for the end, which comes by the pull's deadline.
    pub fn wait(&self) -> Result<Receipt> {
        self.wait_timeout(Duration::MAX).expect("a wait without a deadline ends in an answer")
    }

    /// Waits up to `timeout` for the end. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Receipt>> {
        let patience = WaitMode::for_at_most(timeout);
        let until = clock::now().saturating_add(clock::nanos(timeout));
        OpenClaim::help_copy(&self.claims, until.min(self.progress.began + SPIN_TIME));
        self.progress.end(patience)
    }

    /// Waits until all layers up to and including `layer` have landed.
    ///
    /// They are then as right as those of a finished pull, checksum included, whatever becomes of
    /// the later ones. An error means that the pull has ended.
    pub fn wait_for_layer(&self, layer: u32) -> Result<()> {
        self.wait_for_layer_timeout(layer, Duration::MAX)
            .expect("a wait without a deadline ends in an answer")
    }

    /// Like [`Transfer::wait_for_layer`], for up to `timeout`. A zero timeout polls.
    pub fn wait_for_layer_timeout(&self, layer: u32, timeout: Duration) -> Option<Result<()>> {
        self.watch_layers().layer(layer, WaitMode::for_at_most(timeout))
    }

    /// Like [`Transfer::wait_for_layer`], as a future. Dropping it leaves the pull running.
    pub async fn layer(&self, layer: u32) -> Result<()> {
        let progress = self.watch_layers();
        poll_fn(|task| {
            progress.layer(layer, WaitMode::Wake(task.waker())).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Asks for the end. The pages are the caller's again once a wait has returned it.
    pub fn cancel(&self) {
        self.claims.iter().for_each(OpenClaim::cancel);
    }

    pub(super) fn watch_layers(&self) -> &Progress {
        self.claims.iter().for_each(OpenClaim::watch_layers);
        &self.progress
    }
}

/// The engine's threads do the work, so any executor will do.
impl Future for Transfer {
    type Output = Result<Receipt>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.progress.end(WaitMode::Wake(task.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

/// A view of a transfer that does not keep it going.
#[derive(Debug, Clone)]
pub(super) struct Progress {
    parts: Vec<(Arc<RequestStatus>, Arc<PeerInfo>)>,
    began: Time,
}

impl Progress {
    pub fn end(&self, patience: WaitMode<'_>) -> Option<Result<Receipt>> {
        let ends = self.parts.iter().map(|part| part.0.wait(patience));
        Some(self.conclude(ends.collect::<Option<_>>()?))
    }

    pub fn layer(&self, layer: u32, patience: WaitMode<'_>) -> Option<Result<()>> {
        for (status, _) in &self.parts {
            if !status.wait_for_layer(layer, patience)? {
                return self.end(patience).map(|end| end.map(drop));
            }
        }
        Some(Ok(()))
    }

    fn conclude(&self, ends: Vec<Result<PullTimeline>>) -> Result<Receipt> {
        let errors = ends.iter().filter_map(|end| end.as_ref().err());
        // Parts that were cancelled because another failed do not name the cause.
        if let Some(error) = errors.min_by_key(|&error| *error == Error::Cancelled) {
            return Err(error.clone());
        }
        let parts = || ends.iter().flatten().zip(&self.parts);
        let (first, source) = parts()
            .min_by_key(|(timeline, _)| (timeline.bytes == 0, timeline.started))
            .expect("a transfer has a part");
        let landed = parts().fold(first.started, |last, (timeline, _)| last.max(timeline.landed));
        let confirmed = parts().fold(landed, |last, (timeline, _)| last.max(timeline.confirmed));
        let unix = match first.sender_started {
            Some(started) => source.1.clock_origin.saturating_add(started),
            None => clock::origin() + first.started,
        };
        Ok(Receipt {
            bytes: parts().map(|(timeline, _)| timeline.bytes).sum(),
            wire_bytes: parts().map(|(timeline, _)| timeline.wire_bytes).sum(),
            queue: Duration::from_nanos(first.started - self.began),
            wire: Duration::from_nanos(landed - first.started),
            completion: Duration::from_nanos(confirmed - landed),
            streaming: Duration::from_nanos(
                parts().map(|(it, _)| it.finished - it.asked).max().unwrap_or(0),
            ),
            send_started: SystemTime::UNIX_EPOCH + Duration::from_nanos(unix),
        })
    }
}
