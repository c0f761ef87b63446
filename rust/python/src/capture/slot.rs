//! The tensors, or NumPy arrays, whose memory a plan's buffers are.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyType};
use rlrs_core::Buffer;
use rlrs_core::row::DType;

use crate::dlpack::{DataType, Exchange, HOST, data_type_of};
use crate::errors::exception;

struct Torch {
    tensor: Py<PyType>,
    exchange: Exchange,
}

fn torch(py: Python<'_>) -> PyResult<&Torch> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    TORCH.get_or_try_init(py, || {
        let tensor = py.import("torch")?.getattr("Tensor")?.cast_into::<PyType>()?;
        let exchange = Exchange::new(&tensor.getattr("__dlpack_c_exchange_api__")?)
            .ok_or_else(|| PyValueError::new_err("This torch has an unknown version of DLPack."))?;
        Ok(Torch { tensor: tensor.unbind(), exchange })
    })
}

fn describe(value: &Bound<PyAny>) -> Option<crate::dlpack::Tensor> {
    let torch = torch(value.py()).ok()?;
    // SAFETY: both are types, and the GIL is held. Unlike `isinstance`, it runs no Python.
    let is_tensor =
        unsafe { pyo3::ffi::PyType_IsSubtype(value.get_type_ptr(), torch.tensor.as_ptr().cast()) };
    if is_tensor == 0 { None } else { torch.exchange.describe(value) }
}

/// Bytes that are equal for two lists of tensors if their dtypes, devices, shapes, strides and need of a gradient
/// are, and the same places hold one tensor twice. None if one is not a dense tensor.
#[pyfunction]
pub fn layouts<'py>(
    py: Python<'py>,
    tensors: Vec<Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    torch(py)?;
    let mut numbers: Vec<i64> = Vec::with_capacity(10 * tensors.len());
    for tensor in &tensors {
        let trained = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        let Some(found) = describe(tensor) else { return Ok(None) };
        let kind = [found.dtype.code.into(), found.dtype.bits.into(), found.device_type, found.device_id];
        numbers.extend(kind.map(i64::from).into_iter().chain([trained.into(), found.ndim.into()]));
        // SAFETY: the tensor is held, and no Python runs.
        let [shape, strides] = unsafe { found.sizes() };
        numbers.extend(
            shape.iter().zip(strides).flat_map(|(&size, &stride)| [size, stride * i64::from(size > 1)]),
        );
    }
    let mut order: Vec<_> = tensors.iter().map(|tensor| tensor.as_ptr()).zip(0..).collect();
    order.sort_unstable();
    numbers.extend({
        let mut twins: Vec<_> =
            order.windows(2).filter(|two| two[0].0 == two[1].0).map(|two| [two[0].1, two[1].1]).collect();
        twins.sort_unstable();
        twins.concat()
    });
    Ok(Some(PyBytes::new(py, &numbers.iter().flat_map(|number| number.to_ne_bytes()).collect::<Vec<u8>>())))
}

/// A buffer, the bytes into it at which the tensor starts, and the tensor's dtype, shape and strides.
pub type RawSlot = (usize, usize, String, Vec<usize>, Vec<usize>);

/// The place of one tensor in a buffer, and the layout that it must have.
pub struct Slot {
    pub buffer: usize,
    pub start: usize,
    /// From its first element to the end of its last.
    pub bytes: usize,
    dtype: DataType,
    descriptor: Option<Py<PyArrayDescr>>,
    /// The shape, and then the strides.
    sizes: Vec<i64>,
}

