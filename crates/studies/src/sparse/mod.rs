//! What attending to only some keys does to a model's output.

mod attention;
mod policy;

use std::time::Instant;

use kvferry_kernels::{Context, Precision};
use kvferry_model::Projections;
use kvferry_results::sparse::{LayerEffect, SPARSE_FORMAT_VERSION, SparseEntry, SparseResult};
pub use policy::Policy;

use self::attention::{LayerAttention, Tally};
use self::policy::Variant;
use crate::fidelity::{self, Fidelity, Sample};
use crate::runner::{Attention, CacheShape, Passage, Runner, Sink, Work};
use kvferry_host as host;

use crate::prompt::{Prompter, fingerprint};
use crate::text::FORCED_TOKENS;
use crate::{Error, Event, Listener, Result, TextOptions, TextSource};

const BF16_BYTES: f64 = 2.0;
/// At least as many as the questions for the codes have, with any tokenizer.
const MOST_FOLLOWING: usize = 512;

/// What to study.
#[derive(Debug, Clone)]
pub struct Sparse {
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
}

/// By attention layer, what one variant made of the tokens after a prompt.
type Tallies = Vec<(usize, Tally)>;

impl Sparse {
    /// Runs it on the current rayon pool.
    pub fn run(&self, runner: &dyn Runner, listener: Listener<'_>) -> Result<SparseResult> {
        let (model, variants) = (runner.describe(), self.variants());
        if let Some(&layer) = self.dense_layers.iter().find(|&&it| model.layer(it).is_none()) {
            return Err(Error::NoSuchLayer(layer, model.attention_layers()));
        }
        let prompter = Prompter::new(runner, &self.reading, listener)?;
        let text = Sample::read(&self.text, &prompter, self.ctx, model.max_positions)?;
        let needed = self.memory(runner, variants.len());
        host::check_memory(needed, "lower --ctx, ask for fewer policies and shares")?;
        runner.load(listener)?;
        if let Some(window) =
            model.attention.iter().find_map(|it| it.window.filter(|&it| it < self.ctx))
        {
            listener(Event::Note(&format!(
                "a share is of the whole prompt, so a layer with a sliding window of {window} \
                 keeps a larger share of the keys that it sees"
            )));
        }
        // What MLA's heads attend to is not what its cache holds.
        let is_latent =
            runner.cache_parts()?.iter().any(|it| matches!(it.shape, CacheShape::Latent { .. }));
        let bytes_per_step =
            |numbers: f64| (!is_latent).then_some(numbers * BF16_BYTES / FORCED_TOKENS as f64);

        let (began, needles) = (Instant::now(), text.needles.as_ref().filter(|_| self.codes));
        let passes = if needles.is_some() { 2.0 } else { 1.0 };
        let progress = |pass: f64| move |share| listener(Event::Progress((pass + share) / passes));
        let (mut exact, mut fidelities) = (None, Vec::new());
        let tallies = self.pass(runner, &text.passage, progress(0.0), &mut |logits| {
            match &exact {
                None => exact = Some(logits),
                Some(exact) => {
                    fidelities.push(fidelity::compare(exact, &logits, model.vocab_size)?)
                }
            }
            Ok(())
        })?;
        let mut answers = Vec::new();
        if let Some(needles) = needles {
            let passage =
                Passage { prompt: needles.prompt.clone(), following: needles.questions() };
            self.pass(runner, &passage, progress(1.0), &mut |logits| {
                answers.push(needles.answers(&logits));
                Ok(())
            })?;
        }
        let entry = |(branch, (variant, fidelity)): (usize, (&Variant, Fidelity))| {
            let all = total(&tallies[branch]);
            let effect = |&(layer, it): &(usize, Tally)| {
                let output_error = (it.squared_error / it.squared_output).sqrt();
                (layer, LayerEffect { mass_kept: it.mass / it.rows, output_error })
            };
            SparseEntry {
                policy: variant.policy.to_string(),
                keep: variant.keep,
                page_tokens: variant.policy.has_pages().then_some(variant.page_tokens),
                mean_kl: fidelity.mean_kl,
                max_kl: Some(fidelity.max_kl),
                top1_agreement: fidelity.top1_agreement,
                mass_kept: Some(all.mass / all.rows),
                bytes_per_step: bytes_per_step(all.read),
                choosing_bytes_per_step: bytes_per_step(all.read_to_choose),
                retrieval: needles.map(|it| it.score(&answers[0], &answers[branch])),
                by_layer: tallies[branch].iter().map(effect).collect(),
            }
        };
        let result = SparseResult {
            format_version: SPARSE_FORMAT_VERSION,
            model: model.name.clone(),
            machine: model.machine(),
            text: text.name.clone(),
            token_ids_sha256_u32le: fingerprint(
                &[&text.passage.prompt[..], &text.passage.following].concat(),
            ),
            ctx: self.ctx,
            forced_tokens: FORCED_TOKENS,
            precision: model.precision.clone(),
            elapsed_s: Some(began.elapsed().as_secs_f64()),
            dense_layers: self.dense_layers.clone(),
            dense_bytes_per_step: bytes_per_step(total(&tallies[0]).read),
            kl_budget: Some(self.max_kl),
            advice: Vec::new(),
            results: (1..).zip(variants.iter().zip(fidelities)).map(entry).collect(),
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

    /// Prefills once. What follows runs densely, and then under each variant.
    fn pass(
        &self,
        runner: &dyn Runner,
        passage: &Passage,
        progress: impl Fn(f64) + Sync,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<Vec<Tallies>> {
        let (variants, kernels) =
            ([vec![Variant::DENSE], self.variants()].concat(), Context::new(Precision::F32)?);
        let (mut tallies, mut prepared) =
            (vec![Tallies::new(); variants.len()], None::<LayerAttention>);
        let (mut done, all) = (0.0, (variants.len() * runner.describe().attention.len()) as f64);
        progress(0.0);
        let mut attend =
            |branch: usize, layer: &Attention, cache: [&[f32]; 2], new: &Projections| {
                prepared.take_if(|it| it.config.index != layer.index);
                let attention = prepared.get_or_insert_with(|| {
                    LayerAttention::new(layer, kernels, cache, passage.following.len())
                });
                let is_dense = self.dense_layers.contains(&layer.index);
                let (mixed, tally) =
                    attention.attend(if is_dense { Variant::DENSE } else { variants[branch] }, new);
                tallies[branch].push((layer.index, tally));
                done += 1.0;
                progress(done / all);
                mixed
            };
        runner.vary_attention(passage, variants.len(), &mut attend, logits)?;
        Ok(tallies)
    }

    /// The runner's, three copies of a layer's cache, and two runs' logits.
    fn memory(&self, runner: &dyn Runner, variants: usize) -> u64 {
        let (model, tokens) = (runner.describe(), self.ctx + MOST_FOLLOWING);
        let Attention { kv_heads, head_dim, .. } = model.attention[0];
        let cache = tokens * (6 * kv_heads * head_dim + 64 * rayon::current_num_threads());
        let floats = cache + 2 * MOST_FOLLOWING * model.vocab_size;
        runner.memory(Work::Branches(self.ctx, variants * MOST_FOLLOWING)) + 4 * floats as u64
    }
}

fn total(layers: &[(usize, Tally)]) -> Tally {
    layers.iter().fold(Tally::default(), |sum, it| sum + it.1)
}
