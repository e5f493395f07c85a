//! How a receiver learns that what landed is right.
//!
//! A one-sided read may come after a release, and a sender pads a slice whose offer has ended. So
//! only evidence from after the last byte left the sender's pages counts, and no clock is evidence.
//! It is either the sender's word, or the offer's generation still standing in its directory.

use super::{
    Digest, JobId, LinkId, Machine, Message, Output, Release, RequestId, Slice, Time, Violation,
    claims::Claim,
};
use crate::Error;

/// The receiver's side.
impl Machine {
    /// From now on, reports the pull's layers as they become certain.
    pub fn watch_layers(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        request.watches_layers = true;
        let (link, id) = (request.link, request.id);
        self.verify_layers(link, id);
    }

    pub(super) fn finish_landed(&mut self, slice: &Slice, digest: Digest, now: Time) {
        let JobId { link, id, .. } = slice.work.job;
        let Some(request) = self.request_on(link, id) else { return };
        request.progress_at = now;
        let Some(pull) = &mut request.pull else { return };
        pull.landed.insert(slice.pieces.clone());
        pull.digest.merge(digest);
        self.verify_if_landed(link, id, now);
        self.verify_layers(link, id);
    }

    pub(super) fn verify_if_landed(&mut self, link: LinkId, id: RequestId, now: Time) {
        let pull = self.pull_on(link, id);
        let Some(pull) = pull.filter(|it| it.landed.prefix() == it.work.plan.pieces) else {
            return;
        };
        pull.landed_at = Some(now);
        match self.is_still_published(link, id) {
            None => {
                self.send(link, Message::Done { id });
                self.succeed_if_confirmed(link, id, now);
            }
            Some(true) => {
                self.send(link, Message::Done { id });
                self.succeed(id, now, now);
            }
            // Only the sender knows what became of the offer.
            Some(false) => self.ask_sender(link, id, 0),
        }
    }

    fn verify_layers(&mut self, link: LinkId, id: RequestId) {
        let all_layers = self.limits.layers;
        let request = self.request_on(link, id).filter(|request| request.watches_layers);
        let Some(pull) = request.and_then(|it| it.pull.as_mut()) else { return };
        let landed = pull.work.plan.layer_of(pull.landed.prefix()).min(all_layers);
        if landed <= pull.layers.verified {
            return;
        }
        match self.is_still_published(link, id) {
            None => self.ask_sender(link, id, landed),
            Some(true) => self.report_layers(link, id, landed),
            Some(false) => {}
        }
    }

    /// `None` if the pull did not come from the directory.
    fn is_still_published(&mut self, link: LinkId, id: RequestId) -> Option<bool> {
        let (ticket, generation) = self.pull_on(link, id)?.published?;
        Some(self.links[&link].terms.directory.as_ref()?.is_current(ticket, generation))
    }

    /// One question at a time.
    fn ask_sender(&mut self, link: LinkId, id: RequestId, layers: u32) {
        if let Some(pull) = self.pull_on(link, id).filter(|pull| pull.layers.asked.is_none()) {
            pull.layers.asked = Some(layers);
            self.send(link, Message::Check { id, layers });
        }
    }

    pub(super) fn on_checked(
        &mut self,
        link: LinkId,
        id: RequestId,
        digest: u64,
    ) -> Result<(), Violation> {
        let Some(pull) = self.pull_on(link, id) else { return Ok(()) };
        let layers = pull.layers.asked.take().ok_or(Violation("an answer to no question"))?;
        if pull.published.is_some() {
            // The sender vouches for a newer offer under the same ticket, not for the one we read.
            self.fail(id, Error::Withdrawn);
        } else if digest == pull.digest.below(layers) {
            self.report_layers(link, id, layers);
            self.verify_layers(link, id);
        } else {
            self.fail(id, Error::ChecksumMismatch);
        }
        Ok(())
    }

