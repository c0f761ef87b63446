//! The table itself: its life, its counters and its checkpoints. Rows go through a `Port`.

use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use rlrs_core::Table as Engine;

use crate::errors::{detached, exception, to_json};
use crate::options::{self, Settings, path_tuple, settings_dict};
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

/// The descriptor of a new file in anonymous shared memory, which the caller must close.
#[pyfunction]
pub fn memory_file() -> PyResult<i32> {
    rlrs_core::memory_file().map(IntoRawFd::into_raw_fd).map_err(exception)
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
    fn number(&self) -> usize {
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
    #[pyo3(signature = (capacity, directory, replace, settings=None))]
    fn in_directory(
        capacity: u64,
        directory: PathBuf,
        replace: bool,
        settings: Option<Settings>,
    ) -> PyResult<Self> {
        let settings = settings.map(TryInto::try_into).transpose()?.unwrap_or_default();
        let engine = Engine::in_directory(capacity, settings, &directory, replace).map_err(exception)?;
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
        let notes = notes.map(options::notes).transpose()?;
        let checkpoint = detached(py, || self.engine.checkpoint(notes))?;
        let file = checkpoint.file();
        PyBytes::new_with(py, file.metadata()?.len() as usize, |bytes| Ok(file.read_exact_at(bytes, 0)?))
    }

    fn save(&self, py: Python, directory: PathBuf, notes: &str) -> PyResult<()> {
        let notes = options::notes(notes)?;
        detached(py, || self.engine.save(&directory, notes))
    }

    fn imitate(&self, py: Python, source: &Self) -> PyResult<()> {
        detached(py, || self.engine.imitate(&source.engine))
    }

    fn outline(&self, py: Python, source: &Self) -> PyResult<()> {
        detached(py, || self.engine.outline(&source.engine))
    }

    fn check_restore(&self, py: Python, checkpoint: &Self) -> PyResult<()> {
        detached(py, || self.engine.check_restore(&checkpoint.engine))
    }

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
        if self.engine.consumes() { self.query(py, || self.engine.unread()) } else { self.stored(py) }
    }

    /// With the rows that have been consumed.
    fn stored(&self, py: Python) -> PyResult<u64> {
        self.engine.settled_len().map_or_else(|| detached(py, || self.engine.len()), Ok)
    }

    fn has_room(&self, py: Python, rows: usize) -> PyResult<bool> {
        detached(py, || self.engine.has_room(rows))
    }

    fn holds_up_writer(&self, py: Python) -> PyResult<bool> {
        detached(py, || self.engine.holds_up_writer())
    }

    fn unjam(&self, py: Python, rows: usize) -> PyResult<usize> {
        detached(py, || self.engine.unjam(rows))
    }

    fn skipped(&self) -> (u64, u64) {
        self.engine.skipped()
    }

    fn hand_over_groups(&self) {
        self.engine.hand_over_groups();
    }

    fn origin(&self) -> u64 {
        self.engine.origin()
    }

    fn cursor(&self) -> PyResult<usize> {
        self.engine.cursor().map_err(exception)
    }

    /// -1 where a slot has no row.
    fn generations<'py>(
        &self,
        py: Python<'py>,
        slots: Vec<i64>,
    ) -> PyResult<Bound<'py, numpy::PyArray1<i64>>> {
        let found = self.engine.generations(&slots).map_err(exception)?;
        Ok(numpy::PyArray1::from_iter(py, found.into_iter().map(|each| each.map_or(-1, |each| each as i64))))
    }

    fn used(&self) -> PyResult<usize> {
        self.engine.used().map_err(exception)
    }

    /// The rows stored, written and sampled, and whether a sampler is starved.
    fn counts(&self, py: Python) -> PyResult<(u64, u64, u64, bool)> {
        Ok((self.len(py)?, self.engine.written(), self.engine.sampled(), self.engine.is_starved()))
    }

    fn holds_pickles(&self) -> bool {
        self.engine.holds_pickles()
    }

    /// The fields of `Settings`, by name.
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        // In this order, settings that count as sealed are the final ones.
        let sealed = self.engine.fields().map_err(exception)?.is_some();
        let own = self.engine.settings().map_err(exception)?;
        let all = settings_dict(py, &own)?;
        all.set_item("sealed", sealed).map(|()| all)
    }

    fn require_links(&self, py: Python, links: options::Links) -> PyResult<()> {
        detached(py, || self.engine.require_links(&links.into()))
    }

    /// Two numbers for each slot.
    fn places_in_episodes<'py>(
        &self,
        py: Python<'py>,
        links: options::Links,
    ) -> PyResult<Bound<'py, numpy::PyArray1<i64>>> {
        let places = detached(py, || self.engine.places_in_episodes(&links.into()))?;
        Ok(numpy::PyArray1::from_vec(py, places.into_flattened()))
    }

    fn configure(&self, settings: Settings) -> PyResult<bool> {
        self.engine.configure(settings.try_into()?).map_err(exception)
    }

    fn allocated_bytes(&self) -> PyResult<u64> {
        self.engine.allocated_bytes().map_err(exception)
    }

    /// The dtype and shape of each field, by path. With `scan`, also each path at which a heterogeneous row has a leaf.
    fn forms<'py>(&self, py: Python<'py>, scan: bool) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for field in self.engine.fields().map_err(exception)?.map_or(&[][..], |(fields, _)| fields) {
            all.set_item(path_tuple(py, &field.path)?, format!("{}{:?}", field.dtype.name(), field.shape))?;
        }
        for path in if scan { detached(py, || self.engine.leaf_paths())? } else { Vec::new() } {
            all.set_item(path_tuple(py, &path)?, "")?;
        }
        Ok(all)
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

    /// The id and the size of a lane's epoch, and how many of its slots are left.
    fn progress(&self, lane: usize) -> (u32, usize, usize) {
        let progress = self.engine.progress(lane.into());
        (progress.id, progress.size, progress.left)
    }

    fn begin_epoch(&self, lane: usize, ended: u32, key: u64) -> PyResult<()> {
        self.engine.begin_epoch(lane.into(), ended, key).map_err(exception)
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

    fn starve(&self) -> PyResult<()> {
        self.engine.starve().map_err(exception)
    }

    fn count_sampled(&self, rows: i64, most: f64) -> PyResult<bool> {
        self.engine.count_sampled(rows, most).map_err(exception)
    }

    fn count_written(&self, rows: u64) -> PyResult<()> {
        self.engine.count_written(rows).map_err(exception)
    }

    /// The dtype, shape, width, offset and stride of each field that every row stores, by path, and the bytes in
    /// which the offsets count. None before the first write.
    fn body<'py>(&self, py: Python<'py>) -> PyResult<Option<(Bound<'py, PyDict>, Bound<'py, PyAny>)>> {
        let Some((fields, bytes)) = view_body(py, &self.engine)? else { return Ok(None) };
        let places = PyDict::new(py);
        for field in fields.iter().filter(|field| field.is_plain()) {
            let place = (field.dtype.name(), &field.shape, field.width, field.offset, field.stride);
            places.set_item(path_tuple(py, &field.path)?, place)?;
        }
        Ok(Some((places, bytes)))
    }
}
