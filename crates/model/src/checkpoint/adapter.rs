//! A LoRA adapter, as `peft` saves it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rayon::prelude::*;
use serde_json::{Map, Value};

use super::shard::{self, Stored};
use super::short_name;
use crate::{Error, Result};

/// Settings under which an adapter is more than a scaled product added to each weight.
const OTHER_KINDS: [&str; 8] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
];

#[derive(Debug)]
pub(crate) struct AdapterFiles {
    pub config: Map<String, Value>,
    pub weights: PathBuf,
}

/// `scale * up * down`, which is added to one weight.
#[derive(Debug)]
pub(super) struct Update {
    down: Stored,
    up: Stored,
    scale: f32,
}

fn refused(what: &str) -> Error {
    Error::Unsupported(format!(
        "the model's adapter has {what}, and only plain LoRA is applied; merge it with peft's \
         `merge_and_unload()`, or use `kvferry.profile` from Python"
    ))
}

impl AdapterFiles {
    /// The update for each weight. Whole tensors in the adapter replace those in `base`.
    pub(super) fn open(
        &self,
        base: &mut BTreeMap<String, Stored>,
    ) -> Result<BTreeMap<String, Update>> {
        let setting = |name: &str| self.config.get(name).unwrap_or(&Value::Null);
        let is_on =
            |name: &&&str| !["null", "false", "{}", "[]"].contains(&&*setting(name).to_string());
        if let Some(name) = OTHER_KINDS.iter().find(is_on) {
            return Err(refused(&format!("`{name}`")));
        }
        // These start by changing the base weights, which the adapter then counts on.
        let start = setting("init_lora_weights").as_str().unwrap_or("").to_lowercase();
        if ["pissa", "olora", "corda", "loftq"].iter().any(|kind| start.starts_with(kind)) {
            return Err(refused(&format!("`init_lora_weights` {start:?}")));
        }
        if setting("peft_type") != "LORA" {
            return Err(refused(&format!("the `peft_type` {}", setting("peft_type"))));
        }

        let name = |(name, tensor): (String, _)| {
            let inner = name.strip_prefix("base_model.model.").unwrap_or(&name);
            (short_name(inner).replace(".base_layer.", "."), tensor)
        };
        let mut own: BTreeMap<_, _> = shard::open(&self.weights)?.into_iter().map(name).collect();
        let modules = own.keys().filter_map(|name| name.strip_suffix(".lora_A.weight"));
        let mut updates = BTreeMap::new();
        for module in modules.map(str::to_owned).collect::<Vec<_>>() {
            let [down, up] =
                ["A", "B"].map(|half| own.remove(&format!("{module}.lora_{half}.weight")));
            let (down, up) = down.zip(up).ok_or_else(|| refused(&format!("half of {module:?}")))?;
            let rank = down.shape.first().map_or(1.0, |&rank| rank as f64);
            let divisor = if setting("use_rslora") == true { rank.sqrt() } else { rank };
            let scale = (setting("lora_alpha").as_f64().unwrap_or(8.0) / divisor) as f32;
            updates.insert(format!("{module}.weight"), Update { down, up, scale });
        }
        if let Some(name) =
            own.keys().find(|name| name.contains("lora_") || name.contains("trainable_tokens"))
        {
            return Err(refused(&format!("the tensor {name:?}")));
        }
        base.extend(own);
        Ok(updates)
    }
}

impl Update {
    /// `weight` is the shape of the tensor `name`, if the model has it.
    pub fn check(&self, name: &str, weight: Option<&[usize]>) -> Result<()> {
        match (weight, &self.up.shape[..], &self.down.shape[..]) {
            (Some(weight), &[outputs, rank], &[also_rank, inputs])
                if weight == [outputs, inputs]
                    && rank == also_rank
                    && rank * inputs > 0
                    && self.up.is_float()
                    && self.down.is_float() =>
            {
                Ok(())
            }
            _ => Err(refused(&format!("an update for {name:?} that fits no weight of this model"))),
        }
    }

    pub fn add_to(&self, weight: &mut [f32]) -> Result<()> {
        let (up, down) = (self.up.floats()?, self.down.floats()?);
        let (rank, inputs) = (self.down.shape[0], self.down.shape[1]);
        weight.par_chunks_mut(inputs).zip(up.par_chunks(rank)).for_each(|(row, factors)| {
            for (factor, direction) in factors.iter().zip(down.chunks(inputs)) {
                row.iter_mut()
                    .zip(direction)
                    .for_each(|(it, step)| *it += self.scale * factor * step);
            }
        });
        Ok(())
    }
}
