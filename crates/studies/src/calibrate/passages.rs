//! From texts to the passages that a codebook is fitted to and tried on.

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{Error, Event, Listener, Result};

const PROMPT_TOKENS: usize = 1024;
const LEAST_PROMPT_TOKENS: usize = 256;
const FOLLOWING_TOKENS: usize = 128;
const QUOTE_TOKENS: usize = 32;
const MOST_PASSAGES: usize = 24;
/// Fewer than this work, but fit worse.
const ADVISED_PASSAGES: usize = 10;
const HOLD_OUT_EVERY: usize = 4;
/// Passages are spread over at most this much of the texts, since tokenising takes time.
pub const MOST_TOKENS: usize = 400_000;
const PROBED_PASSAGES: usize = 3;

/// Model-written prose, code, data and chat: the profiler's essay, and more.
pub fn built_in_text() -> &'static str {
    concat!(
        include_str!("../text/built_in.txt"),
        include_str!("texts/prose.txt"),
        include_str!("texts/code.txt"),
        include_str!("texts/chat.txt")
    )
}

pub(super) struct Passage {
    pub prompt: Vec<u32>,
    pub following: Vec<u32>,
}

pub(super) struct Passages {
    /// In each prompt.
    pub tokens: usize,
    /// Half of what follows each is quoted from its prompt, since a text's own next words seldom
    /// need anything that lies far back.
    pub fitted: Vec<Passage>,
    pub held_out: Vec<Passage>,
}

impl Passages {
    /// `ids` is all the texts, one after another.
    pub fn cut(ids: &[u32], max_positions: usize, listener: Listener<'_>) -> Result<Self> {
        let tokens = PROMPT_TOKENS.min(max_positions.saturating_sub(FOLLOWING_TOKENS));
        if tokens < LEAST_PROMPT_TOKENS {
            return Err(Error::Unsuited("it has fewer than 384 positions"));
        }
        let room = ids.len().saturating_sub(FOLLOWING_TOKENS);
        let count = MOST_PASSAGES.min(room / tokens);
        if count < HOLD_OUT_EVERY {
            let needed = HOLD_OUT_EVERY * tokens + FOLLOWING_TOKENS;
            return Err(Error::ShortCalibrationText { tokens: ids.len(), needed });
        }
        if count < ADVISED_PASSAGES {
            let (given, advised) = (ids.len(), ADVISED_PASSAGES * tokens + FOLLOWING_TOKENS);
            listener(Event::Note(&format!(
                "the texts have {given} tokens; {advised} or more fit better"
            )));
        }
        let mut rng = SmallRng::seed_from_u64(0);
        let mut passages = Self { tokens, fitted: Vec::new(), held_out: Vec::new() };
        for number in 0..count {
            let (prompt, rest) = ids[number * (room / count)..].split_at(tokens);
            let mut passage =
                Passage { prompt: prompt.into(), following: rest[..FOLLOWING_TOKENS].into() };
            if number % HOLD_OUT_EVERY == 1 {
                passages.held_out.push(passage);
                continue;
            }
            for quote in passage.following[FOLLOWING_TOKENS / 2..].chunks_mut(QUOTE_TOKENS) {
                let start = rng.random_range(tokens / 16..tokens * 3 / 4);
                quote.copy_from_slice(&prompt[start..][..QUOTE_TOKENS]);
            }
            passages.fitted.push(passage);
        }
        Ok(passages)
    }

    /// The numbers of the fitted passages that get noise.
    pub fn probed(&self) -> [usize; PROBED_PASSAGES] {
        std::array::from_fn(|at| (2 * at + 1) * self.fitted.len() / (2 * PROBED_PASSAGES))
    }
}
