//! What to profile, and how.

use kvferry_stats::MAX_KEYS;

use super::Resume;
use crate::text::LEAST_CTX;
use crate::{Error, TextOptions, TextSource};

/// More threads than this are a typing mistake.
const MOST_THREADS: usize = 1024;
const MOST_LENGTHS: usize = 32;

/// The options of a profile.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProfileOptions {
    /// Where the texts come from.
    pub texts: Vec<TextSource>,
    /// How to read them.
    pub reading: TextOptions,
    /// Whether each text is taken at its own length, up to `ctx` and the model's limit.
    pub whole: bool,
    /// Further context lengths to measure, rising and below `ctx`.
    pub shorter: Vec<usize>,
    /// The most tokens that the model adds to each prompt, whose queries are measured too.
    pub generate: usize,
    /// Consecutive prompts to cut from each text.
    pub passages: usize,
    /// Tokens in a prompt.
    pub ctx: usize,
    /// Query positions to sample.
    pub queries: usize,
    /// Worker threads; `None` is one for each core.
    pub threads: Option<usize>,
    /// Where to keep a checkpoint, if anywhere.
    pub resume: Option<Resume>,
}

impl ProfileOptions {
    /// The highest `ctx`.
    pub const MOST_CTX: usize = MAX_KEYS;
    /// The default of `queries`.
    pub const QUERIES: usize = 64;

    /// The first `ctx` tokens of each text, with the defaults.
    pub fn new(texts: Vec<TextSource>, ctx: usize) -> Self {
        Self {
            texts,
            reading: TextOptions::default(),
            whole: false,
            shorter: Vec::new(),
            generate: 0,
            passages: 1,
            ctx,
            queries: Self::QUERIES,
            threads: None,
            resume: None,
        }
    }

    /// Refuses options that no model and no text could satisfy.
    pub fn check(&self) -> Result<(), Error> {
        let stdins = self.texts.iter().filter(|&text| *text == TextSource::Stdin).count();
        let counts = [("--queries", self.queries), ("--passages", self.passages)];
        let mistake = if !self
            .shorter
            .iter()
            .chain([&self.ctx])
            .all(|ctx| (LEAST_CTX..=MAX_KEYS).contains(ctx))
        {
            format!("--ctx must be from {LEAST_CTX} to {MAX_KEYS}")
        } else if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == 0) {
            format!("{flag} must be at least 1")
        } else if self.threads.is_some_and(|threads| !(1..=MOST_THREADS).contains(&threads)) {
            format!("--threads must be from 1 to {MOST_THREADS}")
        } else if self.texts.is_empty() {
            "there is no text to profile; pass --text".into()
        } else if stdins > 1 {
            "stdin can be read only once; pass `--text -` once".into()
        } else if self.reading.chat && self.passages > 1 {
            "--passages would cut a chat from its template; pass only one of it and --chat".into()
        } else if self.whole && (self.passages > 1 || !self.shorter.is_empty()) {
            "--whole-records takes one prompt from each text, so it goes with neither --passages nor several --ctx".into()
        } else if self.shorter.len() >= MOST_LENGTHS {
            format!("--ctx takes at most {MOST_LENGTHS} lengths")
        } else {
            return Ok(());
        };
        Err(Error::Options(mistake))
    }
}
