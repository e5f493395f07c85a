//! The application's side of one offer: it computes the pages bit by bit, and says so.

use rand::{Rng, rngs::SmallRng, seq::IteratorRandom};

use super::node::{Holding, LAYERS, Node};
use crate::{
    Pages, Ticket,
    layout::PageMap,
    protocol::{LinkId, Mark, OfferKind, Time},
};

#[derive(Clone)]
pub struct Prefill {
    pub holding: Holding,
    pub is_stream: bool,
    /// Where the tokens end that the engine has pages for.
    added: u32,
    /// By layer: where those end that are written.
    computed: [u32; LAYERS as usize],
    pub finished: bool,
    /// It has been preempted, and its pages are not free yet.
    emptying: bool,
}

impl Node {
    pub fn open_offer(
        &mut self,
        holding: Holding,
        kind: OfferKind,
        only_for: Option<LinkId>,
        now: Time,
    ) {
        let (ticket, end) = (holding.ticket, holding.tokens.end);
        let (is_stream, finished) =
            (matches!(kind, OfferKind::Stream), matches!(kind, OfferKind::Ready(_)));
        if finished {
            self.compute(&holding, 0..LAYERS);
        }
        let (added, computed) =
            (if is_stream { 0 } else { end }, [if finished { end } else { 0 }; _]);
        self.offers.insert(
            ticket,
            Prefill { holding, is_stream, added, computed, finished, emptying: false },
        );
        self.machine.offer(ticket, kind, only_for, now).unwrap();
    }

    /// Adds pages to one offer, computes a layer of it, or finishes it. Returns a ticket that is complete.
    pub fn advance_prefill(&mut self, rng: &mut SmallRng, now: Time) -> Option<Ticket> {
        let mut it =
            self.offers.values().filter(|it| !it.finished && !it.emptying).choose(rng)?.clone();
        let (ticket, end) = (it.holding.ticket, it.holding.tokens.end);
        // A layer follows the one before it, however far behind, as on a GPU.
        let goal =
            |layer: usize| layer.checked_sub(1).map_or(it.added, |before| it.computed[before]);
        let behind =
            (0..it.computed.len()).filter(|&layer| it.computed[layer] < goal(layer)).choose(rng);
        match behind.map(|layer| (layer, goal(layer))) {
            _ if it.added < end && (behind.is_none() || rng.random_ratio(1, 4)) => {
                let (tokens, size) =
                    (it.added..rng.random_range(it.added + 1..=end), self.page_tokens());
                let ids = &it.holding.ids
                    [(tokens.start / size) as usize..tokens.end.div_ceil(size) as usize];
                it.added = tokens.end;
                let pages = PageMap::new(&self.layout, [Pages::new(ids.to_vec()).tokens(tokens)]);
                self.machine.add_pages(ticket, &self.layout, pages.unwrap()).unwrap();
            }
            Some((layer, goal)) if !it.is_stream || it.added < end || rng.random_ratio(3, 4) => {
                let layers = layer as u32..layer as u32 + 1;
                self.compute(&Holding { tokens: 0..goal, ..it.holding.clone() }, layers.clone());
                it.computed[layer] = goal;
                let ends = it.is_stream.then(|| [(0, goal)].into());
                self.machine.mark_ready(ticket, &Mark { layers: layers.end, ends }, now);
                it.finished = !it.is_stream && layers.end == LAYERS;
            }
            _ => {
                self.compute(&it.holding, 0..LAYERS);
                it.finished = true;
                self.machine.finish(ticket, now);
            }
        }
        let complete = it.finished.then_some(ticket);
        self.offers.insert(ticket, it);
        complete
    }

    pub fn preempt(&mut self, rng: &mut SmallRng, even_if_finished: bool) {
        let streams = self.offers.values_mut().filter(|it| it.is_stream);
        if let Some(it) = streams.filter(|it| even_if_finished || !it.finished).choose(rng) {
            (it.added, it.computed, it.finished, it.emptying) = (0, [0; _], false, true);
            self.machine.restart(it.holding.ticket);
        }
    }

    /// The request comes back in other pages.
    pub fn on_emptied(&mut self, ticket: Ticket) {
        self.scribble(&self.offers[&ticket].holding.clone());
        let it = self.offers.get_mut(&ticket).unwrap();
        it.holding.ids.rotate_left(1);
        it.emptying = false;
    }
}
