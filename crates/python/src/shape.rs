//! Whether an array's shape and type are those that `Layout.paged` describes.

use std::collections::BTreeSet;

use dlpark::{TensorRef, ffi::DLDataTypeCode};
use kvferry_transfer::{PageOrder, PagedCache};
use pyo3::prelude::*;

use crate::errors::invalid;

/// What DLPack says of a dense array.
#[derive(Clone)]
pub(crate) struct ArrayShape {
    shape: Vec<i64>,
    /// The stride in bytes and the length of each axis that has more than one entry.
    axes: Vec<(usize, usize)>,
    /// `None` for integers, which serve as raw bits of any type.
    float: Option<String>,
}

impl ArrayShape {
    /// Fails unless the elements fill one stretch of memory, in any order of the axes.
    pub fn of(tensor: &TensorRef<'_>) -> PyResult<Self> {
        if tensor.num_bytes() == 0 {
            return Err(invalid("the buffer is empty"));
        }
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        let strides = tensor.strides_or_compact().map_err(invalid)?;
        let axes = Vec::from_iter(strides.iter().copied().zip(shape.clone()).filter(|it| it.1 > 1));
        let mut sorted = axes.clone();
        sorted.sort_unstable();
        let dense = |run, (stride, length)| (stride == run).then(|| run * length);
        let Some(elements) = sorted.into_iter().try_fold(1, dense) else {
            return Err(invalid(
                "the buffer is a view with gaps; register the whole tensor, and give the view's \
                 strides in its regions",
            ));
        };
        let element = tensor.num_bytes() / elements as usize;
        let float = match dtype.code {
            DLDataTypeCode::INT | DLDataTypeCode::UINT => None,
            DLDataTypeCode::BFLOAT => Some(format!("bfloat{}", dtype.bits)),
            _ => Some(format!("float{}", dtype.bits)),
        };
        let axes = axes.into_iter().map(|it| (it.0 as usize * element, it.1 as usize)).collect();
        Ok(Self { shape, axes, float })
    }
}

/// The array that a paged layout describes.
pub(crate) struct PagedShape {
    /// Outermost first, ending with a head's bytes.
    dimensions: [(&'static str, usize); 6],
    float: Option<&'static str>,
}

impl PagedShape {
    pub fn new(cache: &PagedCache, dtype: &str) -> Self {
        let mut dimensions = [
            ("layers", cache.layers.len()),
            ("for keys and values", 2),
            ("pages", cache.pages as usize),
            ("heads", cache.heads.len()),
            ("tokens", cache.page_tokens as usize),
            ("bytes", cache.head_bytes),
        ];
        if cache.order == PageOrder::TokensFirst {
            dimensions.swap(3, 4);
        }
        let float = match dtype.to_ascii_lowercase().trim_start_matches("torch.") {
            "bf16" | "bfloat16" => Some("bfloat16"),
            "f16" | "fp16" | "float16" | "half" => Some("float16"),
            "f32" | "fp32" | "float32" => Some("float32"),
            name if name.starts_with("fp8") || name.starts_with("float8") => Some("float8"),
            _ => None,
        };
        Self { dimensions, float }
    }

    /// A flat buffer is just bytes. Any other array must have these axes, though it may merge
    /// neighbours or split one.
    pub fn check(&self, array: &ArrayShape) -> PyResult<()> {
        if array.axes.len() <= 1 {
            return Ok(());
        }
        if let (Some(found), Some(wanted)) = (&array.float, self.float)
            && found != wanted
        {
            return Err(invalid(format!(
                "the pool holds {found}, but the layout says {wanted}; correct the layout's dtype, or \
                 convert the array"
            )));
        }
        let Some(unsupported_reason) = self.unsupported_reason(&array.axes) else { return Ok(()) };
        let wanted = self.dimensions.map(|(name, length)| format!("{length} {name}")).join(", ");
        Err(invalid(format!(
            "the pool, of shape {:?}, {unsupported_reason}: the layout has, in memory order, {wanted}; correct \
             the layout (tokens_first swaps heads and tokens), or register a flat view",
            array.shape
        )))
    }

    fn unsupported_reason(&self, axes: &[(usize, usize)]) -> Option<&'static str> {
        // The sizes, from a head's up, at which one axis ends and the next begins.
        let lengths = self.dimensions.iter().rev().map(|dimension| dimension.1);
        let sizes = lengths.scan(1, |size, length| {
            *size *= length;
            Some(*size)
        });
        let wanted: BTreeSet<_> = sizes.collect();
        let found: BTreeSet<_> = axes.iter().map(|(stride, length)| stride * length).collect();
        if found.last() != wanted.last() {
            return Some("has another size than the layout");
        }
        let mut in_memory = axes.to_vec();
        in_memory.sort_unstable_by(|a, b| b.cmp(a));
        let moved = axes.iter().zip(&in_memory).filter(|(a, b)| a != b).map(|(axis, _)| axis.1);
        let moved: Vec<_> = moved.collect();
        let suits = match moved.len() {
            0 => axes.len() == 2 || found.is_subset(&wanted) || wanted.is_subset(&found),
            // Only their lengths tell a view's axes apart.
            count if BTreeSet::from_iter(moved).len() < count => {
                return Some("is a transposed view in which axes of equal length could be either");
            }
            _ => found.is_subset(&wanted) && wanted.iter().skip(1).all(|size| found.contains(size)),
        };
        (!suits).then_some("has other axes than the layout")
    }
}
