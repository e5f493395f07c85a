//! Everything that can be known, and refused, without the weights.

use std::collections::HashSet;

use super::ProfileOptions;
use super::layer::{BLOCK_ROWS, MeasuredRow};
use super::sampling::Sampling;
use kvferry_host::{self as host, MemoryError};

use crate::prompt::{Cut, Prompt, Prompter};
use crate::runner::{Attention, Runner, Work};
use crate::text::{Contents, LEAST_CTX};
use crate::{Error, Event, Listener};

/// A profile that has passed every check and is ready to run.
pub struct ProfileJob {
    pub(super) options: ProfileOptions,
    pub(super) runner: Box<dyn Runner>,
    pub(super) prompts: Vec<Prompt>,
    pub(super) threads: usize,
}

impl ProfileJob {
    /// Reads the texts and the model's small files, and checks that the run can succeed.
    pub fn prepare(
        runner: Box<dyn Runner>,
        options: ProfileOptions,
        listener: Listener<'_>,
    ) -> Result<Self, Error> {
        options.check()?;
        let ProfileOptions { ctx, passages, whole, generate, .. } = options;
        let read = |text: &crate::TextSource| {
            text.read(&options.reading, ctx.saturating_mul(passages), false)
        };
        let contents = options.texts.iter().map(read).collect::<Result<Vec<_>, _>>()?;

        let limit = runner.describe().max_positions;
        let room = limit.min(ProfileOptions::MOST_CTX).saturating_sub(generate);
        let ctx = if whole { ctx.min(room).max(LEAST_CTX) } else { ctx };
        if ctx > limit {
            return Err(Error::BeyondModel { ctx, limit });
        } else if ctx > room {
            return Err(Error::NoRoomToGenerate { ctx, generate, limit });
        }

        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = options.threads.unwrap_or_else(cores);
        let options = ProfileOptions { ctx, ..options };
        let mut job = Self { runner, prompts: Vec::new(), threads, options };
        // Tokenising many passages takes long, so those that cannot fit are refused first.
        if passages > 1 {
            let long_enough = |it: &&Contents| it.longest_bytes() >= ctx.saturating_mul(passages);
            job.check_memory(contents.iter().filter(long_enough).count() * passages)?;
        }
        let prompter = Prompter::new(&*job.runner, &job.options.reading, listener)?;
        for (text, contents) in job.options.texts.iter().zip(contents) {
            let cut = Cut { ctx, passages, whole };
            job.prompts.extend(prompter.prompts(&text.name(), contents, cut)?);
        }
        drop(prompter);
        let ctx = job.prompts.iter().map(|it| it.ids.len()).max().unwrap_or(ctx);
        job.options.ctx = ctx;
        job.check_memory(job.prompts.len())?;
        job.drop_repeats(listener);
        let sampled = job.sampling(ctx, 0).spaced.len();
        if sampled < job.options.queries {
            let note = format!("--ctx {ctx} has only {sampled} positions to sample queries from");
            listener(Event::Note(&note));
        }
        Ok(job)
    }

    /// For a prompt of `tokens` that `generated` follow.
    pub(super) fn sampling(&self, tokens: usize, generated: usize) -> Sampling {
        let of = |ctx| Sampling::new(ctx, self.options.queries);
        let sampling = self
            .options
            .shorter
            .iter()
            .fold(of(tokens), |all, &ctx| all.with_further(of(ctx).spaced));
        if generated == 0 {
            return sampling;
        }
        let end = tokens.saturating_sub(generated).max(1)..tokens;
        sampling.with_further(end.collect()).with_further((tokens..tokens + generated).collect())
    }

    /// A repeated prompt is no new sample, and would make the confidence intervals too narrow.
    fn drop_repeats(&mut self, listener: Listener<'_>) {
        let (given, mut seen) = (self.prompts.len(), HashSet::new());
        self.prompts.retain(|prompt| seen.insert(prompt.fingerprint()));
        if self.prompts.len() < given {
            listener(Event::Note(&format!(
                "left out {} of {given} texts: their first {} tokens repeat an earlier text's",
                given - self.prompts.len(),
                self.options.ctx
            )));
        }
    }

    fn check_memory(&self, prompts: usize) -> Result<(), MemoryError> {
        let remedy = "lower --ctx, --chunk or --queries, profile fewer texts or passages";
        host::check_memory(self.memory_needed(prompts), remedy)
    }

    fn memory_needed(&self, prompts: usize) -> u64 {
        let attention = &self.runner.describe().attention;
        let Attention { heads, kv_heads, head_dim, .. } = attention[0];
        let ProfileOptions { ctx, generate, .. } = self.options;
        let (tokens, sampling) = (ctx + generate, self.sampling(ctx, generate));
        let (ctx, float) = (tokens as f64, size_of::<f32>() as f64);
        let queries = sampling.all.len() as f64 * heads as f64;
        let busy_heads = kv_heads.min(self.threads + 1) as f64;
        let scores = self.threads as f64 * 2.0 * BLOCK_ROWS as f64;
        let scratch =
            float * (ctx * (busy_heads * head_dim as f64 + scores) + queries * head_dim as f64);
        // The rows of every text stay, and a checkpoint copies them.
        let layers = (prompts * attention.len()) as f64;
        let rows = 2.0 * layers * queries * size_of::<MeasuredRow>() as f64;
        let forward = self.runner.memory(Work::Prefill(tokens));
        let decoder = if generate > 0 { self.runner.memory(Work::Decode(tokens)) } else { 0 };
        forward.saturating_add(decoder).saturating_add((scratch + rows) as u64)
    }
}
