//! Slices on data lanes, and sending them again when a lane is lost.
//!
//! Both ends count a lane's slices. When it fails, each says how many it got whole, and the other
//! repeats the rest elsewhere. So every slice lands exactly once.

use super::{
    Class, JobId, LaneId, LinkId, Machine, Message, Output, PagePermit, Queue, Slice, SliceHeader,
    Time, Violation,
    state::{Lane, Lanes},
};

/// Bounds the memory of a link whose peer names lanes at random.
const MAX_CLOSED_RANGES: usize = 1 << 16;

impl Machine {
    /// False if the link is closed, or the lane's number has been used.
    pub fn open_lane(&mut self, link: LinkId, lane: LaneId) -> bool {
        let Some(Lanes { open, closed }) = self.links.get_mut(&link).map(|it| &mut it.lanes) else {
            return false;
        };
        let fresh = !closed.contains(lane.0.into()) && !open.contains_key(&lane);
        fresh && open.insert(lane, Lane::default()).is_none()
    }

    /// The next slice for a lane, which must then send it, with its header except for the length.
    pub fn next_slice_on(
        &mut self,
        link: LinkId,
        lane: LaneId,
        class: Class,
        now: Time,
    ) -> Option<(SliceHeader, Slice, PagePermit)> {
        self.lane_mut(link, lane).filter(|lane| !lane.closed_by_peer)?;
        let slice = self.next_slice(Queue::Wire(link, class), now)?;
        let job @ JobId { id, .. } = slice.work.job;
        let (entry, failover) = (self.enter(job)?, self.links[&link].terms.failover);
        let counts = self.lane_mut(link, lane)?;
        let number = counts.sent;
        counts.sent += 1;
        let pull = self.pull_mut(link, id)?;
        if failover {
            pull.sent.push((lane, number, slice.pieces.clone()));
        }
        let waited = pull.asked..pull.started.unwrap_or(now);
        Some((SliceHeader { id, pieces: slice.pieces.clone(), bytes: 0, waited }, slice, entry))
    }

    /// Where an announced slice goes; `None` if its request has ended and it is to be skipped.
    pub fn accept_slice(
        &mut self,
        link: LinkId,
        lane: LaneId,
        header: &SliceHeader,
        now: Time,
    ) -> Result<Option<Slice>, Violation> {
        let most_bytes = self.limits.slice_bytes;
        let Some(counts) = self.lane_mut(link, lane) else { return Ok(None) };
        counts.received += 1;
        let Some(pull) = self.pull_on(link, header.id) else { return Ok(None) };
        let (pieces, plan) = (header.pieces.clone(), &pull.work.plan);
        if pull.cut_short.extract_if(.., |slice| *slice == pieces).count() == 0 {
            let valid = pull.slicer.is_none()
                && !pieces.is_empty()
                && pieces.end <= plan.pieces
                && pieces.end <= plan.slice_end(pieces.start, most_bytes)
                && pull.announced.insert(pieces.clone());
            if !valid {
                return Err(Violation("a slice that was not asked for"));
            }
            pull.announced_bytes = pull.announced_bytes.saturating_add(header.bytes);
        }
        pull.first_seen_at.get_or_insert(now);
        pull.sender_waited = Some(header.waited.clone());
        Ok(Some(Slice { work: pull.work.clone(), pieces }))
    }

    /// On a link with failover: nothing more is taken from this lane, or written from it to any
    /// page. `unfinished` is the slice that was accepted last, if it has not landed.
    pub fn lose_lane(&mut self, link: LinkId, lane: LaneId, unfinished: Option<&Slice>) {
        let Some(state) = self.links.get_mut(&link) else { return };
        if !state.lanes.closed.insert(lane.0.into()..u64::from(lane.0) + 1) {
            return;
        }
        let mut slices = state.lanes.open.remove(&lane).map_or(0, |counts| counts.received);
        if let Some(Slice { work, pieces }) = unfinished
            && let Some(pull) = self.pull_on(link, work.job.id)
        {
            pull.cut_short.push(pieces.clone());
            slices -= 1;
        }
        self.send(link, Message::LaneLost { lane, slices });
        self.outputs.push_back(Output::CloseLane(link, lane));
    }

    pub(super) fn on_lane_lost(
        &mut self,
        link: LinkId,
        lane: LaneId,
        slices: u64,
    ) -> Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        if !state.terms.failover || state.lanes.closed.range_count() > MAX_CLOSED_RANGES {
            return Err(Violation("the loss of a lane that it cannot have lost"));
        }
        let mut woken = Vec::new();
        for pull in state.claims.values_mut().filter_map(|claim| claim.pull.as_mut()) {
            let on_lane: Vec<_> = pull.sent.extract_if(.., |sent| sent.0 == lane).collect();
            let lost = on_lane.into_iter().filter(|sent| sent.1 >= slices).map(|sent| sent.2);
            if let Some(slicer) = &mut pull.slicer
                && slicer.repeat(lost)
            {
                woken.push((slicer.queue, slicer.work.job));
            }
        }
        if let Some(counts) = state.lanes.open.get_mut(&lane) {
            counts.closed_by_peer = true;
            self.outputs.push_back(Output::CloseLane(link, lane));
        } else {
            self.lose_lane(link, lane, None);
        }
        woken.into_iter().for_each(|(queue, job)| self.enqueue(queue, job));
        Ok(())
    }

    fn lane_mut(&mut self, link: LinkId, lane: LaneId) -> Option<&mut Lane> {
        self.links.get_mut(&link)?.lanes.open.get_mut(&lane)
    }
}
