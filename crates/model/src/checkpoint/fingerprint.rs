//! Tells one model's weights from another's, wherever they are stored.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rayon::prelude::*;
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use super::shard;
use crate::{Error, Result};

/// Read and hashed at a time: it stays in a core's cache. Fingerprints depend on it.
const CHUNK_BYTES: u64 = 256 << 10;
/// A file that changes twice within the coarsest file system's tick keeps its times.
const SETTLED_SECONDS: u64 = 2;
/// The length of a fingerprint in files of 0.1.0, and what it read of each tensor.
const SAMPLED_DIGITS: usize = 16;
const SAMPLE_BYTES: usize = 256;

/// Hashes every byte of the weights in these files. For safetensors files it does not depend on how
/// the tensors are shared out among them. Each file's hash is kept in the user's cache folder.
pub fn fingerprint(files: &[PathBuf]) -> Result<String> {
    let folder = std::env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = folder.map(|it| it.join("kvferry/fingerprints"));
    let mut hashes = files.iter().map(|file| cached_hash(file, folder.as_deref()));
    let sum = hashes.try_fold(0, |sum: u128, hash| hash.map(|it| sum.wrapping_add(it)))?;
    Ok(format!("{sum:032x}"))
}

/// The fingerprint of these files, of the kind that a profile or a codebook has `stored`.
pub fn fingerprint_like(stored: &str, files: &[PathBuf]) -> Result<String> {
    if stored.len() != SAMPLED_DIGITS {
        return fingerprint(files);
    }
    let mut samples = BTreeMap::new();
    for file in files.iter().filter(|file| is_safetensors(file)) {
        for (name, tensor) in shard::open(file)? {
            samples.insert(name, tensor.bytes_from_middle(SAMPLE_BYTES)?);
        }
    }
    let add = |hash: Sha256, (name, bytes)| hash.chain_update(name).chain_update(bytes);
    let hash = samples.into_iter().fold(Sha256::new(), add).finalize();
    Ok(hash[..SAMPLED_DIGITS / 2].iter().map(|byte| format!("{byte:02x}")).collect())
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "safetensors")
}

