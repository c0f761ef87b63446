//! What `PromptGroupSampler` and `StalenessAwareSampler` keep in the engine.

use std::ffi::CString;
use std::sync::Arc;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyUserWarning, PyValueError};
use pyo3::prelude::*;
use rlrs_core::row::{Key, Path};
use rlrs_core::{Error, Freshness, Grouping, Strategy, Weigh};

/// The frames from the call into the engine up to the user's call of `sample`.
const STACK_LEVEL: i32 = 5;

/// Runs Python from inside the engine. Its exception comes out of the engine as it went in.
fn attached<T>(action: impl FnOnce(Python) -> PyResult<T>) -> rlrs_core::Result<T> {
    Python::attach(action).map_err(|error| Error::Caller(Box::new(error)))
}

fn warn(message: String) -> rlrs_core::Result<()> {
    attached(|py| PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(message)?, STACK_LEVEL))
}

fn path(keys: Vec<String>) -> Path {
    Path(keys.into_iter().map(|key| Key::Text(key.into())).collect())
}

#[pyclass(frozen, module = "rlrs._core")]
pub struct Selector(pub Arc<rlrs_core::Selector>);

#[pymethods]
impl Selector {
    /// `count` is the number of groups in a batch or, with `is_of_rows`, of rows in a group.
    #[staticmethod]
    fn of_groups(
        key: Vec<String>,
        count: usize,
        is_of_rows: bool,
        strategy: &str,
        reward: Vec<String>,
    ) -> PyResult<Self> {
        let grouping = if is_of_rows { Grouping::RowsInEach(count) } else { Grouping::Groups(count) };
        let strategy = match strategy {
            "random" => Strategy::Random,
            "recency" => Strategy::Recency,
            "reward" => Strategy::Reward,
            "variance" => Strategy::Variance,
            other => return Err(PyValueError::new_err(format!("There is no strategy {other:?}."))),
        };
        let selector =
            rlrs_core::Selector::of_groups(path(key), grouping, strategy, path(reward), Box::new(warn));
        Ok(Self(Arc::new(selector)))
    }

    /// `weigh` takes a float32 array of stalenesses, and gives a float64 array of weights.
    #[staticmethod]
    fn of_staleness(key: Vec<String>, weigh: Option<Py<PyAny>>) -> Self {
        let weigh = weigh.map(|weigh| -> Box<Weigh> {
            Box::new(move |stalenesses| {
                attached(|py| {
                    let weights = weigh.bind(py).call1((PyArray1::from_vec(py, stalenesses),))?;
                    Ok(weights.extract::<PyReadonlyArray1<f64>>()?.as_array().to_vec())
                })
            })
        });
        Self(Arc::new(rlrs_core::Selector::of_staleness(path(key), weigh, Box::new(warn))))
    }

    fn set_freshness(&self, consumer_version: i64, max_staleness: Option<u64>) {
        self.0.set_freshness(Freshness { consumer_version, max_staleness });
    }

    fn forget(&self, py: Python) {
        py.detach(|| self.0.forget());
    }
}
