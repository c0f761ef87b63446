//! The engine's errors as Python exceptions.

use pyo3::exceptions::{PyIndexError, PyKeyError, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rlrs_core::Error;

pyo3::create_exception!(
    rlrs._core,
    DamagedTableError,
    PyValueError,
    "A file is not a whole table of a known format."
);
pyo3::create_exception!(
    rlrs._core,
    NothingToSampleError,
    PyRuntimeError,
    "The buffer holds nothing that this sampler can draw."
);
pyo3::create_exception!(rlrs._core, NeedsRows, PyValueError, "This batch must be split into rows in Python.");
pyo3::create_exception!(rlrs._core, OnDevice, PyValueError, "These rows have a tensor on a device.");
pyo3::create_exception!(
    rlrs._core,
    QueueFull,
    pyo3::exceptions::PyTimeoutError,
    "A queue has no room for `rows` rows."
);

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::Refused(message) => PyValueError::new_err(message),
        Error::Index(why) => PyIndexError::new_err(why.to_string()),
        Error::Key(message) => PyKeyError::new_err(message),
        Error::Caller(error) => {
            error.downcast().map_or_else(|other| PyRuntimeError::new_err(other.to_string()), |own| *own)
        }
        Error::Empty(why) => NothingToSampleError::new_err(why.to_string()),
        Error::Busy(why) => PyRuntimeError::new_err(why.to_string()),
        Error::Full(rows) => Python::attach(|py| {
            let full = QueueFull::new_err(error.to_string());
            full.value(py).setattr("rows", rows).err().unwrap_or(full)
        }),
        Error::Damaged(message) => DamagedTableError::new_err(message),
        Error::Io { ref source, .. } if source.kind() == std::io::ErrorKind::OutOfMemory => {
            PyMemoryError::new_err(error.to_string())
        }
        // With its number, `OSError` becomes the right subclass.
        Error::Io { ref source, .. } => match source.raw_os_error() {
            Some(number) => {
                PyOSError::new_err((number, error.to_string().replace(&format!(" (os error {number})"), "")))
            }
            None => PyOSError::new_err(error.to_string()),
        },
    }
}

/// Runs engine code without the GIL.
pub fn detached<T: Send>(py: Python, action: impl FnOnce() -> rlrs_core::Result<T> + Send) -> PyResult<T> {
    py.detach(action).map_err(exception)
}

/// For reports that the command prints.
pub fn to_json(value: &impl serde::Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|error| PyValueError::new_err(error.to_string()))
}
