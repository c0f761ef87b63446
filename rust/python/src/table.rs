//! The table itself: its life, its counters and its checkpoints. Rows go through a `Port`.

use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rlrs_core::{RateLimiter, Table as Engine};

use crate::errors::{detached, exception, from_json, to_json};
use crate::views::view_body;

#[pyclass(frozen, weakref, module = "rlrs._core")]
pub struct Table {
    pub engine: Arc<Engine>,
    #[pyo3(get)]
    directory: Option<PathBuf>,
}

fn unnamed(engine: Arc<Engine>) -> Table {
    Table { engine, directory: None }
}

fn limiter((samples_per_insert, min_size, slack): (f64, u64, f64)) -> RateLimiter {
    RateLimiter { samples_per_insert, min_size, slack }
}

/// A sampler's hold on one of a table's epochs.
#[pyclass(frozen, module = "rlrs._core")]
pub struct Lease(rlrs_core::Lease);

#[pymethods]
impl Lease {
    /// Of `lane`, or else of one that nobody has, from `first` on.
    #[new]
    #[pyo3(signature = (table, lane, first=0))]
    fn new(table: &Table, lane: Option<usize>, first: usize) -> PyResult<Self> {
        let lease = match lane {
            Some(lane) => rlrs_core::Lease::join(&table.engine, lane.into()),
            None => rlrs_core::Lease::take(&table.engine, first.into()),
        };
        lease.map(Self).map_err(exception)
    }

    #[getter]
    fn lane(&self) -> usize {
        self.0.lane.index()
    }

    fn reset(&self) -> PyResult<()> {
        self.0.reset().map_err(exception)
    }
}

impl Table {
    /// Runs a query that takes nanoseconds, unless it has to repair after a kill. Only then is it worth giving
    /// up the GIL, which may take milliseconds to get back.
    fn query<T: Send>(&self, py: Python, query: impl FnOnce() -> rlrs_core::Result<T> + Send) -> PyResult<T> {
        if self.engine.settled_len().is_some() { query().map_err(exception) } else { detached(py, query) }
    }
}

#[pymethods]
impl Table {
    #[staticmethod]
    fn in_memory(capacity: u64) -> PyResult<Self> {
        Engine::in_memory(capacity).map(unnamed).map_err(exception)
    }

    #[staticmethod]
    fn in_temporary_file(capacity: u64, directory: PathBuf) -> PyResult<Self> {
        Engine::in_temporary_file(capacity, &directory).map(unnamed).map_err(exception)
    }

    #[staticmethod]
    #[pyo3(signature = (capacity, directory, replace, settings="{}"))]
    fn in_directory(capacity: u64, directory: PathBuf, replace: bool, settings: &str) -> PyResult<Self> {
        let engine =
            Engine::in_directory(capacity, from_json(settings)?, &directory, replace).map_err(exception)?;
        Ok(Self { engine, directory: Some(directory) })
    }

    #[staticmethod]
    fn open(py: Python, directory: PathBuf, writable: bool) -> PyResult<(Self, u64)> {
        let (engine, dropped) = detached(py, || Engine::open(&directory, writable))?;
        Ok((Self { engine, directory: Some(directory) }, dropped))
    }

    /// Takes over `descriptor`.
    #[staticmethod]
    fn adopt(descriptor: i32, directory: Option<PathBuf>) -> PyResult<Self> {
        // SAFETY: the caller gives up an open descriptor.
        let engine = Engine::adopt(unsafe { std::fs::File::from_raw_fd(descriptor) }).map_err(exception)?;
        Ok(Self { engine, directory })
    }

    #[staticmethod]
    fn from_bytes(py: Python, bytes: &[u8]) -> PyResult<Self> {
        detached(py, || Engine::from_bytes(bytes)).map(unnamed)
    }

