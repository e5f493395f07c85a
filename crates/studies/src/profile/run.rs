//! The long part: each prompt through the model, with each layer measured on the way.

use std::mem;

use kvferry_model::{AttentionInputs, LayerKind, Model, Observer, Timing};
use kvferry_results::profile::{AttentionProfile, PROFILE_FORMAT_VERSION};

use super::checkpoint::{Checkpoint, Done};
use super::layer::{Heads, Layer};
use super::sampling::Sampling;
use super::{Profile, ProfileJob, aggregate, csv, generation, scaling};
use kvferry_host::{self as host, MIB};

use crate::text::Prompt;
use crate::{Error, Event, Listener, TextSource};

impl ProfileJob {
    /// Fetches the weights if need be, and profiles every prompt.
    pub fn run(&self, listener: Listener<'_>) -> Result<Profile, Error> {
        let threads = self.threads;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|cause| Error::Threads { threads, cause: cause.to_string() })?;
        let model = Model::open(&self.source, &mut |download| listener(Event::Download(download)))?;
        let checkpoint = (self.options.resume.as_ref())
            .map(|resume| Checkpoint::new(resume, &self.identity(&model), listener));
        let sampling = self.sampling(self.options.ctx, 0);
        let mut run = Run { job: self, listener, checkpoint, sampling, done: Done::default() };
        pool.install(|| run.finish(&model))?;

        let mut summary = self.describe(&run.done);
        summary.weights_fingerprint = Some(kvferry_model::fingerprint(model.files())?);
        aggregate::summarise(&mut summary, &self.prompts, &run.done.texts);
        if !self.options.shorter.is_empty() {
            let lengths = [&self.options.shorter[..], &[self.options.ctx]].concat();
            summary.scaling = Some(scaling::summarise(&lengths, &run.done.texts));
        }
        if let Some(first) = run.done.answers.first() {
            let (tokens, first) = (
                run.done.answers.iter().map(Vec::len).sum(),
                self.source.tokenizer()?.decode(first)?,
            );
            summary.generated = Some(generation::summarise(&run.done.texts, tokens, first));
        }
        run.done.update_peaks();
        // Each peak stands in for the other where a system, or a host program, cannot give it.
        let (allocated, resident) = (run.done.peak_allocated_bytes, run.done.peak_resident_bytes);
        let mib = |bytes: Option<u64>| bytes.unwrap_or(0) as f64 / MIB as f64;
        summary.peak_alloc_mib = mib(allocated.or(resident));
        summary.peak_reserved_mib = mib(resident.or(allocated));
        let checkpoint = run.checkpoint.as_ref().and_then(Checkpoint::owned_path).map(Into::into);
        Ok(Profile { summary, texts: run.done.texts, checkpoint })
    }

    /// Everything that the results depend on. The number of threads is not among it.
    fn identity(&self, model: &Model) -> String {
        let kvferry_model::Options { context, chunk, nf4 } = self.forward;
        let prompts: Vec<_> = self.prompts.iter().map(Prompt::fingerprint).collect();
        let parts = (
            model.identity(),
            context.arithmetic_name(),
            chunk,
            nf4,
            self.sampling(self.options.ctx, 0).spaced,
            &self.options.shorter,
            self.options.generate,
        );
        format!("{parts:?} {prompts:?}")
    }

    /// The keys that say what was measured.
    fn describe(&self, done: &Done) -> AttentionProfile {
        let (config, options, kernels) = (&self.config, &self.options, self.forward.context);
        let weights = if options.nf4 || config.prequantised { "nf4" } else { "native" };
        let precision = kernels.arithmetic_name();
        let sources: Vec<_> = options.texts.iter().map(TextSource::name).collect();
        let template = if options.reading.chat { ", through the chat template" } else { "" };
        let window = |(layer, kind): (usize, &LayerKind)| match *kind {
            LayerKind::Attention { window } => Some((layer, window?)),
            LayerKind::DeltaNet => None,
        };
        AttentionProfile {
            model: format!("{} ({weights} weights, compute {precision})", options.model),
            machine: format!("{}, {} kernels", host::describe(), kernels.isa_name()),
            ctx: options.ctx,
            chunk: options.chunk.min(options.ctx),
            corpus: format!(
                "{}{template}, {}",
                sources.join(" and "),
                if options.whole { "whole" } else { "first tokens" }
            ),
            query_positions: self.sampling(options.ctx, 0).spaced,
            n_qheads: config.heads,
            n_kvheads: config.kv_heads,
            gqa_ratio: config.heads / config.kv_heads,
            kv_layers_hf_index: config.kv_layers(),
            scale: config.scale(),
            q_is: config.query_description(),
            prefill_s: done.prefill_s,
            columns: csv::columns(self.prompts.len()),
            format_version: Some(PROFILE_FORMAT_VERSION),
            load_s: Some(done.load_s),
            precision: Some(precision.into()),
            weights: Some(weights.into()),
            threads: Some(self.threads),
            token_ids_first16: self.prompts[0].ids.iter().take(16).copied().collect(),
            token_ids_sha256_u32le: Some(self.prompts[0].fingerprint()),
            sliding_window_by_layer: config.layers.iter().enumerate().filter_map(window).collect(),
            ..AttentionProfile::default()
        }
    }
}