/// A cache that cannot be used only costs time.
fn cached_hash(path: &Path, folder: Option<&Path>) -> Result<u128> {
    let file = File::open(path).map_err(Error::io("open", path))?;
    let mut entry = folder.and_then(|folder| lock_entry(folder, path));
    let metadata = file.metadata().map_err(Error::io("read", path))?;
    let (stamp, mut text) = (stamp(&metadata), String::new());
    let _ = entry.as_mut().map(|entry| entry.read_to_string(&mut text));
    let known = text.strip_prefix(&stamp).and_then(|rest| rest.strip_suffix('\n'));
    if let Some(hash) = known.and_then(|digits| u128::from_str_radix(digits, 16).ok()) {
        return Ok(hash);
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let hash = hash_file(&file, path, metadata.len())?;
    if let Some(entry) = entry.filter(|_| now > metadata.ctime() as u64 + SETTLED_SECONDS) {
        let line = format!("{stamp}{hash:032x}\n");
        let _ = entry.set_len(0).and_then(|()| entry.write_all_at(line.as_bytes(), 0));
    }
    Ok(hash)
}

/// While the entry is open, a server's other ranks wait for its hash instead of making it too.
fn lock_entry(folder: &Path, path: &Path) -> Option<File> {
    let name = XxHash3_128::oneshot(path.canonicalize().ok()?.as_os_str().as_encoded_bytes());
    fs::create_dir_all(folder).ok()?;
    let mut options = File::options();
    let entry =
        options.read(true).write(true).create(true).open(folder.join(format!("{name:032x}")));
    entry.ok().filter(|entry| entry.lock().is_ok())
}

/// No program can set a file's time of change back, as it can that of modification.
fn stamp(file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    format!("{} {} {times:?} ", file.ino(), file.len())
}

/// The sum over all chunks, each hashed with its tensor's name, type and shape, and its number.
fn hash_file(file: &File, path: &Path, size: u64) -> Result<u128> {
    let mut tensors = vec![(String::new(), 0..size)];
    if is_safetensors(path) {
        let label = |(name, it): (String, shard::Stored)| {
            (format!("{name} {} {:?}", it.dtype, it.shape), it.place())
        };
        tensors = shard::open(path)?.into_iter().map(label).collect();
        tensors.sort_by_key(|(_, place)| place.start);
    }
    let chunks = tensors.par_iter().flat_map(|(label, place)| {
        let count = (place.end - place.start).div_ceil(CHUNK_BYTES).max(1);
        (0..count).into_par_iter().map(move |number| (label, place, number))
    });
    let buffer = || vec![0; CHUNK_BYTES as usize];
    let hashes = chunks.map_init(buffer, |buffer, (label, place, number)| {
        let start = place.start + number * CHUNK_BYTES;
        let bytes = &mut buffer[..(place.end - start).min(CHUNK_BYTES) as usize];
        file.read_exact_at(bytes, start).map_err(Error::io("read", path))?;
        let content = XxHash3_128::oneshot(bytes);
        Ok(XxHash3_128::oneshot(format!("{label} {number} {content:032x}").as_bytes()))
    });
    hashes.try_reduce(|| 0, |a, b| Ok(a.wrapping_add(b)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use safetensors::{Dtype, serialize, tensor::TensorView};

    use super::*;

    fn save(path: &Path, tensors: &[(&str, &[u8])]) -> u128 {
        let views = tensors.iter().map(|(name, bytes)| {
            (*name, TensorView::new(Dtype::U8, vec![bytes.len()], bytes).unwrap())
        });
        fs::write(path, serialize(views, None).unwrap()).unwrap();
        cached_hash(path, None).unwrap()
    }

    #[test]
    fn every_byte_name_and_place_counts_but_not_the_sharding() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let (mut large, small) = (vec![0; 2 * CHUNK_BYTES as usize + 5], [1, 2, 3]);
        let whole = save(&path, &[("a", &large), ("b", &small)]);
        assert_eq!(
            whole,
            save(&path, &[("a", &large)]).wrapping_add(save(&path, &[("b", &small)]))
        );

        let mut seen = vec![whole, save(&path, &[("b", &large), ("a", &small)])];
        for at in [0, 77, CHUNK_BYTES as usize - 1, CHUNK_BYTES as usize + 77, large.len() - 1] {
            large[at] = 1;
            let hash = save(&path, &[("a", &large), ("b", &small)]);
            assert!(!seen.contains(&hash), "byte {at}");
            seen.push(hash);
            large[at] = 0;
        }
    }

    /// Users' files hold both kinds.
    #[test]
    fn stored_fingerprints_keep_their_values() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let whole = save(&path, &[("a", &[7; 300_000]), ("b", &[1, 2, 3])]);
        assert_eq!(format!("{whole:032x}"), "820dc1dc7bc731e1dd5398e678dd0111");
        let sampled = "18687eb592a09e2c";
        assert_eq!(fingerprint_like(sampled, &[path]).unwrap(), sampled);
    }

    #[test]
    fn a_hash_is_kept_until_its_file_changes() {
        let folder = tempfile::tempdir().unwrap();
        let (path, cache) = (folder.path().join("model.bin"), folder.path().join("cache"));
        let hash = || cached_hash(&path, Some(&cache)).unwrap();
        let entry = || cache.read_dir().unwrap().next().unwrap().unwrap().path();
        fs::write(&path, "first").unwrap();
        let first = hash();
        std::thread::sleep(Duration::from_secs(SETTLED_SECONDS + 1));
        assert_eq!(hash(), first);
        let kept = fs::read_to_string(entry()).unwrap();
        fs::write(entry(), kept.replace(&format!("{first:032x}"), "7")).unwrap();
        assert_eq!(hash(), 7);

        let modified = path.metadata().unwrap().modified().unwrap();
        fs::write(&path, "other").unwrap();
        File::open(&path).unwrap().set_modified(modified).unwrap();
        assert!(![7, first].contains(&hash()));
    }
}
