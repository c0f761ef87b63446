//! One handle's way to a table's rows. Each call crosses into the engine once, without the GIL.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{IntoPyObjectExt, intern};
use rlrs_core::row::{Array, Flat, MAX_BATCH, Number, Path, Value};
use rlrs_core::{Batch, Collation, LEFT_OUT, Order, Origin, Recipe, Request, Versioning, Writer, afford};

use crate::build::Builder;
use crate::codec::Codec;
use crate::consume::{Offer, Turn};
use crate::errors::{detached, exception};
use crate::flatten::{Flattener, destination};
use crate::hindsight::Hindsight;
use crate::options::{KeyPath, Options};
use crate::owners::Owners;
use crate::table::Table;

#[pyclass(frozen, module = "rlrs._core")]
pub struct Port {
    writer: Writer,
    hindsight: Option<Hindsight>,
    /// The buffer adds `index` and its like to batches, so they are not stored.
    own_keys: bool,
    generations: bool,
    /// The table's head when this handle last began to read rows.
    last_read: AtomicU64,
    numpy: bool,
    allow_pickle: bool,
    #[pyo3(get)]
    heterogeneous: bool,
    codec: Py<Codec>,
    device: Py<PyAny>,
}

/// The layout's name, the padding value, and whether padding goes on the left.
type Layout<'py> = (String, Bound<'py, PyAny>, bool);

/// The rows, their info, and the slices' lengths.
type Drawn<'py> = (Bound<'py, PyAny>, Bound<'py, PyDict>, Option<Vec<usize>>);

/// Raises unless a write of so many separate rows is within the limit and the memory.
#[pyfunction]
pub fn require_rows(count: u128) -> PyResult<()> {
    if count > MAX_BATCH as u128 {
        let message =
            format!("A batch of {count} rows is over the limit of {MAX_BATCH}. Nothing was written.");
        return Err(PyValueError::new_err(message));
    }
    afford(count as usize, 1024).map_err(exception)
}

fn collation(layout: Option<Layout>) -> PyResult<Collation> {
    let Some((name, value, left)) = layout else { return Ok(Collation::Stacked) };
    Ok(match &name[..] {
        "padded" => {
            let value = value
                .extract::<i64>()
                .map(|whole| Number::Int(whole.into()))
                .or_else(|_| value.extract().map(Number::Real))?;
            Collation::Padded { value, left }
        }
        "jagged" => Collation::Jagged,
        _ => Collation::Rows,
    })
}

impl Port {
    fn builder<'py>(&self, py: Python<'py>) -> Builder<'_, 'py> {
        let Self { numpy, allow_pickle, .. } = *self;
        Builder { py, codec: self.codec.get(), numpy, allow_pickle, device: &self.device }
    }

    /// A list is rows. Anything else is a batch along its first `batch_dims` dimensions.
    fn parts<'a, 'py>(
        &self,
        flattener: &mut Flattener<'a, 'py>,
        rows: &Bound<'py, PyAny>,
        batch_dims: usize,
    ) -> PyResult<Vec<Flat<'a>>> {
        flattener.lists_are_rows = self.heterogeneous;
        match rows.cast::<PyList>() {
            Ok(list) if batch_dims > 0 => {
                require_rows(list.len() as u128)?;
                list.iter().map(|row| flattener.flatten(&row, 0, self.own_keys)).collect()
            }
            _ => Ok(vec![flattener.flatten(rows, batch_dims, self.own_keys)?]),
        }
    }

    /// `rows` makes the Python object of the batch's value and masks.
    fn deliver<'out, 'py>(
        &self,
        py: Python<'py>,
        mut batch: Batch<'out>,
        rows: impl FnOnce(Value<'out>, Option<Value<'static>>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Drawn<'py>> {
        let (builder, info) = (self.builder(py), PyDict::new(py));
        if let Some((hindsight, relabelled)) = self.hindsight.as_ref().zip(batch.relabelled) {
            hindsight.reward(&builder, relabelled, &mut batch.value)?;
        }
        info.set_item(intern!(py, "index"), builder.batch(batch.index)?)?;
        if let Some(generation) = batch.generation {
            info.set_item(intern!(py, "index_generation"), builder.batch(generation)?)?;
        }
        if let Some(weight) = batch.weight {
            info.set_item(intern!(py, "priority_weight"), builder.batch(weight)?)?;
        }
        if let Some(staleness) = batch.staleness {
            info.set_item(intern!(py, "staleness"), builder.batch(staleness)?)?;
        }
        let value = rows(batch.value, batch.masks)?;
        Ok((value, info, (!batch.lengths.is_empty()).then_some(batch.lengths)))
    }

    /// Runs `action` on a request that gathers into `out`, if that is given.
    fn gather<'py>(
        &self,
        py: Python<'py>,
        request: Request<'static>,
        out: Option<&Bound<'py, PyAny>>,
        action: impl for<'out> FnOnce(Request<'out>) -> rlrs_core::Result<Option<Batch<'out>>> + Send,
    ) -> PyResult<Option<Drawn<'py>>> {
        self.last_read.store(self.writer.table().head(), Relaxed);
        let Some(out) = out else {
            let builder = self.builder(py);
            let build = |value, masks| match masks {
                None => builder.value(value, None),
                Some(masks) => {
                    (builder.value(value, None)?, builder.value(masks, None)?).into_bound_py_any(py)
                }
            };
            return detached(py, || action(request))?.map(|batch| self.deliver(py, batch, build)).transpose();
        };
        let mut owners = Owners::new();
        let into = Some(destination(self.codec.get(), &mut owners, out, self.own_keys)?);
        let batch = detached(py, || action(Request { into, ..request }))?;
        batch.map(|batch| self.deliver(py, batch, |_, _| Ok(out.clone()))).transpose()
    }
}

