use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::Peer;
use crate::{
    CudaStream, Release, Result, Ticket,
    error::require,
    protocol::OfferKind,
    runtime::{EngineRuntime, GpuMarks, OpenOffer, WaitMode},
};

/// Variations on an offer.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct OfferOptions {
    /// Sends this peer a [`Notice`](crate::Notice), and lets no other pull the offer.
    pub push_to: Option<Peer>,
    /// No layer is read until [`Offer::mark_ready`] says so.
    pub layer_by_layer: bool,
}

/// Pages on lease to readers. They may be reused once the offer is released. It is also a
/// future of that release.
///
/// Dropping the handle withdraws the offer and waits for the release, which needs no peer.
#[must_use = "dropping an offer withdraws it"]
pub struct Offer {
    pub(super) open: OpenOffer,
    pub(super) gpu_marks: Arc<GpuMarks>,
}

impl Offer {
    pub(super) fn open(
        EngineRuntime { core, gpu_marks, .. }: &EngineRuntime,
        ticket: Ticket,
        kind: OfferKind,
        push_to: Option<&Peer>,
    ) -> Result<Self> {
        let ours = push_to.is_none_or(|peer| Arc::ptr_eq(&peer.core, core));
        require!(ours, "the peer to push to belongs to another engine");
        let open = OpenOffer::new(core, ticket, kind, push_to.map(|peer| &*peer.info))?;
        Ok(Self { open, gpu_marks: gpu_marks.clone() })
    }

    /// The ticket that it was made under.
    pub fn ticket(&self) -> Ticket {
        self.open.status.ticket
    }

    /// Says that all layers up to and including `layer` are final, in the pages that it has
    /// now. This renews the lease too.
    pub fn mark_ready(&self, layer: u32) {
        OpenOffer::mark(&self.open.core, &[&self.open], Some(layer.saturating_add(1)));
    }

    /// Like [`Offer::mark_ready`], once the work queued on `stream` so far has ended. It does not
    /// wait, or hold up the stream. The engine's pools must be on that stream's GPU.
    pub fn mark_ready_after(&self, layer: u32, stream: CudaStream) -> Result<()> {
        self.gpu_marks.mark_after(&[&self.open], Some(layer.saturating_add(1)), stream)
    }

    /// Takes the offer back: unfinished pulls fail, and the release follows within milliseconds.
    pub fn withdraw(&self) {
        self.open.withdraw();
    }

    /// Waits for the release.
    pub fn wait(&self) -> Release {
        self.wait_timeout(Duration::MAX).expect("a wait without a deadline ends in an answer")
    }

    /// Waits up to `timeout` for the release. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Release> {
        self.open.status.wait(WaitMode::for_at_most(timeout))
    }
}

/// The engine's threads do the work, so any executor will do.
impl Future for Offer {
    type Output = Release;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Release> {
        self.open.status.wait(WaitMode::Wake(task.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.withdraw();
        self.wait();
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Offer").field(&self.open.status.ticket).finish()
    }
}