struct Run<'a> {
    job: &'a ProfileJob,
    listener: Listener<'a>,
    checkpoint: Option<Checkpoint<'a>>,
    /// Of the prompt under way.
    sampling: Sampling,
    done: Done,
}

impl Run<'_> {
    fn finish(&mut self, model: &Model) -> Result<(), Error> {
        let mut resume = None;
        if let Some((done, hidden)) = self.checkpoint.as_mut().and_then(Checkpoint::load) {
            resume = Some(kvferry_model::Resume { next_layer: done.next_layer, hidden });
            self.done = done;
        }
        let job = self.job;
        for (index, prompt) in job.prompts.iter().enumerate().skip(self.done.texts.len()) {
            if job.options.generate > 0 && self.done.answers.len() == index {
                let limits = (job.options.generate, &job.source.end_tokens()?[..]);
                let answer = generation::answer(model, &job.forward, &prompt.ids, limits, |it| {
                    self.advance(it / 2.0)
                })?;
                self.done.answers.push(answer);
            }
            let answer = self.done.answers.get(index).map_or(&[][..], Vec::as_slice);
            self.sampling = job.sampling(prompt.ids.len(), answer.len());
            // The answer's queries are those of decoding it, since each sees only what came before.
            let (ids, positions) = ([&prompt.ids, answer].concat(), self.sampling.all.clone());
            let timing = model.prefill(&ids, &positions, &job.forward, resume.take(), self)?;
            self.done.prefill_s += timing.compute.as_secs_f64();
            self.done.load_s += timing.load.as_secs_f64();
            self.done.texts.push(mem::take(&mut self.done.layers));
        }
        Ok(())
    }

    /// `share` is of the prompt under way.
    fn advance(&self, share: f64) {
        let (finished, prompts) = (self.done.texts.len(), self.job.prompts.len());
        (self.listener)(Event::Progress((finished as f64 + share) / prompts as f64));
    }
}

impl Observer for Run<'_> {
    type Error = Error;

    fn attention(&mut self, inputs: AttentionInputs<'_>) -> Result<(), Error> {
        let (ProfileJob { config, forward, .. }, sampling) = (self.job, &self.sampling);
        let layer = Layer { heads: Heads::of(config), sampling, kernels: forward.context, inputs };
        let result = layer.measure().map_err(|_| Error::ScoresNotFinite { layer: inputs.layer })?;
        self.done.layers.push(result);
        Ok(())
    }

    fn progress(&mut self, _layer: usize, share: f64) -> Result<(), Error> {
        self.advance(if self.job.options.generate > 0 { (1.0 + share) / 2.0 } else { share });
        Ok(())
    }

    fn layer_done(
        &mut self,
        next_layer: usize,
        hidden: &[f32],
        so_far: Timing,
    ) -> Result<(), Error> {
        if let Some(checkpoint) = self.checkpoint.as_mut().filter(|it| it.is_due()) {
            let done = &mut self.done;
            let before = (done.prefill_s, done.load_s);
            done.prefill_s += so_far.compute.as_secs_f64();
            done.load_s += so_far.load.as_secs_f64();
            done.next_layer = next_layer;
            done.update_peaks();
            checkpoint.save(done, hidden);
            // The prompt's whole time is added when it ends.
            (done.prefill_s, done.load_s) = before;
        }
        Ok(())
    }
}
