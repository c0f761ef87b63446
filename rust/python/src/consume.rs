//! What a draw from a table that consumes has beside its batch.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::errors::detached;

/// The least version that a queue's sampler gives. Its ports follow it.
#[pyclass(frozen, module = "rlrs._core")]
pub struct Cutoff(pub rlrs_core::Cutoff);

#[pymethods]
impl Cutoff {
    #[new]
    #[pyo3(signature = (least=f64::NEG_INFINITY))]
    fn new(least: f64) -> Self {
        Self(rlrs_core::Cutoff::new(least))
    }

    fn set(&self, least: f64) {
        self.0.set(least);
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (f64,)) {
        (py.get_type::<Self>(), (self.0.get(),))
    }
}

/// A batch that has been copied, and whose rows are still unread.
pub struct Offer {
    engine: Arc<rlrs_core::Table>,
    claim: rlrs_core::Claim,
    /// The rows to count as sampled.
    counted: Option<usize>,
}

impl Offer {
    /// None if the table does not consume: the batch is then final. With `count`, its rows count as sampled.
    #[inline]
    pub fn of(
        engine: &Arc<rlrs_core::Table>,
        batch: &mut rlrs_core::Batch,
        count: bool,
    ) -> rlrs_core::Result<Option<Self>> {
        let counted = count.then(|| batch.index.shape.iter().product::<usize>());
        if engine.consumes() {
            return Ok(Some(Self {
                engine: engine.clone(),
                claim: std::mem::take(&mut batch.claim),
                counted,
            }));
        }
        counted.map_or(Ok(true), |rows| engine.count_sampled(rows as i64, f64::INFINITY)).map(|_| None)
    }

    pub fn commit(&self, py: Python) -> PyResult<bool> {
        let commit = || {
            let is_won = self.engine.consume(&self.claim)?;
            if let Some(rows) = self.counted.filter(|_| is_won) {
                self.engine.count_sampled(rows as i64, f64::INFINITY)?;
            }
            Ok(is_won)
        };
        detached(py, commit)
    }
}

/// Given to a draw, it keeps the rows unread until the caller has made all that it will of them.
#[pyclass(frozen, module = "rlrs._core")]
pub struct Claim {
    /// A queue is to give a whole batch, or none.
    pub whole: bool,
    offer: Mutex<Option<Offer>>,
}

impl Claim {
    pub fn replace(&self, offer: Option<Offer>) -> Option<Offer> {
        std::mem::replace(&mut self.offer.lock().unwrap_or_else(PoisonError::into_inner), offer)
    }
}

#[pymethods]
impl Claim {
    #[new]
    fn new(whole: bool) -> Self {
        Self { whole, offer: Mutex::default() }
    }

    /// Uses the rows. False if another reader was first, which makes the batch void.
    fn commit(&self, py: Python) -> PyResult<bool> {
        self.replace(None).map_or(Ok(true), |offer| offer.commit(py))
    }
}

/// What a draw belongs to: an epoch, or a claim.
pub enum Turn<'py> {
    Epoch(u32),
    Claim(Bound<'py, Claim>),
}

impl<'py> FromPyObject<'_, 'py> for Turn<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        given
            .cast::<Claim>()
            .map_or_else(|_| given.extract().map(Self::Epoch), |claim| Ok(Self::Claim(claim.to_owned())))
    }
}

impl Turn<'_> {
    pub fn parts(&self) -> (Option<u32>, Option<&Claim>) {
        match self {
            Self::Epoch(id) => (Some(*id), None),
            Self::Claim(claim) => (None, Some(claim.get())),
        }
    }
}
