//! Sequences from Python, whose length is checked before anything is copied.

use pyo3::{conversion::FromPyObjectOwned, exceptions::PyOverflowError, prelude::*};

use crate::errors::invalid;

/// More than the engine takes of pools, regions, claims, offers or page lists.
const MANY: usize = 1 << 17;

pub(crate) struct List<T, const MOST: usize = MANY>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>, const MOST: usize> FromPyObject<'_, 'py> for List<T, MOST> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let overflows = |error: PyErr| error.is_instance_of::<PyOverflowError>(given.py());
        if given.len().map_or_else(overflows, |len| len > MOST) {
            return Err(invalid(format!("this list may have at most {MOST} entries")));
        }
        given.extract().map(Self)
    }
}
