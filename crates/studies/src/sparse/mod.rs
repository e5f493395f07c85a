//! What attending to only some keys does to a model's output.

mod attention;
mod policy;

use std::time::Instant;

use kvferry_kernels::{Context, Precision};
use kvferry_model::{Config, Head, LayerCache, LayerKind, Model, Options, Sequence, Source};
use kvferry_results::sparse::{LayerEffect, SPARSE_FORMAT_VERSION, SparseEntry, SparseResult};
pub use policy::Policy;

use self::attention::{LayerAttention, Tally};
use self::policy::Variant;
use crate::fidelity::{self, Passage};
use crate::profile::ProfileOptions;
use kvferry_host as host;

use crate::text::{FORCED_TOKENS, Prompter, fingerprint};
use crate::{Error, Event, Listener, Result, TextOptions, TextSource};

const BF16_BYTES: f64 = 2.0;
/// At least as many as the questions for the codes have, with any tokenizer.
const MOST_FOLLOWING: usize = 512;

/// What to study.
#[derive(Debug, Clone)]
pub struct Sparse {
    /// A hub name or a folder.
    pub model: String,
    /// It has the prompt, and what follows it.
    pub text: TextSource,
    /// How to read it.
    pub reading: TextOptions,
    /// Tokens in the prompt; at least 1.
    pub ctx: usize,
    /// Each is tried at each share.
    pub policies: Vec<Policy>,
    /// Shares above 0, up to 1.
    pub shares: Vec<f64>,
    /// The page sizes to try, for the policies that have pages; each at least 1.
    pub page_tokens: Vec<usize>,
    /// Layers that attend to everything.
    pub dense_layers: Vec<usize>,
    /// The budget for the mean KL.
    pub max_kl: f64,
    /// Whether to ask for hidden codes too, which takes a second prefill.
    pub codes: bool,
    /// The arithmetic of the forward pass.
    pub precision: Precision,
}

/// What one variant made of the tokens after a prompt.
struct Outcome {
    sequence: Sequence,
    layers: Vec<(usize, Tally)>,
}

impl Sparse {
    /// Runs it on the current rayon pool.
    pub fn run(&self, listener: Listener<'_>) -> Result<SparseResult> {
        let context = Context::new(self.precision)?;
        let (source, options) = (
            Source::resolve(&self.model)?,
            Options { context, chunk: ProfileOptions::CHUNK, nf4: false },
        );
        let (config, variants) = (source.config()?, self.variants());
        if let Some(&layer) = self.dense_layers.iter().find(|it| !config.kv_layers().contains(it)) {
            return Err(Error::NoSuchLayer(layer, config.kv_layers()));
        }
        let prompter = Prompter::new(&source, &self.reading, listener)?;
        let text = Passage::read(&self.text, &prompter, self.ctx, config.max_positions())?;
        let needed = self.memory(&config, &options, variants.len());
        host::check_memory(needed, "lower --ctx, ask for fewer policies and shares")?;
        let model = Model::open(&source, &mut |download| listener(Event::Download(download)))?;

        let (began, needles) = (Instant::now(), text.needles.as_ref().filter(|_| self.codes));
        let passes = if needles.is_some() { 2.0 } else { 1.0 };
        let pass = |number: f64, prompt, following: &[u32]| {
            let progress = |share| listener(Event::Progress((number + share) / passes));
            self.pass(&model, &options, &variants, (prompt, following), progress)
        };
        let (prompt, forced) = text.tokens.split_at(self.ctx);
        let (dense, outcomes) = pass(0.0, prompt, forced)?;
        let head = Head::load(&model, &options)?;
        let (exact, mut results) = (model.logits(&head, dense.sequence), Vec::new());
        for (variant, Outcome { sequence, layers }) in variants.iter().zip(outcomes) {
            let fidelity =
                fidelity::compare(&exact, &model.logits(&head, sequence), config.vocab_size)?;
            let all = total(&layers);
            let rows = (FORCED_TOKENS * config.heads) as f64;
            let effect = |&(layer, it): &(usize, Tally)| {
                let output_error = (it.squared_error / it.squared_output).sqrt();
                (layer, LayerEffect { mass_kept: it.mass / rows, output_error })
            };
            results.push(SparseEntry {
                policy: variant.policy.to_string(),
                keep: variant.keep,
                page_tokens: variant.policy.has_pages().then_some(variant.page_tokens),
                mean_kl: fidelity.mean_kl,
                max_kl: Some(fidelity.max_kl),
                top1_agreement: fidelity.top1_agreement,
                mass_kept: Some(all.mass / rows / layers.len() as f64),
                bytes_per_step: Some(bytes_per_step(all.read)),
                choosing_bytes_per_step: Some(bytes_per_step(all.read_to_choose)),
                retrieval: None,
                by_layer: layers.iter().map(effect).collect(),
            });
        }
        if let Some(needles) = needles {
            let (dense, outcomes) = pass(1.0, &needles.prompt, &needles.questions())?;
            let answers = |it: Outcome| needles.answers(&model.logits(&head, it.sequence));
            let dense = answers(dense);
            for (entry, outcome) in results.iter_mut().zip(outcomes) {
                entry.retrieval = Some(needles.score(&dense, &answers(outcome)));
            }
        }
        let result = SparseResult {
            format_version: SPARSE_FORMAT_VERSION,
            model: self.model.clone(),
            machine: host::describe(),
            text: text.name,
            token_ids_sha256_u32le: fingerprint(&text.tokens),
            ctx: self.ctx,
            forced_tokens: FORCED_TOKENS,
            precision: context.arithmetic_name().into(),
            elapsed_s: Some(began.elapsed().as_secs_f64()),
            dense_layers: self.dense_layers.clone(),
            dense_bytes_per_step: Some(bytes_per_step(total(&dense.layers).read)),
            kl_budget: Some(self.max_kl),
            advice: Vec::new(),
            results,
        };
        Ok(result.with_advice())
    }

