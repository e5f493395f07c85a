//! One simulated process: a machine, its pool, and an application that checks what it is told.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use rand::{Rng, rngs::SmallRng, seq::SliceRandom};

use super::{
    directory::Table,
    prefill::Prefill,
    scenario::{Scenario, TICK},
};
use crate::{
    Layout, PageOrder, PagedCache, Pages, Result, Ticket,
    layout::{PageMap, Segment},
    protocol::{Limits, Machine, PullTimeline, RequestId, TIMER_GRAIN, Time},
};

pub const LAYERS: u32 = 3;
const PAGES: u32 = 24;
const HEADS: u32 = 2;
const SCRIBBLE: u8 = 0xff;

/// Some tokens of one ticket, and the pages that hold them.
#[derive(Clone)]
pub struct Holding {
    pub ticket: Ticket,
    pub tokens: Range<u32>,
    pub ids: Vec<u32>,
}

pub struct Node {
    pub machine: Machine,
    pub layout: Arc<Layout>,
    pub memory: Vec<u8>,
    free: Vec<u32>,
    pub offers: BTreeMap<Ticket, Prefill>,
    /// Claims that are not pulled yet, with the tokens on offer and whether they are a stream.
    pub claims: BTreeMap<RequestId, (Ticket, u32, bool)>,
    /// Each with its deadline.
    pub pulls: BTreeMap<RequestId, (Holding, Option<Time>)>,
    /// When each pull without a checksum began.
    pub unchecked_since: BTreeMap<RequestId, Time>,
    pub frozen_until: Time,
    pub lease: Time,
    pub table: Arc<Mutex<Table>>,
    pub last_released: Option<Ticket>,
    /// Released pages that are left alone until some time.
    held: Vec<(Holding, Time)>,
}

impl Node {
    pub fn new(rng: &mut SmallRng, scenario: Scenario) -> Self {
        let lease = match scenario {
            Scenario { faults: false, .. } => 2000 * TICK,
            Scenario { short_leases: true, .. } if rng.random() => rng.random_range(TICK..2 * TICK),
            _ => 20 * TICK,
        };
        let mut cache = PagedCache::new(LAYERS, HEADS, 1, PAGES);
        cache.page_tokens = rng.random_range(1..=4);
        cache.order = if rng.random() { PageOrder::HeadsFirst } else { PageOrder::TokensFirst };
        let layout = Arc::new(cache.layout("model", "u8").unwrap());
        Self {
            machine: Machine::new(Limits {
                lease,
                max_requests: 64,
                layers: LAYERS,
                slice_bytes: 2048,
                pools_on_gpu: false,
            }),
            memory: vec![SCRIBBLE; layout.pool_bytes(0)],
            layout,
            free: (0..PAGES).collect(),
            offers: BTreeMap::new(),
            claims: BTreeMap::new(),
            pulls: BTreeMap::new(),
            unchecked_since: BTreeMap::new(),
            frozen_until: 0,
            lease,
            table: Arc::default(),
            last_released: None,
            held: Vec::new(),
        }
    }

    pub fn page_tokens(&self) -> u32 {
        self.layout.regions[0].page_tokens
    }

    pub fn allocate(
        &mut self,
        rng: &mut SmallRng,
        ticket: Ticket,
        tokens: Range<u32>,
    ) -> Option<(Holding, PageMap)> {
        let count = tokens.end.div_ceil(self.page_tokens()) - tokens.start / self.page_tokens();
        self.free.shuffle(rng);
        let ids = self.free.split_off(self.free.len().checked_sub(count as usize)?);
        let map =
            PageMap::new(&self.layout, [Pages::new(ids.clone()).tokens(tokens.clone())]).unwrap();
        Some((Holding { ticket, tokens, ids }, map))
    }

