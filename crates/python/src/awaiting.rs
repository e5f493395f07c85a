//! The way from `await` to `kvferry._asyncio`.

use pyo3::prelude::*;

/// The coroutine that awaits a transfer, one of its layers, or an offer.
pub(crate) fn result<'py>(
    request: &Bound<'py, PyAny>,
    layer: Option<u32>,
) -> PyResult<Bound<'py, PyAny>> {
    request.py().import("kvferry._asyncio")?.call_method1("result", (request, layer))
}
