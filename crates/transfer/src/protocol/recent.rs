//! What is remembered of tickets that name no open offer.

use std::collections::HashMap;

use crate::Ticket;

/// At least this many of the latest tickets are remembered, and at most twice as many.
const GENERATION: usize = 4096;

#[derive(Debug)]
pub(super) struct Recent<T> {
    newer: HashMap<Ticket, T>,
    older: HashMap<Ticket, T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<T> Recent<T> {
    pub fn insert(&mut self, ticket: Ticket, value: T) {
        if self.newer.len() >= GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(ticket, value);
    }

    pub fn get(&self, ticket: Ticket) -> Option<&T> {
        self.newer.get(&ticket).or_else(|| self.older.get(&ticket))
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let older = self.older.remove(&ticket);
        self.newer.remove(&ticket).or(older)
    }
}
