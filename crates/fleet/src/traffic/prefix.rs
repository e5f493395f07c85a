//! Which workers a log's requests go to, and how much of each prompt those hold already.

use std::collections::HashMap;

use lru::LruCache;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::arrivals::{Arrival, DECODE, PREFILL};
use super::log::Request;

/// The workers of both sides.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Servers {
    /// How many each side has, at least one.
    pub workers: [u32; 2],
    /// The tokens that the prefix cache of one worker holds.
    pub cache_tokens: [u64; 2],
    /// Whether a conversation stays on its workers. Otherwise each request goes to random ones.
    pub sticky: bool,
}

impl Servers {
    /// Roughly what a worker of a few GPUs has room for.
    pub const USUAL_CACHE_TOKENS: u64 = 1_000_000;

    pub(super) fn draw(&self, rng: &mut SmallRng) -> [u32; 2] {
        self.workers.map(|count| rng.random::<u32>() % count)
    }
}

impl Default for Servers {
    fn default() -> Self {
        Self { workers: [1; 2], cache_tokens: [Self::USUAL_CACHE_TOKENS; 2], sticky: true }
    }
}

/// One worker's prefix cache, which drops what was used longest ago.
struct Cache {
    /// The tokens of each block or conversation.
    entries: LruCache<u64, u64>,
    held: u64,
    capacity: u64,
}

impl Cache {
    fn tokens(&self, key: u64) -> Option<u64> {
        self.entries.peek(&key).copied()
    }

    fn keep(&mut self, key: u64, tokens: u64) {
        let tokens = tokens.min(self.capacity);
        self.held = self.held + tokens - self.entries.put(key, tokens).unwrap_or(0);
        while self.held > self.capacity {
            self.held -= self.entries.pop_lru().map_or(self.held, |(_, tokens)| tokens);
        }
    }
}

#[derive(Clone, Copy)]
struct Turn {
    workers: [u32; 2],
    tokens: u64,
}

/// Every worker's cache, as a log's requests pass.
pub(super) struct Caches {
    servers: Servers,
    block_tokens: u64,
    caches: [Vec<Cache>; 2],
    /// Each conversation's last turn, by its id or by that turn's last whole block.
    turns: HashMap<u64, Turn>,
    rng: SmallRng,
}

impl Caches {
    pub fn new(servers: Servers, block_tokens: u64, seed: u64) -> Self {
        let caches = [PREFILL, DECODE].map(|side| {
            let capacity = servers.cache_tokens[side];
            let empty = |_| Cache { entries: LruCache::unbounded(), held: 0, capacity };
            (0..servers.workers[side]).map(empty).collect()
        });
        let rng = SmallRng::seed_from_u64(seed.rotate_left(32) ^ 1);
        Self { servers, block_tokens, caches, turns: HashMap::new(), rng }
    }

    pub fn serve(&mut self, request: &Request) -> Arrival {
        let before = self.take_turn_before(request);
        let drawn = self.servers.draw(&mut self.rng);
        let workers = before.filter(|_| self.servers.sticky).map_or(drawn, |it| it.workers);
        let whole_blocks = (request.tokens / self.block_tokens) as usize;
        let last_block = request.blocks.iter().take(whole_blocks).next_back().copied();
        let turn = Turn { workers, tokens: request.tokens };
        self.turns.extend(request.conversation.or(last_block).map(|key| (key, turn)));
        // The first token needs the last one computed, even if it is cached.
        let cached = [PREFILL, DECODE]
            .map(|side| self.hit(request, side, workers[side], before).min(request.tokens - 1));
        Arrival { at_s: request.at_s, tokens: request.tokens, cached, workers }
    }

    /// Without an id, a request continues the longest earlier prompt with which it starts. Each is
    /// continued once, or a system prompt would tie all requests to one worker.
    fn take_turn_before(&mut self, request: &Request) -> Option<Turn> {
        match request.conversation {
            Some(id) => self.turns.remove(&id),
            None => request.blocks.iter().rev().find_map(|block| self.turns.remove(block)),
        }
    }

    /// What the worker holds of this prompt. Afterwards it holds all that fits.
    fn hit(&mut self, request: &Request, side: usize, worker: u32, before: Option<Turn>) -> u64 {
        let (cache, sticky) = (&mut self.caches[side][worker as usize], self.servers.sticky);
        let held = if !request.blocks.is_empty() {
            let found = request.blocks.iter().map_while(|&block| cache.tokens(block)).sum();
            // Last block first, so that a prompt is evicted from its end.
            request.blocks.iter().rev().for_each(|&block| cache.keep(block, self.block_tokens));
            Some(found)
        } else if let Some(id) = request.conversation {
            let found = cache.tokens(id).unwrap_or(0);
            cache.keep(id, request.tokens + if side == DECODE { request.output_tokens } else { 0 });
            before.map(|before| match request.cached {
                // A prompt that has shrunk was rewritten, or the log left its history out.
                None if before.tokens > request.tokens => 0,
                // The answer was not sent back whole, as happens to reasoning.
                None if found > request.tokens => before.tokens,
                _ => found,
            })
        } else {
            None
        };
        match (request.cached, held) {
            (None, held) => held.unwrap_or(0),
            (Some(logged), Some(held)) if before.is_some() && (held == 0 || !sticky) => {
                logged.min(held)
            }
            // The log tells what one worker held. A random request reaches that one by chance.
            (Some(_), _) if !sticky && self.rng.random_range(0..self.servers.workers[side]) > 0 => {
                0
            }
            (Some(logged), _) => logged.min(cache.capacity),
        }
    }
}
