//! The values that describe a cache and a request.

use std::{ops::Range, path::PathBuf};

use kvferry_studies::codec::NamedCodec;
use kvferry_transfer::{self as engine, Content, PageOrder, PagedCache};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyRange, PyRangeMethods},
};

use crate::{
    errors::{invalid, raise, wrong_type},
    lists::List,
    shape::PagedShape,
};

fn range(given: &Bound<'_, PyRange>) -> PyResult<Range<u32>> {
    match (given.start()?.try_into(), given.stop()?.try_into(), given.step()?) {
        (Ok(start), Ok(stop), 1) => Ok(start..stop),
        _ => Err(invalid(format!("{given} must count up by one, within 32 bits"))),
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Region(engine::Region);

#[pymethods]
impl Region {
    #[new]
    #[pyo3(signature = (
        layer, name, cell_bytes, *, pool = 0, offset = 0, pages = 1, page_stride = 0,
        page_tokens = 1, token_stride = 0, heads = None, total_heads = None, head_stride = 0,
        group = 0, content = "unknown"
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        layer: u32,
        name: &str,
        cell_bytes: usize,
        pool: usize,
        offset: usize,
        pages: u32,
        page_stride: usize,
        page_tokens: u32,
        token_stride: usize,
        heads: Option<&Bound<'_, PyRange>>,
        total_heads: Option<u32>,
        head_stride: usize,
        group: u32,
        content: &str,
    ) -> PyResult<Self> {
        let content = match content {
            "unknown" => Content::Unknown,
            "exact" => Content::Exact,
            "fp8" => Content::Fp8,
            "packed" => Content::Packed,
            "keys" => Content::Keys,
            "values" => Content::Values,
            "keys_and_values" => Content::KeysAndValues,
            "key_columns" => Content::KeyColumns,
            "keys_f16" => Content::KeysF16,
            "values_f16" => Content::ValuesF16,
            "keys_and_values_f16" => Content::KeysAndValuesF16,
            "key_columns_f16" => Content::KeyColumnsF16,
            "keys_f32" => Content::KeysF32,
            "values_f32" => Content::ValuesF32,
            "keys_and_values_f32" => Content::KeysAndValuesF32,
            "key_columns_f32" => Content::KeyColumnsF32,
            _ => {
                return Err(invalid(
                    "content must be unknown, exact, packed, keys, values, keys_and_values or \
                     key_columns; the last four may end in _f16 or _f32",
                ));
            }
        };
        let heads = heads.map_or(Ok(0..1), range)?;
        let region = engine::Region::new(layer, name, cell_bytes)
            .at(pool, offset)
            .pages(pages, page_stride)
            .tokens(page_tokens, token_stride)
            .heads(heads.clone(), total_heads.unwrap_or(heads.end), head_stride);
        Ok(Self(region.group(group).holds(content)))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Layout {
    pub inner: engine::Layout,
    /// Absent if the layout was made of regions, which give their own strides.
    pub shape: Option<PagedShape>,
}

#[pymethods]
impl Layout {
    #[new]
    fn new(model: &str, dtype: &str, regions: List<Bound<'_, Region>>) -> PyResult<Self> {
        let regions = regions.0.iter().map(|region| region.get().0.clone());
        let inner = engine::Layout::new(model, dtype, regions).map_err(raise)?;
        Ok(Self { inner, shape: None })
    }

    #[staticmethod]
    #[pyo3(signature = (
        model, dtype, *, layers, kv_heads, head_bytes, pages, page_tokens = 16, heads = None,
        tokens_first = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn paged(
        model: &str,
        dtype: &str,
        layers: u32,
        kv_heads: u32,
        head_bytes: usize,
        pages: u32,
        page_tokens: u32,
        heads: Option<&Bound<'_, PyRange>>,
        tokens_first: bool,
    ) -> PyResult<Self> {
        let mut cache = PagedCache::new(layers, kv_heads, head_bytes, pages);
        cache.page_tokens = page_tokens;
        cache.heads = heads.map_or(Ok(0..kv_heads), range)?;
        cache.order = if tokens_first { PageOrder::TokensFirst } else { PageOrder::HeadsFirst };
        let inner = cache.layout(model, dtype).map_err(raise)?;
        Ok(Self { inner, shape: Some(PagedShape::new(&cache, dtype)) })
    }

    #[pyo3(signature = (pool = 0))]
    fn pool_bytes(&self, pool: usize) -> usize {
        self.inner.pool_bytes(pool)
    }

    fn check_codec(&self, codec: CodecChoice<'_>) -> PyResult<()> {
        self.inner.check_codec(&codec.resolve()?).map_err(raise)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Pages(engine::Pages);

#[pymethods]
impl Pages {
    #[new]
    #[pyo3(signature = (ids, *, group = 0, tokens = None, written = None))]
    fn new(
        ids: List<u32, { engine::Pages::MAX }>,
        group: u32,
        tokens: Option<&Bound<'_, PyRange>>,
        written: Option<u32>,
    ) -> PyResult<Self> {
        let pages = engine::Pages::new(ids.0).group(group).written(written.unwrap_or(u32::MAX));
        Ok(Self(match tokens {
            Some(tokens) => pages.tokens(range(tokens)?),
            None => pages,
        }))
    }
}

pub(crate) struct PageLists<'py>(Vec<Bound<'py, Pages>>);

impl<'py> FromPyObject<'_, 'py> for PageLists<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let one = given.cast::<Pages>().map(|pages| vec![pages.to_owned()]);
        match one.or_else(|_| given.extract().map(|lists: List<_>| lists.0)) {
            Err(error) if !error.is_instance_of::<PyValueError>(given.py()) => {
                Err(wrong_type("pages must be a Pages, or a list of them", &given))
            }
            lists => lists.map(Self),
        }
    }
}

impl PageLists<'_> {
    pub fn to_vec(&self) -> Vec<engine::Pages> {
        self.0.iter().map(|pages| pages.get().0.clone()).collect()
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Codec(NamedCodec);

#[pymethods]
impl Codec {
    #[new]
    #[pyo3(signature = (name, *, profile = None))]
    fn new(name: &str, profile: Option<PathBuf>) -> PyResult<Self> {
        NamedCodec::new(name, profile.as_deref()).map(Self).map_err(invalid)
    }

    #[getter]
    fn name(&self) -> String {
        self.0.codec.to_string()
    }

    #[getter]
    fn weights(&self) -> Option<&str> {
        self.0.weights.as_deref()
    }

    #[getter]
    fn exact(&self) -> bool {
        self.0.codec.is_exact()
    }
}

pub(crate) enum CodecChoice<'py> {
    Made(Bound<'py, Codec>),
    Named(String),
}

impl<'py> FromPyObject<'_, 'py> for CodecChoice<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let made = given.cast::<Codec>().map(|codec| Self::Made(codec.to_owned()));
        (made.or_else(|_| given.extract().map(Self::Named)))
            .map_err(|_| wrong_type("codec must be a Codec, or the name of one", &given))
    }
}

impl CodecChoice<'_> {
    pub fn resolve(&self) -> PyResult<engine::Codec> {
        match self {
            Self::Made(codec) => Ok(codec.get().0.codec.clone()),
            Self::Named(name) => Codec::new(name, None).map(|codec| codec.0.codec),
        }
    }
}
