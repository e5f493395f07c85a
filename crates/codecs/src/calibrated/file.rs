//! A codebook as a safetensors file.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
    sync::Arc,
};

use kvferry_kernels::{Context, Precision};
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorView},
};
use sha2::{Digest, Sha256};

use super::{Codebook, Facts, Layer, LayerFacts, Matrices, codebook::Contents, entropy::BAND};

/// The version that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;
const MAPS: [&str; 3] = ["analysis", "prediction", "synthesis"];
const MAX_FILE_BYTES: u64 = 16 << 30;
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_WIDTH: usize = 4096;

/// Why a codebook cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot use the codebook {name}: {problem}")]
pub struct CodebookError {
    name: String,
    problem: String,
}

fn tensor_names(layer: u32, group: usize) -> [[String; 2]; 3] {
    MAPS.map(|map| ["weight", "bias"].map(|part| format!("layers.{layer}.{group}.{map}.{part}")))
}

/// Covers the facts and every tensor, in the order of their names.
fn id_of<'a>(facts: &str, tensors: impl Iterator<Item = (&'a str, &'a [u8])>) -> String {
    let tensors = BTreeMap::from_iter(tensors);
    let hash = tensors.values().fold(Sha256::new_with_prefix(facts), Sha256::chain_update);
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The file's bytes. `layers` has each layer's groups, in the order of `facts.layers`.
pub fn to_file(facts: &Facts, layers: &[Vec<Matrices>]) -> Vec<u8> {
    let mut tensors = Vec::new();
    for (layer, groups) in facts.layers.iter().zip(layers) {
        for (group, Matrices { analysis, prediction, synthesis }) in groups.iter().enumerate() {
            let named =
                tensor_names(layer.index, group).into_iter().zip([analysis, prediction, synthesis]);
            for ([weight_name, bias_name], (weight, bias)) in named {
                let views = [
                    TensorView::new(Dtype::F16, vec![bias.len(); 2], bytemuck::cast_slice(weight)),
                    TensorView::new(Dtype::F32, vec![bias.len()], bytemuck::cast_slice(bias)),
                ];
                let views = views.map(|view| view.expect("the matrix is square"));
                tensors.extend([weight_name, bias_name].into_iter().zip(views));
            }
        }
    }
    let facts = serde_json::to_string(facts).expect("the facts are plain data");
    let id = id_of(&facts, tensors.iter().map(|(name, view)| (&**name, view.data())));
    let metadata = [("kvferry_codebook", FORMAT_VERSION.to_string()), ("id", id), ("facts", facts)];
    let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    safetensors::serialize(tensors, Some(metadata)).expect("the tensors are valid")
}

fn damaged(how: &dyn Display) -> String {
    format!("it is damaged ({how}); copy it again, or make it with `kvferry calibrate`")
}

fn read_header(path: &Path) -> io::Result<Metadata> {
    let (mut file, mut length) = (BufReader::new(File::open(path)?), [0; 8]);
    file.read_exact(&mut length)?;
    Ok(serde_json::from_reader(file.take(u64::from_le_bytes(length).min(MAX_HEADER_BYTES)))?)
}

fn check_kind(header: &Metadata) -> Result<(), String> {
    match header.metadata().as_ref().and_then(|entries| entries.get("kvferry_codebook")) {
        None => Err("it is some other safetensors file; make one with `kvferry calibrate`".into()),
        Some(version) if !(1..=FORMAT_VERSION).any(|it| it.to_string() == *version) => {
            Err(format!("it has format version {version:?}; upgrade kvferry"))
        }
        Some(_) => Ok(()),
    }
}

