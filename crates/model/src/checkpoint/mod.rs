//! A model's weights on disk, checked against its config before any is read.

mod adapter;
mod fingerprint;
mod layout;
mod names;
mod nf4;
mod shard;

pub(crate) use adapter::AdapterFiles;
pub use fingerprint::{fingerprint, fingerprint_like};

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rayon::prelude::*;

use crate::{Config, Error, Result};
use adapter::Update;
use layout::{EMBEDDINGS, Layout};
use names::short_name;
use nf4::Quantised;
use shard::Stored;

/// Elements read and converted at a time: they stay in a core's cache, and are whole NF4 blocks.
const PIECE: usize = 512 * nf4::BLOCK;

#[derive(Debug)]
enum Tensor {
    Plain(Stored),
    Nf4(Box<Quantised>),
}

impl Tensor {
    fn shape(&self) -> &[usize] {
        match self {
            Self::Plain(stored) => &stored.shape,
            Self::Nf4(quantised) => quantised.shape(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    updates: BTreeMap<String, Update>,
}

impl Checkpoint {
    pub(crate) fn open(
        files: &[PathBuf],
        adapter: Option<&AdapterFiles>,
        config: &Config,
    ) -> Result<Self> {
        let mut stored = BTreeMap::new();
        for file in files {
            for (name, tensor) in shard::open(file)? {
                if stored.insert(short_name(&name).to_owned(), tensor).is_some() {
                    return Err(Error::Malformed(format!("the checkpoint holds {name:?} twice")));
                }
            }
        }
        // A tied table is saved once, under either of its names.
        if config.tied_embeddings
            && !stored.contains_key(EMBEDDINGS)
            && let Some(table) = stored.remove("lm_head.weight")
        {
            stored.insert(EMBEDDINGS.into(), table);
        }
        let updates = adapter.map(|it| it.open(&mut stored)).transpose()?.unwrap_or_default();
        split_fused_experts(&mut stored, config);

        let quantised = stored.keys().filter_map(|name| name.strip_suffix(nf4::STATE_SUFFIX));
        let mut tensors = BTreeMap::new();
        for name in quantised.map(str::to_owned).collect::<Vec<_>>() {
            let weight = Quantised::take(&name, &mut stored)?;
            tensors.insert(name, Tensor::Nf4(Box::new(weight)));
        }
        tensors.extend(stored.into_iter().map(|(name, tensor)| (name, Tensor::Plain(tensor))));

        let this = Self { tensors, updates };
        for (name, update) in &this.updates {
            let shape = this.shape(name).ok();
            // The towers of a multimodal model are never run.
            if shape.is_some() || name.starts_with("layers.") || name.starts_with("lm_head.") {
                update.check(name, shape)?;
            }
        }
        this.expect(EMBEDDINGS, &[config.vocab_size, config.hidden_size])?;
        (0..config.layers.len()).try_for_each(|layer| this.check_layer(config, layer))?;
        Ok(this)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub(crate) fn shape(&self, name: &str) -> Result<&[usize]> {
        self.tensor(name).map(Tensor::shape)
    }

    /// Fails unless the tensor is there, in this shape and in a type that can be read.
    pub(crate) fn expect(&self, name: &str, shape: &[usize]) -> Result<()> {
        match self.tensor(name)? {
            Tensor::Plain(stored) if !stored.is_float() => Err(Error::Unsupported(format!(
                "the checkpoint stores `{name}` as {}; supported are F32, BF16, F16 and the NF4 \
                 of bitsandbytes",
                stored.dtype
            ))),
            tensor if tensor.shape() == shape => Ok(()),
            tensor if name.ends_with("conv1d.weight") && matches!(tensor.shape(), [_, _, 1]) => {
                Err(Error::Unsupported(format!(
                    "the checkpoint was converted for MLX (`{name}` is transposed), which also \
                     shifts its norm weights; use the original checkpoint"
                )))
            }
            tensor => Err(Error::Malformed(format!(
                "the checkpoint's `{name}` has the shape {:?}, but config.json calls for {shape:?}",
                tensor.shape()
            ))),
        }
    }

    /// The whole tensor. With `as_nf4`, one that is not stored in NF4 is rounded to it.
    pub(crate) fn read(&self, name: &str, as_nf4: bool) -> Result<Vec<f32>> {
        let tensor = self.tensor(name)?;
        let mut values = vec![0.0; tensor.shape().iter().product()];
        match tensor {
            Tensor::Nf4(quantised) => quantised.read(&mut values)?,
            Tensor::Plain(stored) => {
                values.par_chunks_mut(PIECE).enumerate().try_for_each(|(index, piece)| {
                    stored.read_floats(index * PIECE, piece)?;
                    check_finite(name, piece)?;
                    if as_nf4 {
                        nf4::round_trip(piece);
                    }
                    Ok(())
                })?;
            }
        }
        if let Some(update) = self.updates.get(name) {
            update.add_to(&mut values)?;
            check_finite(name, &values)?;
        }
        Ok(values)
    }

    /// The embedding of each token, one after another. The table itself is never loaded.
    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Tensor::Plain(table) = self.tensor(EMBEDDINGS)? else {
            return Err(Error::Unsupported("quantised embeddings are not supported".to_owned()));
        };
        let (vocabulary, width) = (table.shape[0], table.shape[1]);
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::Input(format!(
                "the token id {token} is outside the model's vocabulary of {vocabulary}; \
                 tokenizer.json belongs to another model"
            )));
        }
        let mut rows = vec![0.0; tokens.len() * width];
        rows.par_chunks_mut(width).zip(tokens).try_for_each(|(row, &token)| {
            table.read_floats(token as usize * width, row)?;
            check_finite(EMBEDDINGS, row)
        })?;
        Ok(rows)
    }

    /// A tensor too many is as wrong as one too few: it is arithmetic that would be left out.
    fn check_layer(&self, config: &Config, layer: usize) -> Result<()> {
        let prefix = format!("layers.{layer}.");
        let Layout(wanted) = Layout::of_layer(config, layer);
        for (name, shape) in &wanted {
            self.expect(&format!("{prefix}{name}"), shape)?;
        }
        let mut known: BTreeSet<_> = wanted.iter().map(|(name, _)| name.as_str()).collect();
        known.insert("self_attn.rotary_emb.inv_freq");
        let from_layer = self.tensors.range(prefix.clone()..);
        let mut present = from_layer.map_while(|(name, _)| name.strip_prefix(&prefix));
        match present.find(|name| !known.contains(name)) {
            Some(name) => Err(Error::Malformed(format!(
                "the checkpoint holds `{prefix}{}`, for which config.json has no place; the two \
                 belong to different models, or the model needs code of its own",
                name.escape_debug()
            ))),
            None => Ok(()),
        }
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            Error::Malformed(format!(
                "the checkpoint has no tensor `{name}`, which config.json calls for; it is \
                 incomplete or belongs to another model"
            ))
        })
    }
}

