//! The long part: each prompt through the model, with each layer measured on the way.

use std::mem;

use kvferry_kernels::{Context, Precision};
use kvferry_model::{AttentionInputs, Observer, Timing};
use kvferry_results::profile::{AttentionProfile, PROFILE_FORMAT_VERSION};

use super::checkpoint::{Checkpoint, Done};
use super::layer::Layer;
use super::sampling::Sampling;
use super::{Profile, ProfileJob, ProfileOptions, aggregate, csv, generation, scaling};
use kvferry_host::MIB;

use crate::prompt::Prompt;
use crate::runner::{Description, Kind};
use crate::{Error, Event, Listener, TextSource};

impl ProfileJob {
    /// Fetches the weights if need be, and profiles every prompt.
    pub fn run(&self, listener: Listener<'_>) -> Result<Profile, Error> {
        let threads = self.threads;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|cause| Error::Threads { threads, cause: cause.to_string() })?;
        pool.install(|| self.run_on_this_thread(listener))
    }

    /// Likewise, with the runner's passes on this thread and the statistics on rayon's pool.
    pub fn run_on_this_thread(&self, listener: Listener<'_>) -> Result<Profile, Error> {
        let files = self.runner.load(listener)?;
        let checkpoint = (self.options.resume.as_ref().zip(self.identity()))
            .map(|(resume, identity)| Checkpoint::new(resume, &identity, listener));
        let (sampling, kernels) =
            (self.sampling(self.options.ctx, 0), Context::new(Precision::F32)?);
        let mut run =
            Run { job: self, listener, checkpoint, sampling, kernels, done: Done::default() };
        run.finish()?;

        let mut summary = self.describe(&run.done);
        summary.weights_fingerprint =
            (!files.is_empty()).then(|| kvferry_model::fingerprint(&files)).transpose()?;
        aggregate::summarise(&mut summary, &self.prompts, &run.done.texts);
        if !self.options.shorter.is_empty() {
            let lengths = [&self.options.shorter[..], &[self.options.ctx]].concat();
            summary.scaling = Some(scaling::summarise(&lengths, &run.done.texts));
        }
        if let Some((first, source)) = run.done.answers.first().zip(self.runner.source()) {
            let tokens = run.done.answers.iter().map(Vec::len).sum();
            // A model without a tokenizer.json still has its figures.
            let first = source.tokenizer().and_then(|it| it.decode(first)).unwrap_or_default();
            summary.generated = Some(generation::summarise(&run.done.texts, tokens, first));
        }
        run.done.update_peaks();
        // Each peak stands in for the other where a system, or a host program, cannot give it.
        let on_host = [
            run.done.peak_allocated_bytes.filter(|_| self.runner.describe().runner == Kind::Native),
            run.done.peak_resident_bytes,
        ];
        let [allocated, resident] = self.runner.device_peaks()?.map_or(on_host, |it| it.map(Some));
        let mib = |bytes: Option<u64>| bytes.unwrap_or(0) as f64 / MIB as f64;
        summary.peak_alloc_mib = mib(allocated.or(resident));
        summary.peak_reserved_mib = mib(resident.or(allocated));
        let checkpoint = run.checkpoint.as_ref().and_then(Checkpoint::owned_path).map(Into::into);
        Ok(Profile { summary, texts: run.done.texts, checkpoint })
    }

    /// Everything that the results depend on. The number of threads is not among it.
    fn identity(&self) -> Option<String> {
        let prompts: Vec<_> = self.prompts.iter().map(Prompt::fingerprint).collect();
        let ProfileOptions { ctx, shorter, generate, .. } = &self.options;
        let parts = (self.runner.identity()?, self.sampling(*ctx, 0).spaced, shorter, generate);
        Some(format!("{parts:?} {prompts:?}"))
    }

    /// The keys that say what was measured.
    fn describe(&self, done: &Done) -> AttentionProfile {
        let (model, options) = (self.runner.describe(), &self.options);
        let (Description { name, weights, precision, .. }, first) = (model, &model.attention[0]);
        let sources: Vec<_> = options.texts.iter().map(TextSource::name).collect();
        let template = if options.reading.chat { ", through the chat template" } else { "" };
        AttentionProfile {
            model: format!("{name} ({weights} weights, compute {precision})"),
            machine: model.machine(),
            ctx: options.ctx,
            chunk: model.chunk.min(options.ctx),
            corpus: format!(
                "{}{template}, {}",
                sources.join(" and "),
                if options.whole { "whole" } else { "first tokens" }
            ),
            query_positions: self.sampling(options.ctx, 0).spaced,
            n_qheads: first.heads,
            n_kvheads: first.kv_heads,
            gqa_ratio: first.heads / first.kv_heads,
            kv_layers_hf_index: model.attention_layers(),
            scale: first.scale,
            q_is: model.q_is.clone(),
            prefill_s: done.prefill_s,
            columns: csv::columns(self.prompts.len()),
            format_version: Some(PROFILE_FORMAT_VERSION),
            load_s: Some(done.load_s),
            precision: Some(precision.into()),
            weights: Some(weights.into()),
            threads: Some(self.threads),
            token_ids_first16: self.prompts[0].ids.iter().take(16).copied().collect(),
            token_ids_sha256_u32le: Some(self.prompts[0].fingerprint()),
            sliding_window_by_layer: model
                .attention
                .iter()
                .filter_map(|it| Some((it.index, it.window?)))
                .collect(),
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
    kernels: Context,
    done: Done,
}

impl Run<'_> {
    fn finish(&mut self) -> Result<(), Error> {
        let mut resume = None;
        if let Some((done, hidden)) = self.checkpoint.as_mut().and_then(Checkpoint::load) {
            resume = Some(kvferry_model::Resume { next_layer: done.next_layer, hidden });
            self.done = done;
        }
        let job = self.job;
        for (index, prompt) in job.prompts.iter().enumerate().skip(self.done.texts.len()) {
            if job.options.generate > 0 && self.done.answers.len() == index {
                let ends = job.runner.source().map(|it| it.end_tokens()).transpose()?;
                let limits = (job.options.generate, ends.as_deref().unwrap_or_default());
                let answer = generation::answer(&*job.runner, &prompt.ids, limits, |it| {
                    self.advance(it / 2.0)
                })?;
                self.done.answers.push(answer);
            }
            let answer = self.done.answers.get(index).map_or(&[][..], Vec::as_slice);
            self.sampling = job.sampling(prompt.ids.len(), answer.len());
            // The answer's queries are those of decoding it, since each sees only what came before.
            let (ids, positions) = ([&prompt.ids, answer].concat(), self.sampling.all.clone());
            let timing = job.runner.observe(&ids, &positions, resume.take(), self)?;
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
        let heads = self.job.runner.describe().layer(inputs.layer).expect("it was described");
        let layer = Layer { heads, sampling: &self.sampling, kernels: self.kernels, inputs };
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
