//! Rows that a selector has chosen for a user's subclass of its sampler.

use std::sync::Arc;

use numpy::PyArray1;
use pyo3::prelude::*;
use rlrs_core::WriteOptions;

use crate::errors::{detached, exception};
use crate::options::Options;
use crate::table::Table;

#[pyclass(frozen, module = "rlrs._core")]
pub struct Choice {
    table: Arc<rlrs_core::Table>,
    chosen: rlrs_core::Choice,
}

#[pymethods]
impl Choice {
    #[new]
    fn new(py: Python, table: &Table, options: Options, size: usize, seed: u64) -> PyResult<Self> {
        let (table, recipe) = (table.engine.clone(), WriteOptions::from(options).recipe);
        let chosen = detached(py, || rlrs_core::Choice::new(&table, &recipe, size, seed))?;
        Ok(Self { table, chosen })
    }

    fn slots<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(py, self.chosen.slots().map(|slot| slot as i64))
    }

    fn stalenesses<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArray1<f32>>> {
        self.chosen.stalenesses.as_ref().map(|all| PyArray1::from_slice(py, all))
    }

    /// Whether those of its rows that are in `slots` are still as they were when they were chosen.
    fn holds(&self, slots: Vec<usize>) -> PyResult<bool> {
        self.chosen.holds(&self.table, &slots).map_err(exception)
    }
}
