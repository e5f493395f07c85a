use std::{fmt, sync::Arc, time::Duration};

use super::Peer;
use crate::{
    CudaStream, Error, Pages, Release, Result, Ticket,
    error::require,
    layout::PageMap,
    runtime::{Shared, State, Watch},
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

/// Pages on lease to readers. They may be reused once the offer is released.
///
/// Dropping the handle withdraws the offer and waits for the release, which needs no peer.
#[must_use = "dropping an offer withdraws it"]
pub struct Offer(Lease);

#[derive(Clone)]
struct Lease {
    shared: Arc<Shared>,
    ticket: Ticket,
    status: Arc<Watch<Option<Release>>>,
}

impl Offer {
    pub(super) fn open(
        shared: &Arc<Shared>,
        ticket: Ticket,
        pages: impl IntoIterator<Item = Pages>,
        OfferOptions { push_to, layer_by_layer }: &OfferOptions,
    ) -> Result<Self> {
        let ours = push_to.as_ref().is_none_or(|peer| Arc::ptr_eq(&peer.shared, shared));
        require!(ours, "the peer to push to belongs to another engine");
        let pages = Arc::new(PageMap::new(&shared.identity.layout, pages)?);
        let layers = if *layer_by_layer { 0 } else { u32::MAX };
        let status = Arc::new(Watch::default());
        shared.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            push_to.iter().try_for_each(Peer::check_open)?;
            let only_for = push_to.as_ref().map(|peer| peer.facts.link);
            state.machine.offer(ticket, pages, layers, only_for, now)?;
            state.offers.insert(ticket, status.clone());
            Ok(())
        })?;
        Ok(Self(Lease { shared: shared.clone(), ticket, status }))
    }

    /// The ticket that it was made under.
    pub fn ticket(&self) -> Ticket {
        self.0.ticket
    }

    /// Says that all layers up to and including `layer` are final. This renews the lease too.
    pub fn mark_ready(&self, layer: u32) {
        self.0.mark_ready(layer);
    }

    /// Like [`Offer::mark_ready`], once the work queued on `stream` so far has ended. It does not
    /// wait. The engine's pools must be on that stream's GPU.
    pub fn mark_ready_after(&self, layer: u32, stream: CudaStream) -> Result<()> {
        let lease = self.0.clone();
        let device = self.0.shared.identity.device();
        let device = device.ok_or_else(|| Error::Invalid("the pools are not on a GPU".into()))?;
        stream
            .then(device, move || lease.mark_ready(layer))
            .map_err(Error::system("wait for a stream"))
    }

    /// Takes the offer back: unfinished pulls fail, and the release follows within milliseconds.
    pub fn withdraw(&self) {
        self.0.shared.step(|state, _| {
            if self.0.is_open(state) {
                state.machine.withdraw(self.0.ticket);
            }
        });
    }

    /// Waits for the release.
    pub fn wait(&self) -> Release {
        self.0.status.wait_for_ever(|status| *status)
    }

    /// Waits up to `timeout` for the release. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Release> {
        self.0.status.wait(timeout, |status| *status)
    }
}

impl Lease {
    fn mark_ready(&self, layer: u32) {
        self.shared.step(|state, now| {
            if self.is_open(state) {
                state.machine.mark_ready(self.ticket, layer.saturating_add(1), now);
            }
        });
    }

    /// The ticket may since have been used for another offer.
    fn is_open(&self, state: &State) -> bool {
        state.offers.get(&self.ticket).is_some_and(|status| Arc::ptr_eq(status, &self.status))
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
        f.debug_tuple("Offer").field(&self.0.ticket).finish()
    }
}
