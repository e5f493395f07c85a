//! How a receiver learns that what landed is right.
//!
//! A one-sided read may come after a release, and a sender pads a slice whose offer has ended. So only
//! evidence from after the last byte landed counts, and no clock is evidence. It is either the sender's
//! answer to a later question, or the offer's generation still standing in the sender's directory.

use super::{
    Digest, JobId, LinkId, Machine, Message, Output, Release, RequestId, Slice, Time, Violation,
};
use crate::Error;

/// The receiver's side.
impl Machine {
    /// From now on, reports the pull's layers as they become certain.
    pub fn watch_layers(&mut self, id: RequestId) {
        let Some(link) = self.requests.get(&id).map(|request| request.link) else { return };
        if let Some(pull) = self.pull_on(link, id) {
            pull.layers.wanted = true;
            self.verify_layers(link, id);
        }
    }

    pub(super) fn finish_landed(&mut self, slice: &Slice, digest: Digest, now: Time) {
        let JobId { link, id, .. } = slice.work.job;
        let Some(pull) = self.pull_on(link, id) else { return };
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
            None => self.send(link, Message::Done { id }),
            Some(true) => {
                self.send(link, Message::Done { id });
                self.succeed(id, now, now);
            }
            // Only the sender knows what became of the offer.
            Some(false) => self.ask_sender(link, id, 0),
        }
    }

    fn verify_layers(&mut self, link: LinkId, id: RequestId) {
        let Some(pull) = self.pull_on(link, id).filter(|it| it.landed_at.is_none()) else { return };
        let landed = pull.work.plan.layer_of(pull.landed.prefix());
        if !pull.layers.wanted || landed <= pull.layers.verified {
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
            self.outputs.push_back(Output::Landed(id, layers));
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
        let landed = pull.landed_at.filter(|_| pull.published.is_none());
        let landed = landed.ok_or(Violation("a confirmation that was not asked for"))?;
        if digest == pull.digest.total() {
            self.succeed(id, landed, now);
        } else {
            self.fail(id, Error::ChecksumMismatch);
        }
        Ok(())
    }
}

/// The sender's side.
impl Machine {
    pub(super) fn on_done(&mut self, link: LinkId, id: RequestId) -> Result<(), Violation> {
        if let Some(claim) = self.claim_mut(link, id) {
            claim.pull.as_mut().ok_or(Violation("the end of a pull that never began"))?.done = true;
            self.confirm_if_due(link, id);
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
            && pull.summed.insert(slice.pieces.clone())
        {
            pull.digest.merge(digest);
            self.confirm_if_due(link, id);
        }
    }

    /// A claim that still exists has held its offer all along, so what the reader has is right.
    pub(super) fn confirm_if_due(&mut self, link: LinkId, id: RequestId) {
        let claim = self.claim_mut(link, id).filter(|claim| claim.attached);
        let Some(pull) = claim.and_then(|claim| claim.pull.as_mut()) else { return };
        let summed = if pull.checksum { pull.summed.prefix() } else { pull.plan.pieces };
        if pull.done && summed == pull.plan.pieces {
            let digest = pull.digest.total();
            self.send(link, Message::Confirm { id, digest });
            self.end_claim(link, id, Release::Delivered);
        } else if let Some(layers) = pull.check.take_if(|it| summed >= pull.plan.pieces_below(*it))
        {
            let digest = pull.digest.below(layers);
            self.send(link, Message::Checked { id, digest });
        }
    }
}
