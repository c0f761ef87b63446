//! Whether the Python state that a recording read is still the same.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

#[derive(Clone, Copy)]
enum Kind {
    /// `holder[key]`, of a dict.
    Item,
    /// `holder.key`.
    Attribute,
    /// `holder.key` is not None.
    Present,
    /// All the keys and values of a dict, in order.
    Dict,
    List,
    /// `holder()`, compared with `==`.
    Call,
}

struct Guard {
    kind: Kind,
    holder: Py<PyAny>,
    key: Py<PyAny>,
    /// The value, or none if it is absent; or the contents.
    expected: Vec<Py<PyAny>>,
}

/// One object, or equal constants of one type.
fn same(a: &Bound<PyAny>, b: &Bound<PyAny>) -> bool {
    if a.is(b) || !a.get_type().is(b.get_type()) {
        return a.is(b);
    }
    if let (Ok(a), Ok(b)) = (a.cast::<PyFloat>(), b.cast::<PyFloat>()) {
        return a.value().to_bits() == b.value().to_bits();
    }
    if let (Ok(a), Ok(b)) = (a.cast::<PyTuple>(), b.cast::<PyTuple>()) {
        return a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(&a, &b));
    }
    (a.is_instance_of::<PyInt>() || a.is_instance_of::<PyString>() || a.is_instance_of::<PyBytes>())
        && a.eq(b).unwrap_or(false)
}

impl Guard {
    fn holds(&self, py: Python) -> PyResult<bool> {
        let (holder, key) = (self.holder.bind(py), self.key.bind(py));
        let is_next = |expected: &Py<PyAny>, found: Bound<PyAny>| same(&found, expected.bind(py));
        let is_expected = |found: Option<Bound<PyAny>>| match (found, self.expected.first()) {
            (Some(found), Some(expected)) => is_next(expected, found),
            (found, expected) => found.is_none() && expected.is_none(),
        };
        Ok(match self.kind {
            Kind::Item => is_expected(holder.cast::<PyDict>()?.get_item(key)?),
            Kind::Attribute => is_expected(holder.getattr(key.cast::<PyString>()?).ok()),
            Kind::Present => !holder.getattr(key.cast::<PyString>()?)?.is_none(),
            Kind::Dict => {
                let dict = holder.cast::<PyDict>()?;
                2 * dict.len() == self.expected.len()
                    && (self.expected.chunks_exact(2).zip(dict))
                        .all(|(pair, (key, value))| is_next(&pair[0], key) && is_next(&pair[1], value))
            }
            Kind::List => {
                let list = holder.cast::<PyList>()?;
                list.len() == self.expected.len()
                    && self.expected.iter().zip(list).all(|(a, b)| is_next(a, b))
            }
            Kind::Call => holder.call0()?.eq(self.expected.first())?,
        })
    }
}

#[pyclass(frozen, module = "rlrs._core")]
pub struct Guards(Vec<Guard>);

type RawGuard = (String, Py<PyAny>, Py<PyAny>, Vec<Py<PyAny>>);

#[pymethods]
impl Guards {
    /// Each guard is its kind, in lower case, and then the other fields of [`Guard`].
    #[new]
    fn new(guards: Vec<RawGuard>) -> PyResult<Self> {
        let guard = |(kind, holder, key, expected): RawGuard| {
            let kind = match kind.as_str() {
                "item" => Kind::Item,
                "attribute" => Kind::Attribute,
                "present" => Kind::Present,
                "dict" => Kind::Dict,
                "list" => Kind::List,
                "call" => Kind::Call,
                _ => return Err(PyValueError::new_err(format!("No guard is of the kind {kind:?}."))),
            };
            Ok(Guard { kind, holder, key, expected })
        };
        guards.into_iter().map(guard).collect::<PyResult<_>>().map(Self)
    }

    /// The number of the first guard that does not hold. One that raises an `Exception` does not.
    fn first_broken(&self, py: Python) -> PyResult<Option<usize>> {
        for (number, guard) in self.0.iter().enumerate() {
            match guard.holds(py) {
                Ok(true) => {}
                Err(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                    return Err(error);
                }
                _ => return Ok(Some(number)),
            }
        }
        Ok(None)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        let mut objects =
            self.0.iter().flat_map(|guard| [&guard.holder, &guard.key].into_iter().chain(&guard.expected));
        objects.try_for_each(|object| visit.call(object))
    }
}