impl Slot {
    pub fn new(py: Python, (buffer, start, name, shape, strides): RawSlot) -> PyResult<Self> {
        let invalid =
            || PyValueError::new_err(format!("A tape cannot hold {name} {shape:?} at {strides:?}."));
        let dtype = DType::from_name(&name).and_then(data_type_of).ok_or_else(invalid)?;
        let span = shape.iter().zip(&strides).try_fold(1usize, |span, (&size, &stride)| {
            span.checked_add(size.saturating_sub(1).checked_mul(stride)?)
        });
        let bytes = span
            .and_then(|span| span.checked_mul(usize::from(dtype.bits / 8)))
            .filter(|&bytes| {
                bytes.saturating_add(start) < isize::MAX as usize && shape.len() == strides.len()
            })
            .ok_or_else(invalid)?;
        Ok(Self {
            buffer,
            start,
            bytes: if shape.contains(&0) { 0 } else { bytes },
            dtype,
            descriptor: PyArrayDescr::new(py, name.as_str()).ok().map(Bound::unbind),
            sizes: shape.iter().chain(&strides).map(|&size| size as i64).collect(),
        })
    }

    pub fn item_size(&self) -> usize {
        usize::from(self.dtype.bits / 8)
    }

    fn has_sizes(&self, found: impl ExactSizeIterator<Item = (i64, i64)>, unit: i64) -> bool {
        let (shape, strides) = self.sizes.split_at(self.sizes.len() / 2);
        found.len() == shape.len()
            && found.zip(shape.iter().zip(strides)).all(|((size, stride), (&our_size, &our_stride))| {
                size == our_size && (size == 1 || self.bytes == 0 || stride == our_stride * unit)
            })
    }

    /// Where `value` starts, if it has the slot's layout.
    pub fn address(&self, value: &Bound<PyAny>, written: bool) -> Option<*mut u8> {
        let address = if let Ok(array) = value.cast_exact::<PyUntypedArray>() {
            // SAFETY: it is an array.
            let raw = unsafe { &*array.as_array_ptr() };
            let sizes =
                array.shape().iter().zip(array.strides()).map(|(&size, &step)| (size as i64, step as i64));
            let fits = array.dtype().is_equiv_to(self.descriptor.as_ref()?.bind(value.py()))
                && self.has_sizes(sizes, self.item_size() as i64)
                && (!written || raw.fields.flags & NPY_ARRAY_WRITEABLE != 0);
            fits.then_some(raw.fields.data.cast::<u8>())?
        } else {
            let found = describe(value)?;
            // SAFETY: the tensor is held, and no Python runs.
            let [shape, strides] = unsafe { found.sizes() };
            let fits = found.dtype == self.dtype
                && HOST.contains(&found.device_type)
                && self.has_sizes(shape.iter().copied().zip(strides.iter().copied()), 1);
            fits.then(|| found.data.wrapping_add(found.byte_offset as usize))?
        };
        // A tensor whose storage has been freed keeps its offset from null.
        (self.bytes == 0 || (address.addr() >= 1 << 16 && address.addr().is_multiple_of(self.item_size())))
            .then_some(address)
    }

    /// A new tensor or array with the slot's layout, whose memory is not cleared.
    pub fn make<'py>(&self, py: Python<'py>, array: bool) -> PyResult<Bound<'py, PyAny>> {
        let Some(descriptor) = self.descriptor.as_ref().filter(|_| array) else {
            let data = Buffer::new(self.bytes).map_err(exception)?;
            // The spare element gives a tensor without dimensions somewhere to point.
            return torch(py)?.exchange.strided(py, self.dtype, [&self.sizes[..], &[0]].concat(), data);
        };
        let mut shape: Vec<_> =
            self.sizes[..self.sizes.len() / 2].iter().map(|&size| size as isize).collect();
        // SAFETY: NumPy takes the reference to the dtype, and returns a new one or sets an error.
        unsafe {
            let descriptor = descriptor.bind(py).clone().into_dtype_ptr();
            let made =
                numpy::PY_ARRAY_API.PyArray_Empty(py, shape.len() as _, shape.as_mut_ptr(), descriptor, 0);
            Bound::from_owned_ptr_or_err(py, made)
        }
    }
}
