//! From the engine's values to Python objects, which take over their memory.

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyDict, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use rlrs_core::row::{Array, Container, DType, Key, Kind, Number, Value};

use crate::codec::Codec;
use crate::dlpack::Exchange;

pub struct Builder<'a, 'py> {
    pub py: Python<'py>,
    pub codec: &'a Codec,
    /// Batches come as NumPy arrays.
    pub numpy: bool,
    pub allow_pickle: bool,
    /// The device that TensorDicts say they are on.
    pub device: &'a Py<PyAny>,
}

/// An array over `data`, which `base` keeps alive.
///
/// # Safety
/// `data` must cover `shape`, for as long as `base` lives.
pub unsafe fn ndarray<'py>(
    descriptor: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    data: *mut u8,
    base: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = base.py();
    // SAFETY: both calls take over the references that they are given. NumPy only reads the sizes.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as _,
            shape.as_ptr() as *mut _,
            std::ptr::null_mut(),
            data.cast(),
            npyffi::NPY_ARRAY_WRITEABLE,
            std::ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

impl<'py> Builder<'_, 'py> {
    /// A tensor, or with `numpy` an array.
    pub fn array(&self, array: Array<'static>, numpy: bool) -> PyResult<Bound<'py, PyAny>> {
        if let Some(exchange) = self.codec.exchange.filter(|_| !numpy && Exchange::makes(array.dtype)) {
            return exchange.tensor(self.py, array);
        }
        let len = array.bytes().len();
        let Array { dtype, shape, data } = array;
        let (address, base) =
            (data.as_ptr(), PyCapsule::new_with_value(self.py, data, c"rlrs.batch")?.into_any());
        // SAFETY: the capsule owns the array's bytes.
        match self.codec.descriptors[dtype as usize].as_ref().filter(|_| numpy) {
            Some(descriptor) => unsafe { ndarray(descriptor.bind(self.py).clone(), &shape, address, base) },
            None => {
                let bytes = unsafe { ndarray(numpy::dtype::<u8>(self.py), &[len], address, base)? };
                self.codec.make_array.bind(self.py).call1((bytes, dtype.name(), shape, numpy))
            }
        }
    }

    pub fn batch(&self, array: Array<'static>) -> PyResult<Bound<'py, PyAny>> {
        self.array(array, self.numpy)
    }

    fn rebuild(
        &self,
        name: &str,
        content: Bound<'py, PyAny>,
        around: Option<&[usize]>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.codec.rebuild.bind(self.py).call1((
            name,
            content,
            around.map(<[usize]>::to_vec),
            self.allow_pickle,
        ))
    }

    fn leaf(&self, kind: Kind, array: Array<'static>, in_tensordict: bool) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        match kind {
            Kind::Batch | Kind::Tensor => self.array(array, self.numpy),
            Kind::Array => self.array(array, self.numpy || !in_tensordict),
            Kind::Scalar => self.array(array, true)?.get_item(PyTuple::empty(py)),
            Kind::Number => match array.dtype.decode(array.bytes()) {
                Some(Number::Int(flag)) if array.dtype == DType::Bool => (flag != 0).into_bound_py_any(py),
                Some(Number::Int(number)) => (number as i64).into_bound_py_any(py),
                other => other.and_then(Number::real).into_bound_py_any(py),
            },
            Kind::Text => match std::str::from_utf8(array.bytes()) {
                Ok(text) => Ok(PyString::new(py, text).into_any()),
                Err(_) => PyBytes::new(py, array.bytes())
                    .call_method1(intern!(py, "decode"), ("utf-8", "surrogatepass")),
            },
            Kind::Bytes => Ok(PyBytes::new(py, array.bytes()).into_any()),
            Kind::Pickle => self.rebuild("pickle", PyBytes::new(py, array.bytes()).into_any(), None),
        }
    }

    /// `around` is the batch size of the TensorDict that the value goes into, if it does.
    pub fn value(&self, value: Value<'static>, around: Option<&[usize]>) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        let list = |values: &mut dyn Iterator<Item = Value<'static>>| {
            values.map(|value| self.value(value, None)).collect::<PyResult<Vec<_>>>()
        };
        match value {
            Value::None if around.is_none() || self.numpy => Ok(py.None().into_bound(py)),
            Value::None => self.rebuild("non_tensor", py.None().into_bound(py), around),
            Value::Leaf(kind, array) => self.leaf(kind, array, around.is_some()),
            Value::Jagged { values, offsets } => {
                let parts = (self.batch(values)?, self.batch(offsets)?).into_bound_py_any(py)?;
                if self.numpy { Ok(parts) } else { self.rebuild("jagged", parts, None) }
            }
            Value::Named(name, inner) => self.rebuild(&name, self.value(*inner, None)?, around),
            Value::Rows(rows) => {
                let rows = PyList::new(py, list(&mut rows.into_iter())?)?.into_any();
                if around.is_some() { self.rebuild("rows", rows, around) } else { Ok(rows) }
            }
            Value::Branch { container: Container::List, entries, .. } => {
                Ok(PyList::new(py, list(&mut entries.into_iter().map(|(_, value)| value))?)?.into_any())
            }
            Value::Branch { container: Container::Tuple, entries, .. } => {
                Ok(PyTuple::new(py, list(&mut entries.into_iter().map(|(_, value)| value))?)?.into_any())
            }
            Value::Branch { container, batch_size, names, entries } => {
                // A TensorDict cannot hold NumPy arrays, so it becomes a dict.
                let tensordict = container == Container::TensorDict && !self.numpy;
                let dict = PyDict::new(py);
                for (key, value) in entries {
                    let value = self.value(value, tensordict.then_some(&batch_size))?;
                    match key {
                        Key::Text(text) => dict.set_item(&*text, value)?,
                        Key::Integer(number) => dict.set_item(number, value)?,
                    }
                }
                if !tensordict {
                    return Ok(dict.into_any());
                }
                let (make, sizes) = (self.codec.make_tensordict.bind(py), PyTuple::new(py, &batch_size)?);
                let Some(own) = names else { return make.call1((dict, sizes, self.device)) };
                let mut names = vec![None; batch_size.len().saturating_sub(own.len())];
                names.extend(own.iter().map(Option::as_deref));
                make.call1((dict, sizes, self.device, names))
            }
        }
    }
}
