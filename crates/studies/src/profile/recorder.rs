//! A profile of a forward pass that runs elsewhere, such as in `transformers`.

use kvferry_kernels::{Context, Precision};
use kvferry_model::AttentionInputs;
use kvferry_results::profile::{AttentionProfile, PROFILE_FORMAT_VERSION};
use serde::Deserialize;

use super::layer::{Heads, Layer, LayerResult};
use super::sampling::Sampling;
use super::{Profile, ProfileOptions, aggregate, csv};
use crate::text::Prompt;
use crate::{Error, TextSource};

/// What only the one who ran the pass knows. The fields are those of a profile.
#[derive(Debug, Deserialize)]
#[allow(missing_docs)]
pub struct RunInfo {
    pub model: String,
    pub machine: String,
    pub corpus: String,
    pub precision: String,
    /// If the weights' files are known.
    pub weights_fingerprint: Option<String>,
    pub prefill_s: f64,
    pub peak_alloc_mib: f64,
    pub peak_reserved_mib: f64,
}

/// Takes each attention layer's keys and sampled queries, in order.
pub struct Recorder {
    prompt: Prompt,
    sampling: Sampling,
    kernels: Context,
    layers: Vec<LayerResult>,
    profile: AttentionProfile,
}

impl Recorder {
    /// For a prompt of these ids, with rows at `queries` positions.
    pub fn new(ids: Vec<u32>, queries: usize) -> Result<Self, Error> {
        let ctx = ids.len();
        ProfileOptions { queries, ..ProfileOptions::new("", vec![TextSource::BuiltIn], ctx) }
            .check()?;
        let (prompt, sampling) = (Prompt { name: String::new(), ids }, Sampling::new(ctx, queries));
        let profile = AttentionProfile {
            ctx,
            chunk: ctx,
            query_positions: sampling.spaced.clone(),
            q_is: "as the attention function gets it, pre-scale".into(),
            columns: csv::columns(1),
            format_version: Some(PROFILE_FORMAT_VERSION),
            token_ids_first16: prompt.ids.iter().take(16).copied().collect(),
            token_ids_sha256_u32le: Some(prompt.fingerprint()),
            ..AttentionProfile::default()
        };
        let kernels = Context::new(Precision::F32)?;
        Ok(Self { prompt, sampling, kernels, layers: Vec::new(), profile })
    }

    /// The positions whose queries [`Recorder::add`] needs.
    pub fn positions(&self) -> &[usize] {
        &self.sampling.all
    }

    /// Measures one layer.
    pub fn add(&mut self, heads: Heads, inputs: AttentionInputs<'_>) -> Result<(), Error> {
        let (Heads { heads: count, kv_heads, head_dim, .. }, layer) = (heads, inputs.layer);
        let size = |rows: usize, heads: usize| rows.saturating_mul(heads).saturating_mul(head_dim);
        let fits = count * head_dim > 0
            && count.is_multiple_of(kv_heads)
            && inputs.window.is_none_or(|window| window > 1)
            && inputs.keys.len() == size(self.prompt.ids.len(), kv_heads)
            && inputs.queries.len() == size(self.positions().len(), count)
            && !self.profile.kv_layers_hf_index.contains(&layer);
        if !fits {
            let problem = format!("layer {layer} is not one causal self-attention over the prompt");
            return Err(Error::Options(problem));
        }
        let measured =
            Layer { heads, sampling: &self.sampling, kernels: self.kernels, inputs }.measure();
        self.layers.push(measured.map_err(|_| Error::ScoresNotFinite { layer })?);

        let profile = &mut self.profile;
        (profile.n_qheads, profile.n_kvheads, profile.gqa_ratio) =
            (count, kv_heads, count / kv_heads);
        profile.scale = heads.scale;
        profile.kv_layers_hf_index.push(layer);
        profile.sliding_window_by_layer.extend(inputs.window.map(|window| (layer, window)));
        Ok(())
    }

    /// `None` if no layer was added.
    pub fn finish(self, run: RunInfo) -> Option<Profile> {
        self.layers.first()?;
        let mut summary = AttentionProfile {
            model: run.model,
            machine: run.machine,
            corpus: run.corpus,
            precision: Some(run.precision),
            weights_fingerprint: run.weights_fingerprint,
            prefill_s: run.prefill_s,
            peak_alloc_mib: run.peak_alloc_mib,
            peak_reserved_mib: run.peak_reserved_mib,
            ..self.profile
        };
        let texts = vec![self.layers];
        aggregate::summarise(&mut summary, &[self.prompt], &texts);
        Some(Profile { summary, texts, checkpoint: None })
    }
}
