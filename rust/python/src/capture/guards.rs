//! Whether the Python state that a recording read is still the same.

use std::ops::Range;
use std::ptr::null_mut;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi};
use rlrs_tape::prefetch;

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
    /// Where among the expected objects its value is, unless that is absent; or its contents.
    expected: Range<usize>,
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

/// `same`, for a borrowed pointer that may be null, without touching a reference count if it is the very object.
///
/// # Safety
/// `found` is null or alive.
#[inline(always)]
unsafe fn matches(py: Python, found: *mut ffi::PyObject, expected: Option<&Py<PyAny>>) -> bool {
    match expected {
        Some(expected) if !found.is_null() => {
            found == expected.as_ptr()
                || same(&unsafe { Bound::from_borrowed_ptr(py, found) }, expected.bind(py))
        }
        _ => found.is_null() && expected.is_none(),
    }
}

impl Guard {
    /// There are hundreds at each call, so dicts and lists are read through the C interface.
    #[inline(always)]
    fn holds(&self, py: Python, expected: &[Py<PyAny>]) -> PyResult<bool> {
        let (holder, key) = (self.holder.as_ptr(), self.key.as_ptr());
        // SAFETY: the GIL is held, `Guards::new` checked each holder's type, and what is borrowed is used at once.
        unsafe {
            Ok(match self.kind {
                Kind::Item => matches(py, ffi::PyDict_GetItem(holder, key), expected.first()),
                Kind::Attribute | Kind::Present => {
                    let found = Bound::from_owned_ptr_or_err(py, ffi::PyObject_GetAttr(holder, key)).ok();
                    match self.kind {
                        Kind::Present => found.is_some_and(|found| !found.is_none()),
                        _ => matches(py, found.as_ref().map_or(null_mut(), Bound::as_ptr), expected.first()),
                    }
                }
                Kind::Dict => {
                    let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
                    2 * ffi::PyDict_Size(holder) as usize == expected.len()
                        && expected.chunks_exact(2).all(|pair| {
                            ffi::PyDict_Next(holder, &mut position, &mut key, &mut value) != 0
                                && key == pair[0].as_ptr()
                                && matches(py, value, Some(&pair[1]))
                        })
                }
                Kind::List => {
                    (0..).zip(expected).all(|(index, expected)| {
                        index < ffi::PyList_Size(holder)
                            && matches(py, ffi::PyList_GetItem(holder, index), Some(expected))
                    }) && ffi::PyList_Size(holder) as usize == expected.len()
                }
                Kind::Call => self.holder.bind(py).call0()?.eq(expected.first())?,
            })
        }
    }
}

#[pyclass(frozen, module = "rlrs._core")]
pub struct Guards {
    guards: Vec<Guard>,
    expected: Vec<Py<PyAny>>,
}

type RawGuard = (String, Py<PyAny>, Py<PyAny>, Vec<Py<PyAny>>);

#[pymethods]
impl Guards {
    /// Each guard is its kind, in lower case, and then the other fields of [`Guard`].
    #[new]
    fn new(py: Python, guards: Vec<RawGuard>) -> PyResult<Self> {
        let mut all = Vec::new();
        let guard = |(kind, holder, key, expected): RawGuard| {
            let is_dict = holder.bind(py).is_instance_of::<PyDict>();
            let kind = match kind.as_str() {
                "item" if is_dict => Kind::Item,
                "attribute" => Kind::Attribute,
                "present" => Kind::Present,
                "dict" if is_dict => Kind::Dict,
                "list" if holder.bind(py).is_instance_of::<PyList>() => Kind::List,
                "call" => Kind::Call,
                _ => return Err(PyValueError::new_err(format!("No guard of the kind {kind:?} takes this."))),
            };
            let start = all.len();
            all.extend(expected);
            Ok(Guard { kind, holder, key, expected: start..all.len() })
        };
        let guards = guards.into_iter().map(guard).collect::<PyResult<_>>()?;
        Ok(Self { guards, expected: all })
    }

    /// The number of the first guard that does not hold. One that raises an `Exception` does not.
    fn first_broken(&self, py: Python) -> PyResult<Option<usize>> {
        for (number, guard) in self.guards.iter().enumerate() {
            // A replay leaves none of these objects in cache.
            if let Some(later) = self.guards.get(number + 8) {
                prefetch(later.holder.as_ptr());
                prefetch(later.holder.as_ptr().wrapping_add(2));
            }
            match guard.holds(py, &self.expected[guard.expected.clone()]) {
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
            self.guards.iter().flat_map(|guard| [&guard.holder, &guard.key]).chain(&self.expected);
        objects.try_for_each(|object| visit.call(object))
    }
}
