//! The two passes through the layers.

use kvferry_model::{LayerKind, Model, Options, Sequence};

use super::divergence::DivergenceMeter;
use crate::Result;
use crate::calibrate::fitting::Fitting;
use crate::calibrate::gains::Gains;
use crate::calibrate::passages::{Passage, Passages};
use crate::calibrate::sensitivity::{Attention, Sensitivity};
use crate::calibrate::trial::{Outcome, STEPS, Trial};
use crate::calibrate::{AttentionLayer, Shape, caches};

pub(super) struct Passes<'a> {
    pub model: &'a Model,
    pub options: Options,
    pub shape: Shape,
    pub passages: &'a Passages,
}

/// A prompt, and what follows it after each treatment of its cache.
struct Runs {
    prompt: Sequence,
    exact: Sequence,
    int4: Sequence,
    others: Vec<Sequence>,
}

impl Passes<'_> {
    /// The first pass: puts noise into each layer, and follows it to the logits.
    pub fn probe(&self, progress: impl Fn(f64)) -> Result<Gains> {
        let probed =
            self.passages.probed().map(|number| self.start(&self.passages.fitted[number], 0));
        let mut probed = probed.into_iter().collect::<Result<Vec<_>>>()?;
        let (config, mut gains) = (self.model.config(), Gains::new());
        for index in 0..config.layers.len() {
            progress(index as f64 / config.layers.len() as f64);
            let (mut weights, attention) =
                (self.model.load_layer(index, &self.options)?, self.attention(index)?);
            for Runs { prompt, exact, int4, others } in &mut probed {
                let (cache, before) = (weights.prefill(prompt), exact.clone());
                others.iter_mut().for_each(|sequence| _ = weights.resume(&cache, sequence));
                weights.resume(&caches::through_int4(self.shape, &cache), int4);
                let Some((read, attention)) = weights.resume(&cache, exact).zip(attention.as_ref())
                else {
                    continue;
                };
                let rows = caches::rows(&cache);
                let sensitivity = attention.sensitivity(&rows, &read);
                for half in 0..2 {
                    let (noisy, mut sequence) =
                        (gains.disturb(attention, half, &rows, &sensitivity), before.clone());
                    weights.resume(&caches::cache(&noisy), &mut sequence);
                    others.push(sequence);
                }
            }
        }
        let judge = DivergenceMeter::new(self.model, &self.options)?;
        for Runs { exact, int4, others, .. } in probed {
            let kls = judge.mean_kls(exact, [int4].into_iter().chain(others))?;
            gains.int4_kls.push(kls[0]);
            let halves = config.kv_layers().into_iter().flat_map(|layer| [(layer, 0), (layer, 1)]);
            halves.zip(&kls[1..]).for_each(|(half, &kl)| gains.add_kl(half, kl));
        }
        Ok(gains)
    }

    /// The second pass: fits each layer, and takes the held-out passages through it.
    pub fn fit_and_try(
        &self,
        fitting: &mut Fitting<'_>,
        gains: &Gains,
        progress: impl Fn(f64),
    ) -> Result<Outcome> {
        let mut fitted =
            self.passages.fitted.iter().map(|it| self.start(it, 0)).collect::<Result<Vec<_>>>()?;
        let held_out = self
            .passages
            .held_out
            .iter()
            .map(|it| Ok((self.start(it, STEPS.len())?, Trial::default())));
        let (mut held_out, layers) =
            (held_out.collect::<Result<Vec<_>>>()?, self.model.config().layers.len());
        for index in 0..layers {
            progress(index as f64 / layers as f64);
            let (mut weights, attention) =
                (self.model.load_layer(index, &self.options)?, self.attention(index)?);
            let (mut rows, mut sensitivity) = (Vec::new(), Sensitivity::zero(self.shape));
            for Runs { prompt, exact, .. } in &mut fitted {
                let cache = weights.prefill(prompt);
                if let Some((read, attention)) =
                    weights.resume(&cache, exact).zip(attention.as_ref())
                {
                    rows.push(caches::rows(&cache));
                    sensitivity.add(&attention.sensitivity(&rows[rows.len() - 1], &read));
                }
            }
            let codec = attention
                .map(|it| fitting.fit_layer(&it, &rows, sensitivity, gains))
                .transpose()?;
            for (Runs { prompt, exact, int4, others }, trial) in &mut held_out {
                let cache = weights.prefill(prompt);
                weights.resume(&cache, exact);
                weights.resume(&caches::through_int4(self.shape, &cache), int4);
                let landed =
                    codec.as_ref().map(|it| trial.send(self.shape, it, &caches::rows(&cache)));
                for (step, sequence) in others.iter_mut().enumerate() {
                    let landed = landed.as_ref().map(|by_step| caches::cache(&by_step[step]));
                    weights.resume(landed.as_ref().unwrap_or(&cache), sequence);
                }
            }
        }
        let (judge, mut outcome) =
            (DivergenceMeter::new(self.model, &self.options)?, Outcome::default());
        for (Runs { exact, int4, others, .. }, trial) in held_out {
            let kls = judge.mean_kls(exact, [int4].into_iter().chain(others))?;
            outcome.add(&trial, kls[0], &kls[1..]);
        }
        Ok(outcome)
    }

    fn start(&self, Passage { prompt, following }: &Passage, others: usize) -> Result<Runs> {
        let (exact, prompt) =
            (self.model.sequence(following, prompt.len())?, self.model.sequence(prompt, 0)?);
        Ok(Runs { prompt, int4: exact.clone(), others: vec![exact.clone(); others], exact })
    }

    /// `None` for any other kind of layer, whose state passes exactly.
    fn attention(&self, index: usize) -> Result<Option<Attention>> {
        let config = self.model.config();
        let LayerKind::Attention { window } = config.layers[index] else { return Ok(None) };
        let (frequencies, output) =
            (config.rope_frequencies().into(), self.model.attention_output(index)?);
        let layer =
            AttentionLayer { index, scale: config.scale() as f32, window, frequencies, output };
        Ok(Some(Attention::new(self.shape, layer, self.options.context, self.passages.tokens)))
    }
}