impl Codebook {
    /// Reads and checks a file from `kvferry calibrate`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, CodebookError> {
        let read = |path: &Path| {
            let file = path.metadata().map_err(|error| error.to_string())?;
            if !file.is_file() || file.len() > MAX_FILE_BYTES {
                return Err("it is not a file of at most 16 GiB".into());
            }
            // Another large file, such as a model's weights, is refused without being read.
            check_kind(&read_header(path).map_err(|error| damaged(&error))?)?;
            let context = Context::new(Precision::F32).map_err(|error| error.to_string())?;
            Self::parse(&std::fs::read(path).map_err(|error| error.to_string())?, context)
        };
        let path = path.as_ref();
        read(path).map_err(|problem| CodebookError { name: path.display().to_string(), problem })
    }

    #[doc(hidden)]
    pub fn parse(bytes: &[u8], context: Context) -> Result<Self, String> {
        let header = SafeTensors::read_metadata(bytes).map_err(|error| damaged(&error))?.1;
        let entry = |key| header.metadata().as_ref().and_then(|entries| entries.get(key));
        check_kind(&header)?;
        let tensors = SafeTensors::deserialize(bytes).map_err(|error| damaged(&error))?;
        let facts = entry("facts").map_or("", |facts| facts);
        let id = id_of(facts, tensors.iter().map(|(name, view)| (name, view.data())));
        if entry("id") != Some(&id) {
            return Err(damaged(&"its content does not match its id"));
        }
        let facts: Facts = serde_json::from_str(facts).map_err(|error| damaged(&error))?;
        let width = width_of(&facts).ok_or_else(|| damaged(&"its shape is impossible"))?;
        let layer = |layer: &LayerFacts| {
            let groups = 0..facts.kv_heads / facts.group_heads;
            let groups = groups.map(|group| matrices(&tensors, layer.index, group, width));
            let groups = groups.collect::<Option<Vec<_>>>()?;
            Some((layer.index, Layer::new(context, layer.clone(), facts.head_dim, &groups)))
        };
        let layers = facts.layers.iter().map(layer).collect::<Option<_>>();
        let layers = layers.ok_or_else(|| damaged(&"a tensor is missing or invalid"))?;
        Ok(Self(Arc::new(Contents { id, facts, layers })))
    }
}

/// Of a group, if the facts make sense.
fn width_of(facts: &Facts) -> Option<usize> {
    let width = facts.group_heads.checked_mul(facts.head_dim)?.checked_mul(2)?;
    let fits = |LayerFacts { rope, units, .. }: &LayerFacts| {
        rope.rotary_start.saturating_add(2 * rope.frequencies.len()) <= facts.head_dim
            && rope.frequencies.iter().all(|rate| rate.abs() < 1e6)
            && units.iter().all(|unit| (1e-30..1e30).contains(unit))
    };
    let valid = (1..=MAX_WIDTH).contains(&width)
        && width.is_multiple_of(BAND)
        && facts.kv_heads > 0
        && facts.kv_heads.is_multiple_of(facts.group_heads)
        && (1e-6..1e6).contains(&facts.step)
        && facts.ratio > 0.0
        && !facts.layers.is_empty()
        && facts.layers.is_sorted_by(|a, b| a.index < b.index)
        && facts.layers.iter().all(fits);
    valid.then_some(width)
}

fn matrices(tensors: &SafeTensors<'_>, layer: u32, group: usize, width: usize) -> Option<Matrices> {
    let data = |name: &str, dtype, shape: &[usize]| {
        let view = tensors.tensor(name).ok()?;
        (view.dtype() == dtype && view.shape() == shape).then(|| view.data())
    };
    let [analysis, prediction, synthesis] = tensor_names(layer, group).map(|[weight, bias]| {
        let weight: Vec<half::f16> =
            bytemuck::pod_collect_to_vec(data(&weight, Dtype::F16, &[width; 2])?);
        let bias: Vec<f32> = bytemuck::pod_collect_to_vec(data(&bias, Dtype::F32, &[width])?);
        let finite = weight.iter().all(|it| it.is_finite()) && bias.iter().all(|it| it.is_finite());
        finite.then_some((weight, bias))
    });
    Some(Matrices { analysis: analysis?, prediction: prediction?, synthesis: synthesis? })
}
