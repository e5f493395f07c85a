//! Tells one model's weights from another's, wherever they are stored.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::shard;
use crate::Result;

const SAMPLE_BYTES: usize = 256;

/// Hashes a little of each tensor in these safetensors files. So it is quick, and does not depend
/// on how the tensors are shared out among them.
pub fn fingerprint(files: &[PathBuf]) -> Result<String> {
    let mut samples = BTreeMap::new();
    for file in files {
        for (name, tensor) in shard::open(file)? {
            samples.insert(name, tensor.bytes_from_middle(SAMPLE_BYTES)?);
        }
    }
    let add = |hash: Sha256, (name, bytes)| hash.chain_update(name).chain_update(bytes);
    let hash = samples.into_iter().fold(Sha256::new(), add).finalize();
    Ok(hash[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}
