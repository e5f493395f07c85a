//! What the handles of offers and streams ask for.

use std::sync::Arc;

use super::{Core, PeerInfo, core::State, status::OfferStatus};
use crate::{
    Error, Pages, Result, Ticket,
    error::require,
    layout::PageMap,
    os::clock::Time,
    protocol::{Machine, Mark, OfferKind},
    sync::Mutex,
};

#[derive(Clone)]
pub(crate) struct OpenOffer {
    pub core: Arc<Core>,
    pub status: Arc<OfferStatus>,
    /// Locked only under the engine's lock.
    stream: Arc<Mutex<StreamEpoch>>,
}

/// What has been asked of a stream, which the machine may hear of only when a GPU has caught up.
#[derive(Default)]
struct StreamEpoch {
    restarts: u64,
    finishing: bool,
}

/// A mark, or a stream's end, that is to take effect later.
pub(super) struct Promise {
    offer: OpenOffer,
    restarts: u64,
    /// `None` for the end.
    mark: Option<Mark>,
}

impl OpenOffer {
    pub fn new(
        core: &Arc<Core>,
        ticket: Ticket,
        kind: OfferKind,
        push_to: Option<&PeerInfo>,
    ) -> Result<Self> {
        core.check_process()?;
        let status = Arc::new(OfferStatus::new(ticket));
        core.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            push_to.map_or(Ok(()), PeerInfo::check_open)?;
            state.machine.offer(ticket, kind, push_to.map(|peer| peer.link), now)?;
            state.offers.insert(ticket, status.clone());
            Ok(Self { core: core.clone(), status, stream: Arc::default() })
        })
    }

    pub fn add(&self, pages: impl IntoIterator<Item = Pages>) -> Result<()> {
        self.core.check_process()?;
        let layout = &self.core.context.layout;
        let pages = PageMap::new(layout, pages)?;
        self.core.step(|state, _| {
            require!(
                !self.stream.lock().finishing,
                "the stream is finished, so no pages can be added"
            );
            self.machine(state).map_or(Ok(()), |it| it.add_pages(self.status.ticket, layout, pages))
        })
    }

    /// Returns once nothing depends on the stream's pages so far.
    pub fn restart(&self) {
        self.core.step_unless_forked(|state, _| {
            let mut stream = self.stream.lock();
            *stream = StreamEpoch { restarts: stream.restarts + 1, finishing: false };
            self.status.begin_emptying();
            self.machine(state).into_iter().for_each(|it| it.restart(self.status.ticket));
        });
        self.status.wait_until_emptied();
    }

    pub fn withdraw(&self) {
        self.core.step_unless_forked(|state, _| {
            self.machine(state).into_iter().for_each(|it| it.withdraw(self.status.ticket));
        });
    }

    /// Marks the layers below `layers` of the pages that the offers have now. Without `layers`,
    /// finishes them. They all belong to `core`.
    pub fn mark(core: &Core, offers: &[&Self], layers: Option<u32>) {
        core.step_unless_forked(|state, now| {
            offers.iter().for_each(|offer| offer.promise(state, layers).keep(state, now));
        });
    }

    /// Like [`OpenOffer::mark`], but nothing takes effect before [`Promise::keep_all`].
    pub(super) fn promise_all(core: &Core, offers: &[&Self], layers: Option<u32>) -> Vec<Promise> {
        core.step(|state, _| offers.iter().map(|offer| offer.promise(state, layers)).collect())
    }

    fn promise(&self, state: &State, layers: Option<u32>) -> Promise {
        let mut stream = self.stream.lock();
        stream.finishing |= layers.is_none();
        let mark = layers.map(|layers| state.machine.mark_for(self.status.ticket, layers));
        Promise { offer: self.clone(), restarts: stream.restarts, mark }
    }

    /// `None` once the offer is released, since its ticket may then name another.
    fn machine<'a>(&self, state: &'a mut State) -> Option<&'a mut Machine> {
        let open = state.offers.get(&self.status.ticket)?;
        Arc::ptr_eq(open, &self.status).then_some(&mut state.machine)
    }
}

impl Promise {
    pub(super) fn keep_all(core: &Core, promises: &[Self]) {
        core.step(|state, now| promises.iter().for_each(|promise| promise.keep(state, now)));
    }

    /// The pages will never be written.
    pub(super) fn break_off(&self) {
        self.offer.withdraw();
    }

    fn keep(&self, state: &mut State, now: Time) {
        let (ticket, is_current) =
            (self.offer.status.ticket, self.offer.stream.lock().restarts == self.restarts);
        match (self.offer.machine(state).filter(|_| is_current), &self.mark) {
            (Some(machine), Some(mark)) => machine.mark_ready(ticket, mark, now),
            (Some(machine), None) => machine.finish(ticket, now),
            (None, _) => {}
        }
    }
}
