//! From the engine's errors to the exceptions of `kvferry._errors`.

use kvferry_transfer::Error;
use pyo3::{exceptions::PyValueError, prelude::*, types::PyType};

pub(crate) fn invalid(message: impl ToString) -> PyErr {
    PyValueError::new_err(message.to_string())
}

pub(crate) fn raise(error: Error) -> PyErr {
    let name = match error {
        Error::Invalid(message) => return invalid(message),
        Error::Connect { .. } => "ConnectFailed",
        Error::Unauthorized => "Unauthorized",
        Error::Mismatch { .. } => "Mismatch",
        Error::PeerLost(_) => "PeerLost",
        Error::UnknownOffer | Error::NotOffered | Error::Withdrawn => "Refused",
        Error::LeaseExpired => "LeaseExpired",
        Error::Cancelled => "Cancelled",
        Error::DeadlineExceeded => "DeadlineExceeded",
        Error::ChecksumMismatch => "ChecksumMismatch",
        Error::Busy => "Busy",
        _ => "TransferError",
    };
    let make = |py: Python<'_>| {
        let class = py.import("kvferry._errors")?.getattr(name)?.cast_into::<PyType>()?;
        Ok(PyErr::from_type(class, error.to_string()))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

pub(crate) fn wrong_type(expected: &str, given: &Bound<'_, PyAny>) -> PyErr {
    let name = given.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    pyo3::exceptions::PyTypeError::new_err(format!("{expected}; got {name}"))
}
