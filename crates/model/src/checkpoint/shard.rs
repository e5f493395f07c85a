//! One safetensors file. Tensors are read, not mapped, so none stays in the resident size.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::{Error, Result};

/// The limit of the format's own reader.
const LARGEST_HEADER: u64 = 100_000_000;

#[derive(Debug)]
struct Shard {
    file: File,
    path: PathBuf,
}

/// A tensor as it lies in a file.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    shard: Arc<Shard>,
    offset: u64,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
}

/// Checks the header against the file's size and lists the tensors.
pub(super) fn open(path: &Path) -> Result<Vec<(String, Stored)>> {
    let file = File::open(path).map_err(Error::io("open", path))?;
    let size = file.metadata().map_err(Error::io("read", path))?.len();
    let shard = Arc::new(Shard { file, path: path.to_owned() });
    let damaged = |problem: String| {
        // In the hub cache the name is a link, and deleting that would keep the damaged bytes.
        let target = path.canonicalize().ok().filter(|_| path.is_symlink());
        let target = target.map_or("it".to_owned(), |target| target.display().to_string());
        Error::Malformed(format!(
            "{} {problem}; delete {target} and fetch it again",
            path.display()
        ))
    };

    let mut length = [0; 8];
    if size < 8 {
        return Err(damaged(format!("is truncated: it has only {size} bytes")));
    }
    shard.read(0, &mut length)?;
    if &length == b"version " {
        let path = path.display();
        return Err(Error::Malformed(format!("{path} is a Git LFS pointer; run `git lfs pull`")));
    }
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER.min(size - 8) {
        return Err(damaged("is truncated, or is not a safetensors file".to_owned()));
    }
    let mut header = vec![0; length as usize];
    shard.read(8, &mut header)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| damaged(format!("has an invalid header ({cause})")))?;

    let data = 8 + length;
    let expected = data.saturating_add(header.data_len() as u64);
    if size != expected {
        let problem = if size < expected { "is truncated" } else { "is too long" };
        return Err(damaged(format!("{problem}: it has {size} bytes and should have {expected}")));
    }
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let offset = data + info.data_offsets.0 as u64;
        (
            name,
            Stored { shard: shard.clone(), offset, dtype: info.dtype, shape: info.shape.clone() },
        )
    });
    Ok(tensors.collect())
}

impl Shard {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(into, offset).map_err(Error::io("read", &self.path))
    }
}

impl Stored {
    pub(super) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn byte_len(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }

    /// Where its bytes lie in the file.
    pub(super) fn place(&self) -> Range<u64> {
        self.offset..self.offset_of(self.elements())
    }

    pub(super) fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }

    /// The elements from `first` on, as a tensor of their own.
    pub(super) fn part(&self, first: usize, shape: &[usize]) -> Self {
        Self { offset: self.offset_of(first), shape: shape.to_vec(), ..self.clone() }
    }

    pub(super) fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.byte_len()];
        self.shard.read(self.offset, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn bytes_from_middle(&self, most: usize) -> Result<Vec<u8>> {
        let middle = self.byte_len() / 2;
        let mut bytes = vec![0; most.min(self.byte_len() - middle)];
        self.shard.read(self.offset + middle as u64, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn floats(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements()];
        self.read_floats(0, &mut values)?;
        Ok(values)
    }

    /// Fills `into` with the elements from `first` on. The tensor must be of a float type.
    pub(super) fn read_floats(&self, first: usize, into: &mut [f32]) -> Result<()> {
        if self.dtype == Dtype::F32 {
            return self.shard.read(self.offset_of(first), bytemuck::cast_slice_mut(into));
        }
        let mut halves = vec![bf16::ZERO; into.len()];
        self.shard.read(self.offset_of(first), bytemuck::cast_slice_mut(&mut halves))?;
        if self.dtype == Dtype::F16 {
            bytemuck::cast_slice::<bf16, f16>(&halves).convert_to_f32_slice(into);
        } else {
            halves.convert_to_f32_slice(into);
        }
        Ok(())
    }

    fn offset_of(&self, element: usize) -> u64 {
        self.offset + (element * self.dtype.bitsize() / 8) as u64
    }
}
