//! Codebooks, and the fingerprint of the weights that they name.

use std::path::PathBuf;

use kvferry_transfer as engine;
use pyo3::prelude::*;

use crate::errors::invalid;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Codebook(pub engine::Codebook, pub PathBuf);

#[pymethods]
impl Codebook {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| engine::Codebook::open(&path)).map(|it| Self(it, path)).map_err(invalid)
    }

    #[getter]
    fn id(&self) -> &str {
        self.0.id()
    }

    #[getter]
    fn weights(&self) -> &str {
        self.0.weights()
    }
}

#[pyfunction]
#[pyo3(signature = (files, like = ""))]
pub(crate) fn fingerprint(py: Python<'_>, files: Vec<PathBuf>, like: &str) -> PyResult<String> {
    py.detach(|| kvferry_model::fingerprint_like(like, &files)).map_err(invalid)
}