#[pymethods]
impl Port {
    /// It goes on with the episodes of the port `after`. Batches of fixed rows have the `device`.
    #[new]
    #[pyo3(signature = (table, codec, options, device, after=None))]
    fn new(
        py: Python,
        table: &Table,
        codec: Py<Codec>,
        options: Options,
        device: Py<PyAny>,
        after: Option<&Self>,
    ) -> PyResult<Self> {
        let Options { own_keys, generations, numpy, allow_pickle, .. } = options;
        let earlier = after.and_then(|port| port.hindsight.as_ref());
        let hindsight =
            options.hindsight.as_ref().map(|own| Hindsight::of(own.bind(py), earlier)).transpose()?;
        let mut options = rlrs_core::WriteOptions::from(options);
        options.recipe.hindsight = hindsight.as_ref().map(|own| own.engine.clone());
        let writer = match after {
            Some(port) => port.writer.with(options),
            None => Writer::new(table.engine.clone(), options),
        };
        let heterogeneous = table.engine.settings().map_err(exception)?.heterogeneous;
        let device = if heterogeneous { py.None() } else { device };
        let last_read = AtomicU64::new(after.map_or(u64::MAX, |port| port.last_read.load(Relaxed)));
        Ok(Self {
            writer,
            hindsight,
            own_keys,
            generations,
            last_read,
            numpy,
            allow_pickle,
            heterogeneous,
            codec,
            device,
        })
    }

