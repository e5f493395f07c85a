//! From texts to the passages that a codebook is fitted to and tried on.

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::prompt::with_start;
use crate::runner::{Description, Passage};
use crate::{Error, Event, Listener, Result};

const PROMPT_TOKENS: usize = 1024;
const LEAST_PROMPT_TOKENS: usize = 256;
const FOLLOWING_TOKENS: usize = 128;
/// A few tokens cause most of a KL, so a held-out passage goes on for longer where it can.
pub(super) const MOST_FOLLOWING_TOKENS: usize = 256;
const QUOTE_TOKENS: usize = 32;
const MOST_PASSAGES: usize = 24;
/// Fewer than this work, but fit worse.
const ADVISED_PASSAGES: usize = 12;
/// Of at least so many passages, one chooses the step and one measures the result.
const HOLD_OUT_EVERY: usize = 4;
/// If there is text for more than so many of each, it does more good in fitting.
pub(super) const ENOUGH_HELD_OUT: usize = 4;
/// Passages are spread over at most this much of the texts, since tokenising takes time.
pub(super) const MOST_TOKENS: usize = 400_000;
const PROBED_PASSAGES: usize = 3;

/// Model-written prose, code, data and chat: the profiler's essay, and more.
pub(super) const BUILT_IN_TEXT: &str = concat!(
    include_str!("../text/built_in.txt"),
    include_str!("texts/prose.txt"),
    include_str!("texts/reference.txt"),
    include_str!("texts/news.txt"),
    include_str!("texts/code.txt"),
    include_str!("texts/technical.txt"),
    include_str!("texts/data.txt"),
    include_str!("texts/chat.txt")
);

pub(super) struct Passages {
    /// In each prompt.
    pub tokens: usize,
    /// They end in quotes.
    pub fitted: Vec<Passage>,
    /// They choose the step. They have no quotes, which harm `int4` most and would loosen the limit.
    pub tuning: Vec<Passage>,
    /// They choose nothing, and end in quotes.
    pub measured: Vec<Passage>,
}

impl Passages {
    /// `ids` is all the texts, one after another. Each prompt begins with `start`.
    pub fn cut(
        ids: &[u32],
        start: &[u32],
        model: &Description,
        listener: Listener<'_>,
    ) -> Result<Self> {
        let tokens = PROMPT_TOKENS.min(model.max_positions.saturating_sub(FOLLOWING_TOKENS));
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
        let (fitted, tuning, measured) = Default::default();
        let mut passages = Self { tokens, fitted, tuning, measured };
        // Later tokens see less of the prompt through a window, and would make the KL look smaller.
        let window = model.attention.iter().filter_map(|it| it.window).min().unwrap_or(usize::MAX);
        let following = (window / 4).clamp(FOLLOWING_TOKENS, MOST_FOLLOWING_TOKENS);
        let longest = model.max_positions.min(tokens + following);
        let period = HOLD_OUT_EVERY.max(count / ENOUGH_HELD_OUT);
        for number in 0..count {
            let mut prompt = with_start(start, &ids[number * (room / count)..], longest);
            let mut passage = Passage { following: prompt.split_off(tokens), prompt };
            match number % period {
                1 => passages.tuning.push(passage),
                place if place == period / 2 + 1 => passages.measured.push(passage),
                _ => {
                    passage.following.truncate(FOLLOWING_TOKENS);
                    passages.fitted.push(passage);
                }
            }
        }
        let mut rng = SmallRng::seed_from_u64(0);
        passages.fitted.iter_mut().chain(&mut passages.measured).for_each(|it| quote(it, &mut rng));
        Ok(passages)
    }

    /// The fitted passages that get noise.
    pub fn probed(&self) -> [&Passage; PROBED_PASSAGES] {
        std::array::from_fn(|at| {
            &self.fitted[(2 * at + 1) * self.fitted.len() / (2 * PROBED_PASSAGES)]
        })
    }
}

/// Takes the second half of what follows from the prompt, since a text's own next words seldom need
/// anything that lies far back.
fn quote(Passage { prompt, following }: &mut Passage, rng: &mut SmallRng) {
    let half = following.len() / 2;
    for quote in following[half..].chunks_mut(QUOTE_TOKENS) {
        let start = rng.random_range(prompt.len() / 16..prompt.len() * 3 / 4);
        quote.copy_from_slice(&prompt[start..][..quote.len()]);
    }
}
