use kvferry_kernels::{Context, Linear, Weights};

use super::Norm;
use crate::{Config, Model, Options, Result};

/// Reads and packs the weights under one prefix of the checkpoint.
#[derive(Clone)]
pub(crate) struct Loader<'a> {
    model: &'a Model,
    pub(super) config: &'a Config,
    pub(super) context: Context,
    nf4: bool,
    prefix: String,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(model: &'a Model, options: &Options) -> Self {
        let config = &model.config;
        // A quantised checkpoint has already chosen which weights to leave exact.
        let nf4 = options.nf4 && !config.prequantised;
        Self { model, config, context: options.context, nf4, prefix: String::new() }
    }

    pub(crate) fn layer(&self, layer: usize) -> Self {
        self.inside(&format!("layers.{layer}"))
    }

    pub(super) fn inside(&self, module: &str) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..self.clone() }
    }

    /// For the weights that bitsandbytes leaves alone.
    pub(crate) fn without_nf4(&self) -> Self {
        Self { nf4: false, ..self.clone() }
    }

    /// For small layers whose rounding would be amplified.
    pub(super) fn in_f32(&self) -> Self {
        Self { context: self.context.with_f32(), ..self.clone() }
    }

    /// A tensor as it is stored.
    pub(super) fn tensor(&self, name: &str) -> Result<Vec<f32>> {
        self.model.checkpoint.read(&format!("{}{name}", self.prefix), false)
    }

    /// A linear layer's weight, `[outputs, inputs]`, and its `inputs`.
    pub(super) fn matrix(&self, module: &str) -> Result<(Vec<f32>, usize)> {
        let (checkpoint, name) =
            (&self.model.checkpoint, format!("{}{module}.weight", self.prefix));
        Ok((checkpoint.read(&name, self.nf4)?, checkpoint.shape(&name)?[1]))
    }

    pub(super) fn bias(&self, module: &str) -> Result<Option<Vec<f32>>> {
        let name = format!("{module}.bias");
        let present = self.model.checkpoint.contains(&format!("{}{name}", self.prefix));
        present.then(|| self.tensor(&name)).transpose()
    }

    pub(crate) fn linear(&self, module: &str) -> Result<Linear> {
        let (weight, inputs) = self.matrix(module)?;
        Ok(self.pack(&[Weights::F32(&weight)], inputs, self.bias(module)?))
    }

    /// Two layers that are stored as one, whose outputs alternate in runs of `run`.
    pub(super) fn interleaved_linears(&self, module: &str, run: usize) -> Result<[Linear; 2]> {
        let ((weight, inputs), bias) = (self.matrix(module)?, self.bias(module)?);
        Ok([0, 1].map(|which| {
            let parts = weight.chunks(run * inputs).skip(which).step_by(2).map(Weights::F32);
            let bias = bias.as_ref().map(|bias| bias.chunks(run).skip(which).step_by(2));
            let bias = bias.map(|runs| runs.flatten().copied().collect());
            self.pack(&parts.collect::<Vec<_>>(), inputs, bias)
        }))
    }

    pub(crate) fn norm(&self, module: &str) -> Result<Norm> {
        let mut norm = self.plain_norm(module)?;
        norm.weight.iter_mut().for_each(|weight| *weight += self.config.norm_offset);
        Ok(norm)
    }

    /// A norm whose weight is used as stored, whatever the architecture does elsewhere.
    pub(super) fn plain_norm(&self, module: &str) -> Result<Norm> {
        let weight = self.tensor(&format!("{module}.weight"))?;
        Ok(Norm { context: self.context, weight, epsilon: self.config.norm_eps })
    }

    fn pack(&self, parts: &[Weights<'_>], inputs: usize, bias: Option<Vec<f32>>) -> Linear {
        let linear = Linear::new(self.context, parts, inputs);
        match bias {
            Some(bias) => linear.with_bias(bias),
            None => linear,
        }
    }
}
