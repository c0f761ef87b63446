//! The frozen options of `replay_buffers/_backend.py`, read attribute by attribute.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rlrs_core::row::{Key, Path};
use rlrs_core::{Episodes, Order, Reach, Recipe, Reduction, Steps, WriteOptions};

use crate::consume::Cutoff;
use crate::selector::Selector;

#[derive(FromPyObject)]
enum GivenKey {
    Text(String),
    Integer(i64),
}

#[derive(FromPyObject)]
pub struct KeyPath(Vec<GivenKey>);

impl From<KeyPath> for Path {
    fn from(KeyPath(keys): KeyPath) -> Self {
        let key = |key| match key {
            GivenKey::Text(text) => Key::Text(text.into()),
            GivenKey::Integer(number) => Key::Integer(number),
        };
        Self(keys.into_iter().map(key).collect())
    }
}

pub fn path_tuple<'py>(py: Python<'py>, path: &Path) -> PyResult<Bound<'py, PyTuple>> {
    let key = |key: &Key| match key {
        Key::Text(text) => text.into_bound_py_any(py),
        Key::Integer(number) => number.into_bound_py_any(py),
    };
    PyTuple::new(py, path.0.iter().map(key).collect::<PyResult<Vec<_>>>()?)
}

#[derive(FromPyObject)]
pub struct Links {
    id_keys: Vec<KeyPath>,
    end_keys: Vec<KeyPath>,
    init_key: KeyPath,
    required: Vec<KeyPath>,
    store_once: Vec<KeyPath>,
    across: bool,
}

impl From<Links> for Episodes {
    fn from(links: Links) -> Self {
        let all = |paths: Vec<KeyPath>| paths.into_iter().map(Path::from).collect();
        Self {
            id_keys: all(links.id_keys),
            end_keys: all(links.end_keys),
            init_key: links.init_key.into(),
            required: all(links.required),
            store_once: all(links.store_once),
            across: links.across,
        }
    }
}

/// The fields of `Links`, in order.
fn links_tuple<'py>(py: Python<'py>, links: &Episodes) -> PyResult<Bound<'py, PyTuple>> {
    let all = |paths: &[Path]| {
        PyTuple::new(py, paths.iter().map(|path| path_tuple(py, path)).collect::<PyResult<Vec<_>>>()?)
    };
    let Episodes { id_keys, end_keys, init_key, required, store_once, across } = links;
    (all(id_keys)?, all(end_keys)?, path_tuple(py, init_key)?, all(required)?, all(store_once)?, across)
        .into_pyobject(py)
}

#[derive(FromPyObject)]
struct Compression {
    keys: Vec<KeyPath>,
    level: i32,
}

/// The fields of `Compression`, in order.
fn compression_tuple<'py>(py: Python<'py>, own: &rlrs_core::Compression) -> PyResult<Bound<'py, PyTuple>> {
    let keys = own.keys.iter().map(|path| path_tuple(py, path)).collect::<PyResult<Vec<_>>>()?;
    (PyTuple::new(py, keys)?, own.level).into_pyobject(py)
}

#[derive(FromPyObject)]
struct Consumption {
    uses: u32,
    reuses_slots: bool,
    is_queue: bool,
    history: usize,
    group_key: Option<KeyPath>,
    group_size: usize,
}

impl From<Consumption> for rlrs_core::Consumption {
    fn from(given: Consumption) -> Self {
        let Consumption { uses, reuses_slots, history, group_size: size, .. } = given;
        let groups = given.group_key.map(|key| rlrs_core::Groups { key: key.into(), size });
        Self { uses, reuses_slots, queue: given.is_queue.then_some(rlrs_core::Queue { history, groups }) }
    }
}

/// The fields of `Consumption`, in order.
fn consumption_tuple<'py>(py: Python<'py>, own: &rlrs_core::Consumption) -> PyResult<Bound<'py, PyTuple>> {
    let (history, groups) = (own.queue.as_ref().map_or(0, |queue| queue.history), own.grouping());
    let key = groups.map(|groups| path_tuple(py, &groups.key)).transpose()?;
    (own.uses, own.reuses_slots, own.queue.is_some(), history, key, groups.map_or(1, |groups| groups.size))
        .into_pyobject(py)
}

#[derive(FromPyObject)]
struct Queueing {
    version_key: KeyPath,
    cutoff: Py<Cutoff>,
}

#[derive(FromPyObject)]
struct Ranking(KeyPath, #[pyo3(from_py_with = reduction)] Reduction);

#[derive(FromPyObject)]
pub struct Settings {
    heterogeneous: bool,
    max_bytes: Option<u64>,
    links: Option<Links>,
    compress: Option<Compression>,
    notes: String,
    ranking: Option<Ranking>,
    positions: bool,
    consumption: Option<Consumption>,
}

/// The fields of `Settings`, by name. Those that have fields of their own are tuples of them.
pub fn settings_dict<'py>(py: Python<'py>, own: &rlrs_core::Settings) -> PyResult<Bound<'py, PyDict>> {
    let all = PyDict::new(py);
    all.set_item("heterogeneous", own.heterogeneous)?;
    all.set_item("max_bytes", own.max_bytes)?;
    all.set_item("links", own.episodes.as_ref().map(|links| links_tuple(py, links)).transpose()?)?;
    all.set_item("notes", own.notes.to_string())?;
    if let Some(rlrs_core::Ranking { key, reduction }) = &own.ranking {
        all.set_item("ranking", (path_tuple(py, key)?, format!("{reduction:?}").to_lowercase()))?;
    }
    all.set_item("compress", own.compress.as_ref().map(|own| compression_tuple(py, own)).transpose()?)?;
    all.set_item("consumption", own.consumption.as_ref().map(|own| consumption_tuple(py, own)).transpose()?)?;
    all.set_item("positions", own.positions)?;
    Ok(all)
}