    fn to_bytes<'py>(&self, py: Python<'py>, notes: Option<&str>) -> PyResult<Bound<'py, PyBytes>> {
        let notes = notes.map(from_json).transpose()?;
        let checkpoint = detached(py, || self.engine.checkpoint(notes))?;
        let file = checkpoint.file();
        PyBytes::new_with(py, file.metadata()?.len() as usize, |bytes| Ok(file.read_exact_at(bytes, 0)?))
    }

    fn save(&self, py: Python, directory: PathBuf, notes: &str) -> PyResult<()> {
        let notes = from_json(notes)?;
        detached(py, || self.engine.save(&directory, notes))
    }

    fn imitate(&self, py: Python, source: &Self) -> PyResult<()> {
        detached(py, || self.engine.imitate(&source.engine))
    }

    #[pyo3(signature = (checkpoint, lanes=[0, 0]))]
    fn restore(&self, py: Python, checkpoint: &Self, lanes: [usize; 2]) -> PyResult<()> {
        detached(py, || self.engine.restore(&checkpoint.engine, lanes.map(Into::into)))
    }

    fn flush(&self, py: Python) -> PyResult<()> {
        detached(py, || self.directory.as_ref().map_or(Ok(()), |directory| self.engine.flush_in(directory)))
    }

    fn clear(&self, py: Python, counts: bool) -> PyResult<()> {
        detached(py, || self.engine.clear(counts))
    }

    fn fileno(&self) -> i32 {
        self.engine.file().as_raw_fd()
    }

    #[getter]
    fn capacity(&self) -> u64 {
        self.engine.capacity()
    }

    #[getter]
    fn on_disk(&self) -> bool {
        self.engine.is_on_disk()
    }

    fn len(&self, py: Python) -> PyResult<u64> {
        self.engine.settled_len().map_or_else(|| detached(py, || self.engine.len()), Ok)
    }

    fn origin(&self) -> u64 {
        self.engine.origin()
    }

    /// Whether the first write has fixed the rows' form.
    fn is_sealed(&self) -> PyResult<bool> {
        Ok(self.engine.fields().map_err(exception)?.is_some())
    }

    fn used(&self) -> PyResult<usize> {
        self.engine.used().map_err(exception)
    }

    fn written(&self) -> u64 {
        self.engine.written()
    }

    fn sampled(&self) -> u64 {
        self.engine.sampled()
    }

    fn holds_pickles(&self) -> bool {
        self.engine.holds_pickles()
    }

    fn settings(&self) -> PyResult<String> {
        to_json(&self.engine.settings().map_err(exception)?)
    }

    fn configure(&self, settings: &str) -> PyResult<bool> {
        self.engine.configure(from_json(settings)?).map_err(exception)
    }

    fn summary(&self, py: Python) -> PyResult<String> {
        to_json(&detached(py, || self.engine.summary())?)
    }

    fn verify(&self, py: Python) -> PyResult<String> {
        to_json(&detached(py, || self.engine.verify())?)
    }

    fn prioritize(&self, py: Python, alpha: f64, eps: f64) -> PyResult<()> {
        detached(py, || self.engine.prioritize(alpha, eps))
    }

    /// Alpha, eps, the total mass, and the least and greatest priority.
    #[expect(clippy::type_complexity)]
    fn priorities(&self, py: Python) -> PyResult<Option<(f64, f64, f64, Option<f64>, Option<f64>)>> {
        Ok(self
            .query(py, || self.engine.priorities())?
            .map(|all| (all.alpha, all.eps, all.mass, all.min, all.max)))
    }

    fn all_priorities<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, numpy::PyArray1<f32>>> {
        Ok(numpy::PyArray1::from_vec(py, detached(py, || self.engine.all_priorities())?))
    }

    /// The size of a lane's epoch, and how many of its slots are left.
    fn progress(&self, lane: usize) -> (usize, usize) {
        let progress = self.engine.progress(lane.into());
        (progress.size, progress.left)
    }

    fn join_epoch(&self, lane: usize, key: u64, needed: usize, worker: Option<usize>) -> PyResult<u32> {
        self.engine.join_epoch(lane.into(), key, needed, worker).map_err(exception)
    }

    fn bookmark(&self, lane: usize) -> (u32, usize, usize) {
        self.engine.bookmark(lane.into())
    }

    fn rewind(&self, lane: usize, bookmark: (u32, usize, usize)) -> PyResult<()> {
        self.engine.rewind(lane.into(), bookmark).map_err(exception)
    }

    fn may_write(&self, py: Python, limits: (f64, u64, f64)) -> PyResult<bool> {
        self.query(py, || limiter(limits).may_write(&self.engine))
    }

    fn may_sample(&self, py: Python, limits: (f64, u64, f64)) -> PyResult<bool> {
        self.query(py, || limiter(limits).may_sample(&self.engine))
    }

    fn starve(&self) -> PyResult<()> {
        self.engine.starve().map_err(exception)
    }

    fn reserve_samples(&self, rows: u64, samples_per_insert: f64) -> PyResult<bool> {
        self.engine.reserve_samples(rows, samples_per_insert).map_err(exception)
    }

    fn count_sampled(&self, rows: i64) {
        self.engine.count_sampled(rows);
    }

    /// The fields as JSON, and the bytes in which their offsets count. None before the first write.
    fn body<'py>(&self, py: Python<'py>) -> PyResult<Option<(String, Bound<'py, PyAny>)>> {
        view_body(py, &self.engine)?.map(|(fields, bytes)| Ok((to_json(&fields)?, bytes))).transpose()
    }
}