    /// The address and the right value of each byte, worked out without the engine's arithmetic.
    fn cells(&self, holding: &Holding, layers: Range<u32>) -> Vec<(usize, u8)> {
        let (size, mut cells) = (self.page_tokens(), Vec::new());
        for (index, region) in
            self.layout.regions.iter().enumerate().filter(|r| layers.contains(&r.1.layer))
        {
            for (token, head) in
                holding.tokens.clone().flat_map(|t| (0..HEADS).map(move |h| (t, h)))
            {
                let page = holding.ids[(token / size - holding.tokens.start / size) as usize];
                let address = region.offset
                    + u64::from(page) * region.page_stride
                    + u64::from(token % size) * region.token_stride
                    + u64::from(head) * region.head_stride;
                let value = holding.ticket.0 as u32 * 101 + index as u32 * 37 + token * 2 + head;
                cells.push((address as usize, (value % 251) as u8));
            }
        }
        cells
    }

    pub fn compute(&mut self, holding: &Holding, layers: Range<u32>) {
        for (address, value) in self.cells(holding, layers) {
            self.memory[address] = value;
        }
    }

    /// Freed pages are overwritten at once, as under load.
    pub fn scribble(&mut self, holding: &Holding) {
        for (address, _) in self.cells(holding, 0..LAYERS) {
            self.memory[address] = SCRIBBLE;
        }
    }

    fn release(&mut self, holding: Holding) {
        self.scribble(&holding);
        self.free.extend(holding.ids);
    }

    pub fn read(&self, segments: &[Segment]) -> Vec<u8> {
        segments.iter().flat_map(|s| &self.memory[s.offset..][..s.len]).copied().collect()
    }

    pub fn write(&mut self, id: RequestId, segments: &[Segment], bytes: &[u8]) {
        assert!(
            self.pulls.contains_key(&id.claim()),
            "a write after the request was reported over"
        );
        let addresses = segments.iter().flat_map(|s| s.offset..s.offset + s.len);
        assert_eq!(addresses.clone().count(), bytes.len());
        addresses.zip(bytes).for_each(|(address, &byte)| self.memory[address] = byte);
    }

    pub fn on_released(&mut self, ticket: Ticket, held_until: Option<Time>) {
        let holding = self.offers.remove(&ticket).expect("an offer is released once").holding;
        self.last_released = Some(ticket);
        match held_until {
            Some(until) => self.held.push((holding, until)),
            None => self.release(holding),
        }
    }

    pub fn free_held(&mut self, now: Time) {
        for (holding, _) in Vec::from_iter(self.held.extract_if(.., |held| held.1 <= now)) {
            self.release(holding);
        }
    }

    pub fn check_layers(&self, id: RequestId, layers: u32) {
        let cells = self.cells(&self.pulls[&id].0, 0..layers);
        assert!(cells.iter().all(|&(at, value)| self.memory[at] == value), "a wrong byte");
    }

    pub fn on_ended(&mut self, id: RequestId, result: &Result<PullTimeline>) {
        if self.claims.remove(&id).is_some() {
            return assert!(result.is_err(), "success without a pull");
        }
        if let Ok(timeline) = result {
            self.check_layers(id, LAYERS);
            assert_eq!(timeline.bytes, self.cells(&self.pulls[&id].0, 0..LAYERS).len() as u64);
            assert!(
                [timeline.asked, timeline.started, timeline.landed, timeline.confirmed].is_sorted()
            );
        }
        let (holding, _) = self.pulls.remove(&id).expect("a request ends once");
        self.release(holding);
    }

    /// A request may outlast its deadline only while a thread is inside its pages.
    pub fn check_deadlines(&self, now: Time, inside: impl Fn(RequestId) -> bool) {
        for (&id, (_, deadline)) in &self.pulls {
            assert!(
                deadline.is_none_or(|it| now < it + TIMER_GRAIN) || inside(id),
                "request {id:?} is overdue"
            );
        }
    }

    pub fn check_nothing_leaked(&self) {
        assert_eq!(self.free.len(), PAGES as usize, "pages are still held");
        assert!(self.memory.iter().all(|&byte| byte == SCRIBBLE), "a stray write");
        let machine = &self.machine;
        assert!(machine.requests.is_empty() && machine.links.values().all(|l| l.claims.is_empty()));
        assert!(
            machine.offers.waiting.is_empty()
                && machine.links.values().all(|l| l.pulled_spans == 0)
        );
        assert!(self.table.lock().unwrap().offers.is_empty(), "an offer is still published");
        assert!(machine.queues.values().all(|jobs| jobs.is_empty()));
    }
}