/// Gives experts that are stacked in two tensors the names that they have when stored singly.
fn split_fused_experts(tensors: &mut BTreeMap<String, Stored>, config: &Config) {
    let Some(experts) = &config.experts else { return };
    let (width, hidden) = (experts.intermediate_size, config.hidden_size);
    let stacks: [(_, &[_], _); 2] = [
        ("gate_up_proj", &["gate_proj", "up_proj"], [width, hidden]),
        ("down_proj", &["down_proj"], [hidden, width]),
    ];
    for layer in &experts.layers {
        for (stack, parts, shape) in stacks {
            let prefix = format!("layers.{layer}.mlp.experts");
            let fused_shape = [experts.count, parts.len() * shape[0], shape[1]];
            let fused = tensors.remove(&format!("{prefix}.{stack}"));
            let Some(fused) = fused.filter(|fused| fused.shape == fused_shape) else { continue };
            for index in 0..experts.count * parts.len() {
                let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
                let weight = fused.part(index * width * hidden, &shape);
                tensors.insert(format!("{prefix}.{expert}.{part}.weight"), weight);
            }
        }
    }
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    // A fold vectorises; `all` stops early and does not.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

fn check_finite(name: &str, values: &[f32]) -> Result<()> {
    if all_finite(values) {
        return Ok(());
    }
    Err(Error::Malformed(format!("the checkpoint's `{name}` holds NaN or an infinity")))
}
