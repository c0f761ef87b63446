//! Finding rows by environment and time.

use std::sync::Arc;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::table::Table;

/// It keeps the GIL, which is what lets threads share it.
#[pyclass(module = "rlrs._core")]
pub struct Grid(rlrs_core::Grid, Arc<rlrs_core::Table>);

#[pymethods]
impl Grid {
    #[new]
    fn new(table: &Table) -> Self {
        Self(rlrs_core::Grid::default(), table.engine.clone())
    }

    fn shape(&mut self) -> PyResult<(usize, usize)> {
        self.0.shape(&self.1).map_err(exception)
    }

    /// -1 where the row has gone.
    fn locate<'py>(&self, cells: PyReadonlyArray1<'py, i64>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let found = self.0.locate(&self.1, cells.as_slice()?).map_err(exception)?;
        Ok(PyArray1::from_iter(cells.py(), found.into_iter().map(|slot| slot.map_or(-1, |slot| slot as i64))))
    }
}
