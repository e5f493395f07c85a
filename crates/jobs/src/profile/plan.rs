//! Everything that can be known, and refused, without the weights.

use std::collections::HashSet;

use kvferry_kernels::Context;
use kvferry_model::{Config, Source};

use super::layer::{BLOCK_ROWS, MeasuredRow};
use super::prompt::{Prompt, Prompter};
use super::sampling::Sampling;
use super::{Event, Listener, ProfileError, ProfileOptions};
use crate::host::{self, MIB};

/// A profile that has passed every check and is ready to run.
pub struct ProfileJob {
    pub(super) options: ProfileOptions,
    pub(super) source: Source,
    pub(super) config: Config,
    pub(super) forward: kvferry_model::Options,
    pub(super) prompts: Vec<Prompt>,
    pub(super) sampling: Sampling,
    pub(super) threads: usize,
}

impl ProfileJob {
    /// Reads the texts and the model's small files, and checks that the run can succeed.
    pub fn prepare(options: ProfileOptions, listener: Listener<'_>) -> Result<Self, ProfileError> {
        options.check()?;
        let ProfileOptions { ctx, passages, chunk, nf4, .. } = options;
        let forward =
            kvferry_model::Options { context: Context::new(options.precision)?, chunk, nf4 };
        let read =
            |text: &super::TextSource| text.read(options.format, ctx.saturating_mul(passages));
        let contents = options.texts.iter().map(read).collect::<Result<Vec<_>, _>>()?;

        let source = Source::resolve(&options.model)?;
        let config = source.config()?;
        if ctx > config.max_positions() {
            return Err(ProfileError::BeyondModel { ctx, limit: config.max_positions() });
        }
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let mut job = Self {
            source,
            config,
            forward,
            prompts: Vec::new(),
            sampling: Sampling::new(ctx, options.queries),
            threads: options.threads.unwrap_or_else(cores),
            options,
        };

        let prompter = Prompter {
            tokenizer: job.source.tokenizer()?,
            chat: job.options.chat.then(|| job.source.chat_template()).transpose()?,
            ctx,
            passages,
            listener,
        };
        for (text, contents) in job.options.texts.iter().zip(contents) {
            if job.options.format.is_none() && contents.is_json_read_as_text() {
                listener(Event::Note(&format!(
                    "{} starts like JSON, but with no record of text, so it is profiled as it \
                     stands; --text-format jsonl says what is missing",
                    text.name()
                )));
            }
            job.prompts.extend(prompter.prompts(&text.name(), contents)?);
        }
        drop(prompter);
        job.check_memory()?;
        job.drop_repeats(listener);
        let sampled = job.sampling.spaced.len();
        if sampled < job.options.queries {
            let note = format!("--ctx {ctx} has only {sampled} positions to sample queries from");
            listener(Event::Note(&note));
        }
        Ok(job)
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

    fn check_memory(&self) -> Result<(), ProfileError> {
        let needed = self.memory_needed();
        match host::available_bytes() {
            Some(available) if needed > available => Err(ProfileError::Memory {
                needed_mib: needed.div_ceil(MIB),
                available_mib: available / MIB,
            }),
            _ => Ok(()),
        }
    }

    fn memory_needed(&self) -> u64 {
        let Config { heads, kv_heads, head_dim, .. } = self.config;
        let (ctx, float) = (self.options.ctx as f64, size_of::<f32>() as f64);
        let queries = self.sampling.all.len() as f64 * heads as f64;
        let busy_heads = kv_heads.min(self.threads + 1) as f64;
        let scores = self.threads as f64 * 2.0 * BLOCK_ROWS as f64;
        let scratch =
            float * (ctx * (busy_heads * head_dim as f64 + scores) + queries * head_dim as f64);
        // The rows of every text stay, and a checkpoint copies them.
        let layers = (self.prompts.len() * self.config.kv_layers().len()) as f64;
        let rows = 2.0 * layers * queries * size_of::<MeasuredRow>() as f64;
        let forward = self.config.prefill_memory(self.options.ctx, &self.forward);
        forward.saturating_add((scratch + rows) as u64)
    }
}