    /// Each once, with rising shares.
    fn variants(&self) -> Vec<Variant> {
        let (mut shares, mut variants) = (self.shares.clone(), Vec::new());
        shares.sort_by(f64::total_cmp);
        for &policy in &self.policies {
            for &page_tokens in if policy.has_pages() { &self.page_tokens[..] } else { &[1] } {
                for variant in shares.iter().map(|&keep| Variant { policy, keep, page_tokens }) {
                    if !variants.contains(&variant) {
                        variants.push(variant);
                    }
                }
            }
        }
        variants
    }

    /// Prefills `prompt` once. As each layer's cache is final, what follows passes that layer,
    /// densely and under each variant.
    fn pass(
        &self,
        model: &Model,
        options: &Options,
        variants: &[Variant],
        (prompt, following): (&[u32], &[u32]),
        progress: impl Fn(f64),
    ) -> Result<(Outcome, Vec<Outcome>)> {
        let (config, start) = (model.config(), model.sequence(following, prompt.len())?);
        let fresh = || Outcome { sequence: start.clone(), layers: Vec::new() };
        let (mut dense, mut outcomes) = (fresh(), Vec::from_iter(variants.iter().map(|_| fresh())));
        model.prefill_cache(prompt, options, |index, cache| {
            progress(index as f64 / config.layers.len() as f64);
            let mut layer = model.load_layer(index, options)?;
            let all = variants.iter().zip(&mut outcomes).chain([(&Variant::DENSE, &mut dense)]);
            let (LayerCache::Kv { keys, values }, LayerKind::Attention { window }) =
                (&cache, config.layers[index])
            else {
                all.for_each(|(_, it)| drop(layer.resume(&cache, &mut it.sequence)));
                return Ok(());
            };
            let mut attention = LayerAttention::new(
                config,
                options.context,
                (index, window),
                [keys, values],
                following.len(),
            );
            for (&variant, Outcome { sequence, layers }) in all {
                let variant =
                    if self.dense_layers.contains(&index) { Variant::DENSE } else { variant };
                layer.resume_with(sequence, |new, mixed| {
                    layers.push((index, attention.attend(variant, new, mixed)))
                });
            }
            Ok::<_, Error>(())
        })?;
        Ok((dense, outcomes))
    }

    /// The prefill, a second copy of a layer and its cache, the LM head, and the sequences.
    fn memory(&self, config: &Config, options: &Options, variants: usize) -> u64 {
        let tokens = self.ctx + MOST_FOLLOWING;
        let cache =
            tokens * (4 * config.kv_heads * config.head_dim + 64 * rayon::current_num_threads());
        let head = config.vocab_size * (2 * config.hidden_size + 2 * MOST_FOLLOWING);
        let floats = cache + head + variants * MOST_FOLLOWING * config.hidden_size;
        config.prefill_memory(self.ctx, options)
            + 2 * config.prefill_memory(0, options)
            + 4 * floats as u64
    }
}

fn total(layers: &[(usize, Tally)]) -> Tally {
    layers.iter().fold(Tally::default(), |sum, it| sum + it.1)
}

fn bytes_per_step(numbers: f64) -> f64 {
    numbers * BF16_BYTES / FORCED_TOKENS as f64
}