/// A table stores its caller's notes as JSON, and does not look into them.
pub fn notes(text: &str) -> PyResult<serde_json::Value> {
    serde_json::from_str(text).map_err(|error| PyValueError::new_err(format!("Bad notes: {error}")))
}

impl TryFrom<Settings> for rlrs_core::Settings {
    type Error = PyErr;

    fn try_from(given: Settings) -> PyResult<Self> {
        let all = |paths: Vec<KeyPath>| paths.into_iter().map(Path::from).collect();
        let episodes = given.links.map(Episodes::from);
        let compress =
            given.compress.map(|own| rlrs_core::Compression { keys: all(own.keys), level: own.level });
        let ranking =
            given.ranking.map(|Ranking(key, reduction)| rlrs_core::Ranking { key: key.into(), reduction });
        let Settings { heterogeneous, max_bytes, positions, .. } = given;
        Ok(Self {
            heterogeneous,
            max_bytes,
            episodes,
            compress,
            ranking,
            positions,
            consumption: given.consumption.map(Into::into),
            notes: notes(&given.notes)?,
        })
    }
}

#[derive(FromPyObject)]
struct Slicing {
    num_slices: Option<usize>,
    slice_len: Option<usize>,
    strict: bool,
    pad: bool,
    batch_time: bool,
    truncated_key: Option<KeyPath>,
    init_key: Option<KeyPath>,
    slice_end_key: Option<KeyPath>,
    mask_key: Option<KeyPath>,
    span: [usize; 2],
    across: bool,
}

#[derive(FromPyObject)]
struct Epochs {
    number: usize,
    shuffle: bool,
    drop_last: bool,
}

fn reduction(name: &Bound<PyAny>) -> PyResult<Reduction> {
    Ok(match name.extract()? {
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        "mean" => Reduction::Mean,
        "median" => Reduction::Median,
        "sum" => Reduction::Sum,
        other => return Err(PyValueError::new_err(format!("There is no reduction {other:?}."))),
    })
}

#[derive(Clone, Copy, Default, FromPyObject)]
struct Prioritizing {
    #[pyo3(from_py_with = reduction)]
    reduction: Reduction,
    largest_ever: bool,
}

#[derive(FromPyObject)]
pub struct Options {
    epochs: Option<Epochs>,
    priorities: Option<Prioritizing>,
    slices: Option<Slicing>,
    selector: Option<Py<Selector>>,
    queue: Option<Queueing>,
    n_step: Option<(usize, f64)>,
    frame_stack: Vec<(KeyPath, usize)>,
    priority_key: Option<KeyPath>,
    batch_size: Option<usize>,
    links: Option<Links>,
    pub hindsight: Option<Py<PyAny>>,
    pub own_keys: bool,
    pub generations: bool,
    pub numpy: bool,
    pub allow_pickle: bool,
}

impl From<Options> for WriteOptions {
    fn from(given: Options) -> Self {
        let order = match (given.epochs, given.priorities) {
            (Some(Epochs { number, shuffle, drop_last }), _) => {
                Order::Epoch { lane: number.into(), shuffle, drop_last }
            }
            (None, Some(_)) => Order::Prioritized,
            (None, None) => Order::Uniform,
        };
        let flag = |key: Option<KeyPath>| key.filter(|_| given.own_keys).map(Path::from);
        let reach = given.slices.as_ref().map(|&Slicing { across, span, .. }| Reach { across, span });
        let slices = given.slices.map(|slices| rlrs_core::Slicing {
            num_slices: slices.num_slices,
            slice_len: slices.slice_len,
            strict: slices.strict,
            pad: slices.pad,
            batch_time: slices.batch_time,
            truncated_key: flag(slices.truncated_key),
            // Nothing else shows where the episodes in a slice start.
            init_key: if slices.across { slices.init_key.map(Path::from) } else { flag(slices.init_key) },
            slice_end_key: flag(slices.slice_end_key),
            mask_key: flag(slices.mask_key),
        });
        let stacks: Vec<_> =
            given.frame_stack.into_iter().map(|(key, frames)| (key.into(), frames)).collect();
        let Prioritizing { reduction, largest_ever } = given.priorities.unwrap_or_default();
        Self {
            priority_key: given.priority_key.map(Path::from),
            reduction,
            largest_ever,
            recipe: Recipe {
                order,
                slices,
                selector: given.selector.map(|selector| selector.get().0.clone()),
                steps: Steps {
                    n_step: given.n_step,
                    frame_stack: stacks.into(),
                    reach: reach.unwrap_or_default(),
                    keys: given.links.map(Episodes::from),
                },
                hindsight: None,
                queue: given.queue.map(|own| rlrs_core::Queueing {
                    version_key: own.version_key.into(),
                    cutoff: own.cutoff.get().0.clone(),
                }),
            },
            batch_size: given.batch_size,
        }
    }
}
