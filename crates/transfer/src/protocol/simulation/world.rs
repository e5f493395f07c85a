//! One schedule: applications, faults and threads act in a random order, then all must settle.

use std::{collections::BTreeSet, sync::Arc};

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IteratorRandom};

use super::{
    directory::Directory,
    node::{LAYERS, Node},
    prefill::Prefill,
    scenario::{Scenario, TICK},
    wire::{ACTORS, Direction, LANES, LaneState, digest},
};
use crate::{
    Cause, Error, Release, Ticket,
    layout::Route,
    protocol::{
        Class, LinkId, LinkParameters, Message, OfferKind, Output, PullOrder, Queue, ReadBy,
        RequestId, Time, write_frame,
    },
};

const NODES: usize = 3;
const STEPS: usize = 250;
/// Within this time of being asked, the shortcut calls a pull a success.
const SHORTCUT: Time = 2 * TICK;

pub struct World {
    pub rng: SmallRng,
    pub now: Time,
    pub scenario: Scenario,
    /// The longest step of the clock. At a quick pace, pulls land within the shortest lease.
    pace: Time,
    pub nodes: Vec<Node>,
    /// Link `n` is entries `2n` and `2n + 1`.
    pub directions: Vec<Direction>,
    tickets: u128,
    /// The tickets of which an offer has been complete at some time.
    complete: BTreeSet<Ticket>,
    /// The requests, each with its node, that have been pulled more than once.
    repeated: BTreeSet<(usize, RequestId)>,
    outcomes: Vec<String>,
}