    fn report_layers(&mut self, link: LinkId, id: RequestId, layers: u32) {
        if let Some(pull) = self.pull_on(link, id) {
            pull.layers.verified = layers;
            self.outputs.push_back(Output::Landed(id.claim(), layers));
        }
    }

    pub(super) fn on_confirm(
        &mut self,
        link: LinkId,
        id: RequestId,
        digest: u64,
        now: Time,
    ) -> Result<(), Violation> {
        let Some(pull) = self.pull_on(link, id) else { return Ok(()) };
        // A sender cannot know when a reader that copies has ended, unless it is told.
        if pull.slicer.is_some() && (pull.landed_at.is_none() || pull.published.is_some()) {
            return Err(Violation("a confirmation that was not asked for"));
        }
        pull.confirmation = Some(digest);
        self.succeed_if_confirmed(link, id, now);
        Ok(())
    }

    fn succeed_if_confirmed(&mut self, link: LinkId, id: RequestId, now: Time) {
        let Some(pull) = self.pull_on(link, id) else { return };
        let Some((landed, digest)) = pull.landed_at.zip(pull.confirmation) else { return };
        if digest == pull.digest.total() {
            self.succeed(id, landed, now);
        } else {
            self.fail(id, Error::ChecksumMismatch);
        }
    }
}

/// The sender's side.
impl Machine {
    pub(super) fn on_done(&mut self, link: LinkId, id: RequestId) -> Result<(), Violation> {
        match self.claim_mut(link, id).map(|claim| &mut claim.pull) {
            None => {}
            Some(Some(pull)) => {
                pull.done = true;
                self.confirm_if_due(link, id);
            }
            // The reader succeeded before it heard of the restart.
            Some(None) if id != id.claim() => self.end_claim(link, id, Release::Delivered),
            Some(None) => return Err(Violation("the end of a pull that never began")),
        }
        Ok(())
    }

    pub(super) fn on_check(
        &mut self,
        link: LinkId,
        id: RequestId,
        layers: u32,
    ) -> Result<(), Violation> {
        if let Some(claim) = self.claim_mut(link, id) {
            claim.pull.as_mut().ok_or(Violation("a check of a pull that never began"))?.check =
                Some(layers);
            self.confirm_if_due(link, id);
        }
        Ok(())
    }

    pub(super) fn finish_sent(&mut self, slice: &Slice, digest: Digest) {
        let JobId { link, id, .. } = slice.work.job;
        // A slice that is sent again has been summed already.
        if let Some(pull) = self.pull_mut(link, id)
            && pull.handled.insert(slice.pieces.clone())
        {
            pull.digest.merge(digest);
            self.confirm_if_due(link, id);
        }
    }

    /// A claim that still exists has held its offer all along, so what the reader has is right.
    pub(super) fn confirm_if_due(&mut self, link: LinkId, id: RequestId) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let claim = state.claims.get_mut(&id.claim()).filter(|claim| claim.attached);
        let Some(Claim { ticket, pull: Some(pull), .. }) = claim else { return };
        let (pieces, handled) = (pull.plan.pieces, pull.handled.prefix());
        let summed = if pull.checksum { handled } else { pieces };
        // What was sent is a copy, so the reader need not ask. With failover it may be sent again.
        let is_sent = !pull.one_sided && !state.terms.failover && handled == pieces;
        let is_due =
            (is_sent || (pull.done && summed == pieces)) && !self.offers.open[ticket].is_growing();
        let check = pull.check.take_if(|it| summed >= pull.plan.pieces_below(*it));
        let checked =
            check.map(|layers| Message::Checked { id, digest: pull.digest.below(layers) });
        let confirms = is_due && !std::mem::replace(&mut pull.confirmed, true);
        let confirm = confirms.then(|| Message::Confirm { id, digest: pull.digest.total() });
        let is_over = pull.done && pull.confirmed;
        checked.into_iter().chain(confirm).for_each(|message| self.send(link, message));
        if is_over {
            self.end_claim(link, id, Release::Delivered);
        }
    }
}
