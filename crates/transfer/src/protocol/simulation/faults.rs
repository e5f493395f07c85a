//! What goes wrong in a schedule.

use rand::{Rng, seq::IteratorRandom};

use super::{
    node::Node,
    scenario::TICK,
    wire::{ACTORS, LANES, LaneState},
    world::World,
};
use crate::{
    Error,
    protocol::{LaneId, Time},
};

impl World {
    /// From a hundredth of the shortest lease to fifty of the usual one, and often about a lease.
    pub fn any_length(&mut self) -> Time {
        let scales = if self.rng.random() { -2.0..3.0 } else { 0.0..0.4 };
        (TICK as f64 * 10f64.powf(self.rng.random_range(scales))) as Time
    }

    pub fn inject_fault(&mut self, index: usize) {
        let until = self.now + self.any_length();
        let node = &mut self.nodes[index];
        let direction = (0..self.directions.len()).choose(&mut self.rng);
        match (self.rng.random_range(0..12), direction) {
            (0..2, _) => {
                if let Some(&id) = node.pulls.keys().chain(node.claims.keys()).choose(&mut self.rng)
                {
                    match self.rng.random() {
                        true => node.machine.decline(id),
                        false => node.machine.fail(id, Error::Cancelled),
                    }
                }
            }
            (2..4, _) => {
                if let Some(&ticket) = node.offers.keys().choose(&mut self.rng) {
                    node.machine.withdraw(ticket);
                }
            }
            (4, _) => node.frozen_until = until,
            (5, _) => {
                let dead = std::mem::replace(node, Node::new(&mut self.rng, self.scenario));
                for direction in
                    self.directions.iter_mut().filter(|d| [d.from, d.to].contains(&index))
                {
                    direction.forget(index, &dead);
                    direction.broken = true;
                }
            }
            (6, Some(at)) => {
                [at, at ^ 1].into_iter().for_each(|at| self.directions[at].broken = true)
            }
            (7, Some(at)) => self.directions[at].noisy = true,
            (8, Some(at)) => self.directions[at].stalled_until[0] = until,
            (_, Some(at)) => {
                self.directions[at].stalled_until[self.rng.random_range(0..ACTORS)] = until
            }
            (_, None) => {}
        }
    }

    /// Some lanes of a link with failover stop, or merely seem to. At least one side notices. If the
    /// control connection was on that NIC too, it stalls while it moves.
    pub fn lose_nic(&mut self) {
        let candidates = (0..self.directions.len()).filter(|&at| self.directions[at].failover);
        let Some(at) = candidates.choose(&mut self.rng) else { return };
        let (really, both_notice, with_control): (bool, bool, bool) = self.rng.random();
        for slot in 0..LANES.len() {
            if self.rng.random() {
                continue;
            }
            for (at, notices) in [(at, true), (at ^ 1, both_notice)] {
                let lane = &mut self.directions[at].lanes[slot];
                lane.cut |= really;
                if notices && lane.state == LaneState::Open {
                    lane.state = LaneState::Closing;
                }
            }
        }
        if with_control {
            let until = self.now + self.rng.random_range(0..5 * TICK);
            [at, at ^ 1].into_iter().for_each(|at| self.directions[at].stalled_until[0] = until);
        }
    }

    /// Dials a new lane once both sides have given the old one up.
    pub fn replace_lane(&mut self, at: usize, slot: usize) -> bool {
        let pair = [at, at ^ 1];
        if !pair
            .iter()
            .all(|&at| !self.directions[at].broken && self.directions[at].lanes[slot].is_gone())
        {
            return false;
        }
        let id = LaneId(self.directions[at].lanes[slot].id.0 + LANES.len() as u32);
        for direction in self.directions.get_disjoint_mut(pair).unwrap() {
            assert!(self.nodes[direction.to].machine.open_lane(direction.link, id));
            direction.renew_lane(slot, id);
        }
        true
    }
}
