//! The options of hindsight, and the call of the user's reward function on the steps that a draw has relabelled.

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use rlrs_core::row::Value;
use rlrs_core::{GoalStrategy as Strategy, KnownEpisodes, Relabelled};

use crate::build::Builder;
use crate::errors::exception;
use crate::flatten::Flattener;
use crate::options::KeyPath;
use crate::owners::Owners;

/// The `Hindsight` of `replay_buffers/_goals.py`.
pub struct Hindsight {
    pub engine: rlrs_core::Hindsight,
    /// Weak, since the garbage collector cannot look into a port, and a reward function may lead to its buffer.
    /// The backend keeps the object alive.
    source: Py<PyWeakrefReference>,
}

impl Hindsight {
    /// `after` is that of an earlier port to the same table.
    pub fn of(given: &Bound<PyAny>, after: Option<&Self>) -> PyResult<Self> {
        let path = |name: &str| given.getattr(name)?.extract::<KeyPath>().map(Into::into);
        let strategy = match &*given.getattr("strategy")?.extract::<String>()? {
            "future" => Strategy::Future,
            "final" => Strategy::Final,
            "episode" => Strategy::Episode,
            "random" => Strategy::Random,
            other => return Err(PyValueError::new_err(format!("There is no strategy {other:?}."))),
        };
        let engine = rlrs_core::Hindsight {
            ratio: given.getattr("ratio")?.extract()?,
            strategy,
            goal_key: path("goal_key")?,
            achieved_key: path("achieved_key")?,
            reward_key: path("reward_key")?,
            episodes: after.map_or_else(KnownEpisodes::default, |earlier| earlier.engine.episodes.clone()),
        };
        Ok(Self { engine, source: PyWeakrefReference::new(given)?.unbind() })
    }

    /// Computes the rewards of the relabelled steps, and writes them into `batch`.
    pub fn reward(&self, builder: &Builder, relabelled: Relabelled, batch: &mut Value) -> PyResult<()> {
        let py = builder.py;
        let source = self.source.bind(py).upgrade();
        let source = source.ok_or_else(|| PyRuntimeError::new_err("This port has outlived its buffer."))?;
        let rewards =
            source.call_method1(intern!(py, "rewards"), (builder.value(relabelled.steps, None)?,))?;
        let owners = Owners::new();
        let flat = Flattener::new(builder.codec, &owners).flatten(&rewards, 0, false)?;
        let dims = flat.dims().to_vec();
        let (dtype, bytes) = flat
            .into_array()
            .ok_or_else(|| PyTypeError::new_err("reward_fn must return a tensor of numbers."))?;
        relabelled.rewards.write(batch, &dims, dtype, &bytes).map_err(exception)
    }
}
