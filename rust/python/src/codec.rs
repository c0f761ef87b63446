//! What the bindings know of Python's types. Common ones are handled here, and the rest by callbacks.

use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use rlrs_core::row::DType;

use crate::dlpack::Exchange;

/// The class `TensorDict`, and the names of the attributes that hold an instance's parts.
pub struct TensorDictLayout {
    pub class: Py<PyType>,
    pub entries: Py<PyString>,
    pub batch_size: Py<PyString>,
    pub names: Py<PyString>,
}

impl TensorDictLayout {
    fn import(py: Python) -> PyResult<Option<Self>> {
        let known: Option<(Py<PyType>, String, String, String)> =
            py.import("rlrs._tensordict")?.getattr("LAYOUT")?.extract()?;
        Ok(known.map(|(class, entries, batch_size, names)| {
            let [entries, batch_size, names] =
                [entries, batch_size, names].map(|name| PyString::intern(py, &name).unbind());
            Self { class, entries, batch_size, names }
        }))
    }
}

#[pyclass(frozen, module = "rlrs._core")]
pub struct Codec {
    pub tensor_type: Py<PyType>,
    /// None where its attributes are not those that we know.
    pub tensordict: Option<TensorDictLayout>,
    pub exchange: Option<Exchange>,
    /// NumPy's type for each `DType`, where it has one.
    pub descriptors: Vec<Option<Py<PyArrayDescr>>>,
    pub describe: Py<PyAny>,
    pub make_array: Py<PyAny>,
    pub make_tensordict: Py<PyAny>,
    pub rebuild: Py<PyAny>,
}

#[pymethods]
impl Codec {
    /// `hooks` is a module with the attributes named here.
    #[new]
    fn new(hooks: &Bound<PyAny>, exchange: &Bound<PyAny>) -> PyResult<Self> {
        let descriptor = |dtype: &DType| {
            // Other packages may register further names with NumPy.
            let own = !matches!(dtype, DType::BF16 | DType::C32) && dtype.size() > 1
                || (*dtype as u8) < DType::F16 as u8;
            PyArrayDescr::new(hooks.py(), dtype.name())
                .ok()
                .filter(|found| own && numpy::PyArrayDescrMethods::itemsize(found) == dtype.size())
        };
        Ok(Self {
            tensor_type: hooks.getattr("TENSOR")?.extract()?,
            tensordict: TensorDictLayout::import(hooks.py())?,
            exchange: Exchange::new(exchange),
            descriptors: DType::ALL.iter().map(|dtype| descriptor(dtype).map(Bound::unbind)).collect(),
            describe: hooks.getattr("describe")?.unbind(),
            make_array: hooks.getattr("make_array")?.unbind(),
            make_tensordict: hooks.getattr("make_tensordict")?.unbind(),
            rebuild: hooks.getattr("rebuild")?.unbind(),
        })
    }
}