    /// Returns the slots: one number if `batch_dims` is zero.
    #[pyo3(signature = (rows, batch_dims, priority=None, stream=None, steps=None, source=0, clocks=None, host_only=false))]
    #[expect(clippy::too_many_arguments)]
    fn write<'py>(
        &self,
        rows: &Bound<'py, PyAny>,
        batch_dims: usize,
        priority: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
        steps: Option<usize>,
        source: u64,
        clocks: Option<&Bound<'py, PyAny>>,
        host_only: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, owners) = (rows.py(), Owners::new());
        let mut flattener = Flattener::new(self.codec.get(), &owners);
        flattener.host_only = host_only;
        let parts = self.parts(&mut flattener, rows, batch_dims)?;
        let count = parts.iter().map(Flat::rows).sum();
        let priorities = priority.map(|priority| flattener.priorities(priority, count)).transpose()?;
        let streams = stream.map(|stream| flattener.integers(stream, "stream")).transpose()?;
        let clocks = clocks.map(|clocks| flattener.integers(clocks, "clocks")).transpose()?;
        let steps = steps.or_else(|| parts.first().filter(|_| batch_dims > 1)?.batch().last().copied());
        let slots = detached(py, || {
            self.writer.write(
                &parts,
                priorities,
                Origin { streams: streams.as_deref(), clocks: clocks.as_deref(), steps, source },
            )
        })?;
        match slots[..] {
            [LEFT_OUT] if batch_dims == 0 => Ok(py.None().into_bound(py)),
            [slot] if batch_dims == 0 => slot.into_bound_py_any(py),
            _ => {
                self.builder(py).batch(Array::integers(&[slots.len()], slots.into_iter()).map_err(exception)?)
            }
        }
    }

    fn seal(&self, rows: &Bound<PyAny>, batch_dims: usize) -> PyResult<()> {
        let owners = Owners::new();
        let parts = self.parts(&mut Flattener::new(self.codec.get(), &owners), rows, batch_dims)?;
        detached(rows.py(), || self.writer.seal(&parts))
    }

    fn uniform_slots(&self, seed: u64, mut into: numpy::PyReadwriteArray1<i64>) -> PyResult<bool> {
        self.last_read.store(self.writer.table().head(), Relaxed);
        self.writer.table().uniform_slots(seed, into.as_slice_mut()?).map_err(exception)
    }

    fn surroundings<'py>(
        &self,
        index: &Bound<'py, PyAny>,
    ) -> PyResult<[Bound<'py, numpy::PyArray1<i64>>; 2]> {
        let slots = Flattener::new(self.codec.get(), &Owners::new()).integers(index, "index")?;
        let (table, steps) = (self.writer.table(), &self.writer.options.recipe.steps);
        let found = detached(index.py(), || table.surroundings(&slots, steps))?;
        Ok(found.map(|each| numpy::PyArray1::from_vec(index.py(), each)))
    }

    fn rewrite<'py>(
        &self,
        index: &Bound<'py, PyAny>,
        rows: &Bound<'py, PyAny>,
        batch_dims: usize,
        generation: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let owners = Owners::new();
        let mut flattener = Flattener::new(self.codec.get(), &owners);
        let (slots, parts) =
            (flattener.integers(index, "index")?, self.parts(&mut flattener, rows, batch_dims)?);
        let generations = generation.map(|given| flattener.integers(given, "generation")).transpose()?;
        detached(rows.py(), || self.writer.rewrite(&slots, generations.as_deref(), &parts))
    }

    /// `rows` is a list or a flat batch of entries. `version` is a key, and whether it must grow.
    fn patch<'py>(
        &self,
        index: &Bound<'py, PyAny>,
        generation: Option<&Bound<'py, PyAny>>,
        rows: &Bound<'py, PyAny>,
        version: Option<(KeyPath, bool)>,
    ) -> PyResult<Bound<'py, numpy::PyArray1<u8>>> {
        let owners = Owners::new();
        let mut flattener = Flattener::new(self.codec.get(), &owners);
        let (slots, parts) = (flattener.integers(index, "index")?, self.parts(&mut flattener, rows, 1)?);
        let generations = generation.map(|given| flattener.integers(given, "generation")).transpose()?;
        let versioning = version.map(|(key, newer)| Versioning { key: key.into(), newer });
        let outcomes = detached(rows.py(), || {
            self.writer.patch(&slots, generations.as_deref(), &parts, versioning.as_ref())
        })?;
        Ok(numpy::PyArray1::from_iter(rows.py(), outcomes.into_iter().map(|outcome| outcome as u8)))
    }

    /// The first ticket that this handle has not been able to read.
    fn last_read(&self) -> u64 {
        self.last_read.load(Relaxed)
    }

    #[pyo3(signature = (streams, source=0))]
    fn end_episodes(&self, py: Python, streams: Option<Vec<i64>>, source: u64) -> PyResult<()> {
        detached(py, || self.writer.end_episodes(streams.as_deref(), source))
    }

    fn default_priority(&self, py: Python) -> PyResult<f32> {
        detached(py, || self.writer.default_priority())
    }

    fn update_priority<'py>(
        &self,
        index: &Bound<'py, PyAny>,
        priority: &Bound<'py, PyAny>,
        generation: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let owners = Owners::new();
        let mut flattener = Flattener::new(self.codec.get(), &owners);
        let slots = flattener.integers(index, "index")?;
        let values = flattener.priorities(priority, slots.len())?;
        let generations =
            generation.map(|generation| flattener.integers(generation, "generation")).transpose()?;
        let reduction = self.writer.options.reduction;
        detached(index.py(), || {
            self.writer.table().update_priorities(&slots, generations.as_deref(), values, reduction)
        })
    }

    /// One priority for each of `rows` rows, unless an update would refuse them.
    fn check_priorities<'py>(
        &self,
        priority: &Bound<'py, PyAny>,
        rows: usize,
    ) -> PyResult<Bound<'py, numpy::PyArray1<f32>>> {
        let values = Flattener::new(self.codec.get(), &Owners::new()).priorities(priority, rows)?;
        let checked = self.writer.table().check_priorities(values, rows, self.writer.options.reduction);
        Ok(numpy::PyArray1::from_vec(priority.py(), checked.map_err(exception)?))
    }

    fn survey(&self, py: Python, probes: Option<usize>, seed: u64) -> PyResult<f64> {
        let recipe = &self.writer.options.recipe;
        let len = recipe.slices.as_ref().and_then(|slices| slices.slice_len).unwrap_or(1);
        detached(py, || self.writer.table().survey(recipe, len, probes, seed))
    }

    /// Raises unless a batch could be gathered into `out`.
    fn check_destination(&self, out: &Bound<PyAny>) -> PyResult<()> {
        destination(self.codec.get(), &mut Owners::new(), out, self.own_keys).map(drop)
    }

    fn can_sample(&self, py: Python, size: usize) -> PyResult<bool> {
        detached(py, || self.writer.table().can_sample(&self.writer.options.recipe, size))
    }

    /// None if the epoch of `turn` has ended. With `count`, the rows count as sampled.
    #[expect(clippy::too_many_arguments)]
    fn sample<'py>(
        &self,
        py: Python<'py>,
        size: usize,
        seed: u64,
        beta: f64,
        turn: Option<Turn<'py>>,
        layout: Option<Layout<'py>>,
        out: Option<&Bound<'py, PyAny>>,
        count: bool,
    ) -> PyResult<Option<Drawn<'py>>> {
        let (table, collation, generations) = (self.writer.table(), collation(layout)?, self.generations);
        let (epoch, claim) = turn.as_ref().map_or((None, None), Turn::parts);
        let whole = claim.is_some_and(|claim| claim.whole);
        loop {
            let request =
                Request { size, seed, beta, epoch, collation, generations, whole, ..Request::default() };
            let mut offer = None;
            let drawn = self.gather(py, request, out, |request| {
                let mut batch = table.sample(&self.writer.options.recipe, request)?;
                offer = batch.as_mut().map_or(Ok(None), |batch| Offer::of(table, batch, count))?;
                Ok(batch)
            })?;
            if let Some(claim) = claim {
                claim.replace(offer);
            } else if !offer.map_or(Ok(true), |offer| offer.commit(py))? {
                py.check_signals()?;
                continue;
            }
            return Ok(drawn);
        }
    }

    /// The rows at `index`: as stored, or with `transitions` as the recipe's steps and hindsight make them.
    #[pyo3(signature = (index, skip, transitions=false, layout=None, out=None, only=None, seed=0))]
    #[expect(clippy::too_many_arguments)]
    fn read<'py>(
        &self,
        index: &Bound<'py, PyAny>,
        skip: bool,
        transitions: bool,
        layout: Option<Layout<'py>>,
        out: Option<&Bound<'py, PyAny>>,
        only: Option<KeyPath>,
        seed: u64,
    ) -> PyResult<Option<Drawn<'py>>> {
        let slots = Flattener::new(self.codec.get(), &Owners::new()).integers(index, "index")?;
        let only = only.map(Path::from);
        let steps = if transitions { self.writer.options.recipe.steps.clone() } else { Default::default() };
        let generations = transitions
            && (self.generations || matches!(self.writer.options.recipe.order, Order::Prioritized));
        let request =
            Request { collation: collation(layout)?, only, generations, seed, ..Request::default() };
        let hindsight = self.writer.options.recipe.hindsight.clone().filter(|_| transitions);
        let recipe = Recipe { steps, hindsight, ..Recipe::default() };
        self.gather(index.py(), request, out, |request| {
            self.writer.table().read(&slots, skip, &recipe, request).map(Some)
        })
    }
}