impl World {
    pub fn new(seed: u64, scenario: Scenario) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let nodes = (0..NODES).map(|_| Node::new(&mut rng, scenario)).collect();
        let (directions, complete, repeated, outcomes) = Default::default();
        let pace = if rng.random() { TICK / 20 } else { TICK / 2 };
        Self {
            rng,
            now: 0,
            scenario,
            pace,
            nodes,
            directions,
            tickets: 0,
            complete,
            repeated,
            outcomes,
        }
    }

    /// Returns how each offer and request ended.
    pub fn run(mut self) -> Vec<String> {
        for _ in 0..STEPS {
            self.now += self.rng.random_range(0..self.pace);
            let node = self.rng.random_range(0..NODES);
            match self.rng.random_range(0..100) {
                _ if self.nodes[node].frozen_until > self.now => {}
                0..5 => self.begin_request(node),
                5..25 | 32..44 => self.advance_application(node),
                25..29 if self.scenario.faults => self.inject_fault(node),
                29..32 => self.lose_nic(),
                44..46 => self.nodes[node].preempt(&mut self.rng, self.scenario.faults),
                _ => {}
            }
            self.drain_outputs();
            for _ in 0..self.rng.random_range(0..16 * self.directions.len().max(1)) {
                if let Some(index) = (0..self.directions.len()).choose(&mut self.rng) {
                    let actor = self.rng.random_range(0..ACTORS);
                    self.act(index, actor);
                }
            }
            self.fire_timers();
        }
        self.settle();
        for node in &mut self.nodes {
            node.free_held(Time::MAX);
            node.check_nothing_leaked();
            let checks = std::mem::take(&mut node.table.lock().unwrap().checks);
            let name = |current| if current { "generation current" } else { "generation stale" };
            self.outcomes.extend(checks.into_iter().map(|current| name(current).into()));
        }
        self.outcomes
    }

    /// Runs everything that can run, and jumps the clock when nothing can.
    fn settle(&mut self) {
        for _ in 0..10_000 {
            (0..NODES).for_each(|node| self.advance_application(node));
            self.drain_outputs();
            let actors = (0..self.directions.len()).flat_map(|d| (0..ACTORS).map(move |a| (d, a)));
            if actors.filter(|&(index, actor)| self.act(index, actor)).count() > 0 {
                continue;
            }
            let waiting = self
                .nodes
                .iter()
                .any(|n| !n.claims.is_empty() || n.offers.values().any(|o| !o.finished));
            let timers = self.nodes.iter().filter_map(|n| n.machine.next_timeout());
            let stalls = self.directions.iter().flat_map(|d| d.stalled_until);
            let thaws =
                stalls.chain(self.nodes.iter().map(|n| n.frozen_until)).filter(|&t| t > self.now);
            match timers.chain(thaws).min() {
                _ if waiting => self.now += TICK,
                Some(next) => self.now = next.max(self.now + TICK),
                None => return,
            }
            self.fire_timers();
        }
        panic!("the schedule never settles");
    }

    fn link_between(&mut self, a: usize, b: usize) -> LinkId {
        if let Some(live) =
            self.directions.iter().find(|d| (d.from, d.to, d.broken) == (a, b, false))
        {
            return live.link;
        }
        let link = LinkId(self.directions.len() as u64 / 2);
        let (reads, one_host, failover): ([bool; 2], bool, bool) = self.rng.random();
        // The shortcut exists only there.
        let (reads, one_host) =
            if self.scenario.shortcut { ([true; 2], true) } else { (reads, one_host) };
        for (side, (us, them)) in [(a, b), (b, a)].into_iter().enumerate() {
            let (outbound, inbound) =
                Route::between(&self.nodes[us].layout, &self.nodes[them].layout).unwrap();
            let directory = Directory(self.nodes[them].table.clone(), link);
            let terms = LinkParameters {
                outbound: Arc::new(outbound),
                inbound: Arc::new(inbound),
                peer_lease: self.nodes[them].lease,
                failover,
                shares_codebook: false,
                reads: reads[side].then_some(ReadBy::Workers),
                directory: (one_host && reads[side]).then(|| Arc::new(directory) as _),
                peer_reads: reads[1 - side],
                one_way: (!one_host).then_some(TICK),
            };
            let mut direction = Direction::new(link, us, them, one_host);
            direction.failover = failover;
            self.nodes[us].machine.open_link(link, terms, self.now);
            assert!(direction.lanes.iter().all(|it| self.nodes[us].machine.open_lane(link, it.id)));
            self.directions.push(direction);
        }
        link
    }

    /// One offer, and a claim from each of its readers.
    fn begin_request(&mut self, sender: usize) {
        self.tickets += 1;
        // A ticket may name a new offer while readers are still busy with its old one.
        let reused = self.nodes[sender]
            .last_released
            .take()
            .filter(|_| self.scenario.faults && self.rng.random());
        let (ticket, tokens) =
            (reused.unwrap_or(Ticket(self.tickets)), self.rng.random_range(1..=6));
        let Some((holding, pages)) = self.nodes[sender].allocate(&mut self.rng, ticket, 0..tokens)
        else {
            return;
        };
        let readers = self.rng.random_range(1..NODES);
        let links: Vec<_> =
            (1..=readers).map(|i| self.link_between(sender, (sender + i) % NODES)).collect();
        let kind = match self.rng.random_range(0..if self.scenario.shortcut { 2 } else { 4 }) {
            0 => OfferKind::Ready(pages),
            1 => OfferKind::LayerByLayer(pages),
            _ => OfferKind::Stream,
        };
        let is_stream = matches!(kind, OfferKind::Stream);
        let only_for = (readers == 1 && !is_stream && self.rng.random()).then_some(links[0]);

        for (index, &link) in links.iter().enumerate() {
            if self.scenario.faults && self.rng.random_ratio(1, 10) {
                continue; // This reader never comes.
            }
            let wait = !self.scenario.faults || self.rng.random();
            let node = &mut self.nodes[(sender + 1 + index) % NODES];
            let id = node.machine.claim(link, ticket, readers as u32, wait, self.now).unwrap();
            node.claims.insert(id, (ticket, tokens, is_stream));
            self.drain_outputs();
            if self.rng.random_ratio(1, 5) {
                self.act(2 * link.0 as usize, 0); // The claim may overtake its offer.
                self.act(2 * link.0 as usize + 1, 0);
            }
        }
        self.complete.extend(matches!(kind, OfferKind::Ready(_)).then_some(ticket));
        self.nodes[sender].open_offer(holding, kind, only_for, self.now);
    }

    /// Takes one offer a step further, and finds pages for one claim.
    fn advance_application(&mut self, index: usize) {
        self.complete.extend(self.nodes[index].advance_prefill(&mut self.rng, self.now));
        self.drain_outputs();
        let node = &mut self.nodes[index];
        let Some((&id, &(ticket, tokens, is_stream))) = node.claims.iter().choose(&mut self.rng)
        else {
            return;
        };
        let prefix_hit = self.rng.random_range(0..tokens);
        let Some((holding, pages)) = node.allocate(&mut self.rng, ticket, prefix_hit..tokens)
        else {
            return self.give_up_if_starved(index, id);
        };
        let timeout = if self.scenario.faults { self.rng.random_range(5..80) } else { 2000 } * TICK;
        let deadline = self.rng.random::<bool>().then_some(self.now + timeout);
        node.claims.remove(&id);
        node.pulls.insert(id, (holding, deadline));
        let order = PullOrder {
            pages: pages.shared(),
            selection: Vec::new(),
            checksum: self.rng.random(),
            coding: None,
            deadline,
            stall_timeout: deadline.is_none().then_some(timeout),
        };
        if !order.checksum {
            node.unchecked_since.insert(id, self.now);
        }
        node.machine.pull(id, order, self.now);
        // A preemption fails a pull that has reported a layer.
        if self.rng.random() && (self.scenario.faults || !is_stream) {
            node.machine.watch_layers(id);
        }
        // A reader that stalls with its pull under way is what puts a lease to the test.
        if self.scenario.faults
            && self.rng.random_ratio(1, if self.scenario.shortcut { 2 } else { 12 })
        {
            self.nodes[index].frozen_until = self.now + self.any_length();
        }
    }

    /// Nodes whose offers fill their pools would otherwise wait for each other for ever.
    fn give_up_if_starved(&mut self, node: usize, id: RequestId) {
        if self.now > 2000 * TICK * if self.scenario.faults { 1 } else { 100 } {
            self.nodes[node].machine.fail(id, Error::Cancelled);
        }
    }

    /// One step of one thread. False if it has nothing to do.
    fn act(&mut self, index: usize, actor: usize) -> bool {
        let (direction, now) = (&mut self.directions[index], self.now);
        let owner = direction.owner(actor);
        let node = &mut self.nodes[owner];
        if direction.stalled_until[actor].max(node.frozen_until) > now {
            return false;
        }
        let acted = match actor {
            0 if direction.broken && self.rng.random_ratio(1, 30) => {
                node.machine.close_link(direction.link, &Cause::Silent.peer_lost(""));
                false
            }
            0 => direction.deliver_message(node, now),
            1..4 => direction.send(actor - 1, node, now),
            4..7 if direction.lanes[actor - 4].state == LaneState::Closing && !direction.broken => {
                if direction.lose_lane(actor - 4, node) {
                    self.outcomes.push("lane lost in mid-slice".into());
                }
                true
            }
            4..7 => {
                direction.accept(actor - 4, node, now)
                    || direction.land(actor - 4, &mut self.nodes, now)
                    || self.replace_lane(index, actor - 4)
            }
            _ => {
                direction.land(actor - 4, &mut self.nodes, now) || self.take_local(owner, actor - 4)
            }
        };
        self.drain_outputs();
        acted
    }

    fn take_local(&mut self, owner: usize, thread: usize) -> bool {
        if !self.directions.iter().all(|d| d.to != owner || d.is_idle(thread)) {
            return false;
        }
        let node = &mut self.nodes[owner];
        let class = if thread == 3 { Class::Express } else { Class::Bulk };
        let Some(slice) = node.machine.next_slice(Queue::Local(class), self.now) else {
            return false;
        };
        if slice.work.job.sending {
            let digest = digest(node, &slice);
            node.machine.finish_slice(&slice, digest, self.now);
        } else {
            let inbound =
                self.directions.iter_mut().find(|d| (d.link, d.to) == (slice.work.job.link, owner));
            inbound.unwrap().begin_read(thread, slice);
        }
        true
    }

    fn fire_timers(&mut self) {
        let awake: Vec<_> =
            (0..NODES).filter(|&n| self.nodes[n].frozen_until <= self.now).collect();
        for index in awake {
            self.nodes[index].free_held(self.now);
            self.nodes[index].machine.handle_timeout(self.now);
            self.drain_outputs();
            let inside = |id| self.directions.iter().any(|d| d.to == index && d.is_writing(id));
            self.nodes[index].check_deadlines(self.now, inside);
        }
    }

    fn drain_outputs(&mut self) {
        for index in 0..NODES {
            while let Some(output) = self.nodes[index].machine.poll_output() {
                self.handle_output(index, output);
            }
        }
    }

    fn handle_output(&mut self, index: usize, output: Output) {
        let (node, now) = (&mut self.nodes[index], self.now);
        let outbound = |link: LinkId| {
            let at = 2 * link.0 as usize;
            at + usize::from(self.directions[at].from != index)
        };
        match output {
            Output::Send(link, message) => {
                let at = outbound(link);
                write_frame(&message, &mut self.directions[at].control);
                if let Message::Pull { id, .. } = message
                    && id != id.claim()
                {
                    self.repeated.insert((index, id.claim()));
                }
                if let Message::Done { id } = message
                    && self.scenario.shortcut
                    && self.directions[at].one_host
                    && node.unchecked_since.get(&id).is_some_and(|asked| now < asked + SHORTCUT)
                {
                    node.check_layers(id, LAYERS);
                }
            }
            Output::Landed(id, layers) => {
                node.check_layers(id, layers);
                self.outcomes.push("layers verified".into());
            }
            Output::Ended(id, result) => {
                let repeated = self.repeated.remove(&(index, id));
                if let Ok(timeline) = &result {
                    assert!(
                        self.complete.contains(&node.pulls[&id].0.ticket),
                        "success before the end"
                    );
                    let early = timeline.started < timeline.finished;
                    self.outcomes.extend(early.then(|| "stream pulled before its end".into()));
                    self.outcomes
                        .extend(repeated.then(|| "stream pulled across a preemption".into()));
                }
                node.on_ended(id, &result);
                let name = result.map_or_else(|error| format!("{error:?}"), |_| "Ok".into());
                self.outcomes.push(format!("pull {}", name.split('(').next().unwrap()));
            }
            Output::Streamed(_, state) => {
                let is_ready = (state.ready_tokens, state.ready_layers) == (state.tokens, LAYERS);
                assert!(state.ready_tokens <= state.tokens && (is_ready || !state.finished));
            }
            Output::Emptied(ticket) => node.on_emptied(ticket),
            Output::Released(ticket, why) => {
                let Prefill { is_stream, finished, .. } = node.offers[&ticket];
                let aborted = is_stream && !finished && why == Release::Withdrawn;
                self.outcomes.extend(aborted.then(|| "stream aborted".into()));
                let held =
                    self.scenario.shortcut && matches!(why, Release::Withdrawn | Release::PeerLost);
                node.on_released(ticket, held.then_some(now + SHORTCUT));
                self.outcomes.push(format!("offer {why:?}"));
            }
            Output::Publish(ticket, pages, only_for) => {
                node.table.lock().unwrap().publish(ticket, pages.read().runs(), only_for);
            }
            Output::Retract(ticket) => _ = node.table.lock().unwrap().offers.remove(&ticket),
            Output::CloseLane(link, id) => {
                let inbound = outbound(link) ^ 1;
                let lane = &mut self.directions[inbound].lanes[id.0 as usize % LANES.len()];
                if lane.id == id && lane.state == LaneState::Open {
                    lane.state = LaneState::Closing;
                }
            }
            Output::Wake(_) | Output::Notice(..) | Output::Message(..) => {}
        }
    }
}
