use kvferry_kernels::Linear;

use super::{Loader, Norm};
use crate::{Error, Model, Options, Result};

/// The last norm, and the projection to logits.
pub struct Head {
    norm: Norm,
    linear: Linear,
}

impl Head {
    /// Reads and packs its weights.
    pub fn load(model: &Model, options: &Options) -> Result<Self> {
        let (config, checkpoint) = (&model.config, &model.checkpoint);
        let tied = config.tied_embeddings && !checkpoint.contains("lm_head.weight");
        let head = if tied { "embed_tokens" } else { "lm_head" };
        checkpoint.expect(&format!("{head}.weight"), &[config.vocab_size, config.hidden_size])?;
        checkpoint.expect("norm.weight", &[config.hidden_size])?;
        if checkpoint.contains(&format!("{head}.bias")) {
            return Err(Error::Unsupported(format!("`{head}.bias` is not supported")));
        }
        let loader = Loader::new(model, options);
        Ok(Self { linear: loader.without_nf4().linear(head)?, norm: loader.norm("norm")? })
    }

    /// Spoils `hidden`.
    pub(crate) fn forward(&self, hidden: &mut [f32], logits: &mut [f32]) {
        self.norm.in_place(hidden);
        self.linear.forward(hidden, logits);
    }
}
