//! Calibration of a model that the caller runs, whole, wherever it is loaded.

use kvferry_kernels::{Context, Precision};
use kvferry_model::Projections;

use super::fitting::Fitting;
use super::gains::Gains;
use super::passages::{Passage, Passages};
use super::sensitivity::{Attention, Sensitivity};
use super::trial::{Outcome, STEPS, Trial};
use super::{AttentionLayer, Calibration, Rows, Shape, caches};
use crate::{Error, Event, Listener};

/// What one attention layer had of a passage.
#[derive(Debug, Clone)]
pub struct Observed {
    /// The prompt's cache.
    pub prompt: Rows,
    /// The queries, keys and values of what follows it.
    pub following: Projections,
}

/// A model that someone else runs.
pub trait HostedModel {
    /// What it, or the calibration, fails with.
    type Error: From<Error>;

    /// Describes the attention layer with this number among them.
    fn layer(&mut self, number: usize) -> Result<AttentionLayer, Self::Error>;

    /// Runs a prompt and what follows it. Returns each attention layer, in order.
    fn observe(&mut self, prompt: &[u32], following: &[u32]) -> Result<Vec<Observed>, Self::Error>;

    /// The mean KL of what follows the last observed prompt, when the attention layers from number
    /// `first` on have these caches of it. Any others keep theirs.
    fn mean_kl(&mut self, first: usize, caches: &[Rows]) -> Result<f64, Self::Error>;
}

/// What to fit.
#[derive(Debug, Clone)]
pub struct HostedCalibration {
    /// The model's name.
    pub model: String,
    /// Its weights' fingerprint, or nothing if that is not known.
    pub weights: String,
    /// Of each attention layer.
    pub shape: Shape,
    /// How many of those there are.
    pub layers: usize,
    /// What a token costs in a prefill of 2,048.
    pub flops: f64,
    /// The longest sequence that the model takes.
    pub max_positions: usize,
    /// The texts, one after another.
    pub ids: Vec<u32>,
    /// As in [`Calibrate`](super::Calibrate).
    pub max_kl: Option<f64>,
    /// Likewise.
    pub tensor_parallel: usize,
}

impl HostedCalibration {
    /// It keeps all fitted passages' caches in memory.
    pub fn run<M: HostedModel>(
        self,
        model: &mut M,
        listener: Listener<'_>,
    ) -> Result<Calibration, M::Error> {
        let Self { shape, layers, .. } = self;
        let group_heads = shape.group_heads(self.flops / layers as f64, self.tensor_parallel)?;
        let passages = Passages::cut(&self.ids, self.max_positions, listener)?;
        let context = Context::new(Precision::F32).map_err(Error::from)?;
        let attention = (0..layers)
            .map(|it| Ok(Attention::new(shape, model.layer(it)?, context, passages.tokens)));
        let attention = attention.collect::<Result<Vec<_>, M::Error>>()?;
        let int4_kl = |model: &mut M, observed: &[Observed]| {
            let landed = |it: &Observed| {
                caches::rows(&caches::through_int4(shape, &caches::cache(&it.prompt)))
            };
            model.mean_kl(0, &Vec::from_iter(observed.iter().map(landed)))
        };

        let mut gains = Gains::new();
        let mut seen = Vec::from_iter((0..layers).map(|_| (Vec::new(), Sensitivity::zero(shape))));
        for (number, Passage { prompt, following }) in passages.fitted.iter().enumerate() {
            listener(Event::Progress(0.7 * number as f64 / passages.fitted.len() as f64));
            let (observed, is_probed) =
                (model.observe(prompt, following)?, passages.probed().contains(&number));
            if is_probed {
                gains.int4_kls.push(int4_kl(model, &observed)?);
            }
            for (at, (Observed { prompt, following }, attention)) in
                observed.into_iter().zip(&attention).enumerate()
            {
                let sensitivity = attention.sensitivity(&prompt, &following);
                for half in (0..2).filter(|_| is_probed) {
                    let noisy = gains.disturb(attention, half, &prompt, &sensitivity);
                    gains.add_kl((attention.layer.index, half), model.mean_kl(at, &[noisy])?);
                }
                seen[at].0.push(prompt);
                seen[at].1.add(&sensitivity);
            }
        }

        let mut fitting = Fitting::new(shape, &passages, group_heads, self.max_kl);
        let fit = |(attention, (rows, sum)): (_, (Vec<_>, _))| {
            fitting.fit_layer(attention, &rows, sum, &gains)
        };
        let codecs = attention.iter().zip(seen).map(fit).collect::<Result<Vec<_>, _>>()?;
        let mut outcome = Outcome::default();
        for (number, Passage { prompt, following }) in passages.held_out.iter().enumerate() {
            listener(Event::Progress(0.8 + 0.2 * number as f64 / passages.held_out.len() as f64));
            let (observed, mut trial) = (model.observe(prompt, following)?, Trial::default());
            let mut by_step = STEPS.map(|_| Vec::new());
            for (codec, own) in codecs.iter().zip(&observed) {
                let landed = trial.send(shape, codec, &own.prompt);
                by_step.iter_mut().zip(landed).for_each(|(layers, rows)| layers.push(rows));
            }
            let kls =
                by_step.iter().map(|it| model.mean_kl(0, it)).collect::<Result<Vec<_>, _>>()?;
            outcome.add(&trial, int4_kl(model, &observed)?, &kls);
        }
        Ok(fitting.finish(&outcome, self.model, self.weights)?)
    }
}
