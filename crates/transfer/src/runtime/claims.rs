//! What the handles of claims and pulls ask for.

use std::{fmt, sync::Arc};

use super::{Core, PeerInfo, RequestStatus, WaitMode, copying::help_copy, core::Request};
use crate::{Error, Result, Ticket, os::clock::Time, protocol::PullOrder};

/// Which offer to claim, and how.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ClaimParameters {
    pub ticket: Ticket,
    pub readers: u32,
    pub wait_for_offer: bool,
}

/// What a claim and the transfer that is made from it both hold. Dropping it cancels the request.
pub(crate) struct OpenClaim {
    pub core: Arc<Core>,
    pub peer: Arc<PeerInfo>,
    pub status: Arc<RequestStatus>,
}

impl OpenClaim {
    /// With an order, the claim and its pull share a packet.
    pub fn new(
        core: &Arc<Core>,
        peer: &Arc<PeerInfo>,
        terms: ClaimParameters,
        order: Option<PullOrder>,
    ) -> Result<Self> {
        core.check_process()?;
        let pulls = order.is_some();
        let status = core.step(|state, now| {
            peer.check_open()?;
            let ClaimParameters { ticket, readers, wait_for_offer } = terms;
            let id = state.machine.claim(peer.link, ticket, readers, wait_for_offer, now)?;
            let status = Arc::new(RequestStatus::new(id));
            state.requests.insert(id, Request { status: status.clone(), siblings: Vec::new() });
            order.into_iter().for_each(|order| state.machine.pull(id, order, now));
            Ok::<_, Error>(status)
        })?;
        if pulls {
            core.mailboxes.wake_express();
        }
        Ok(Self { core: core.clone(), peer: peer.clone(), status })
    }

    /// Starts the parts of one pull, which fail together. The claims belong to one engine.
    pub fn pull(claims: &[Self], orders: Vec<PullOrder>) -> Result<()> {
        let (core, ids) = (&claims[0].core, Vec::from_iter(claims.iter().map(|it| it.status.id)));
        core.check_process()?;
        core.step(|state, now| {
            if !ids.iter().all(|id| state.requests.contains_key(id)) {
                // The error of the claim that has ended is the one that the transfer reports.
                return ids.iter().for_each(|&id| state.machine.fail(id, Error::Cancelled));
            }
            for (&id, order) in ids.iter().zip(orders) {
                state.requests.entry(id).and_modify(|it| it.siblings.clone_from(&ids));
                state.machine.pull(id, order, now);
            }
        });
        core.mailboxes.wake_express();
        Ok(())
    }

    pub fn cancel(&self) {
        self.core
            .step_unless_forked(|state, _| state.machine.fail(self.status.id, Error::Cancelled));
    }

    pub fn decline(&self) {
        self.core.step_unless_forked(|state, _| state.machine.decline(self.status.id));
    }

    /// From now on the request's layers are verified, and reported, as they land.
    pub fn watch_layers(&self) {
        if self.status.begin_watching_layers() {
            self.core.step_unless_forked(|state, _| state.machine.watch_layers(self.status.id));
        }
    }

    /// Lends the calling thread to small requests until these have ended, at most until `until`.
    /// Where it cannot help, it would only take a CPU from those that do the work.
    pub fn help_copy(claims: &[Self], until: Time) {
        if claims[0].peer.caller_can_copy {
            help_copy(&claims[0].core, until, || claims.iter().any(|it| !it.status.has_ended()));
        }
    }
}

impl Drop for OpenClaim {
    fn drop(&mut self) {
        if !self.status.has_ended() {
            self.cancel();
            self.status.wait(WaitMode::Forever);
        }
    }
}

impl fmt::Debug for OpenClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.peer.address, self.peer.transport)
    }
}
