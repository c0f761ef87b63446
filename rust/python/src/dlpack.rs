//! DLPack's C exchange interface: reading and making torch tensors without linking to libtorch, in a tenth
//! of the time that their Python attributes take. Older torch lacks it, and goes through NumPy.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rlrs_core::Buffer;
use rlrs_core::row::{Array, DType};

const MAJOR: u32 = 1;
/// The `DLDeviceType`s of ordinary and of pinned memory.
pub const HOST: [i32; 2] = [1, 3];

/// DLPack's `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// DLPack's `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub data: *mut u8,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

impl Tensor {
    /// Its shape and strides.
    ///
    /// # Safety
    /// The tensor that it describes must be alive, and not resized, while they are used.
    pub unsafe fn sizes(&self) -> [&[i64]; 2] {
        [self.shape, self.strides].map(|numbers| match self.ndim {
            count @ 1.. if !numbers.is_null() => unsafe {
                std::slice::from_raw_parts(numbers, count as usize)
            },
            _ => &[],
        })
    }
}

#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    flags: u64,
    tensor: Tensor,
}

/// A managed tensor with what it points to.
#[repr(C)]
struct Owned {
    managed: Managed,
    sizes: Vec<i64>,
    data: Buffer<'static>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exchange {
    version: [u32; 2],
    _previous: usize,
    _allocate: usize,
    _export: usize,
    import: Option<unsafe extern "C" fn(*mut Managed, *mut *mut pyo3::ffi::PyObject) -> c_int>,
    view: Option<unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Tensor) -> c_int>,
}

/// The types that go this way. A complex tensor may be lazily conjugated, which DLPack does not show.
const TYPES: [(DType, u8); 13] = [
    (DType::F32, 2),
    (DType::Bool, 6),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::F64, 2),
    (DType::I32, 0),
    (DType::F16, 2),
    (DType::BF16, 4),
    (DType::I16, 0),
    (DType::I8, 0),
    (DType::U16, 1),
    (DType::U32, 1),
    (DType::U64, 1),
];

/// None for a type that does not go this way.
pub fn data_type_of(dtype: DType) -> Option<DataType> {
    TYPES.into_iter().find(|&(own, _)| own == dtype).map(data_type)
}

fn data_type((dtype, code): (DType, u8)) -> DataType {
    DataType { code, bits: dtype.size() as u8 * 8, lanes: 1 }
}

/// A CPU tensor's memory, valid while the tensor lives and keeps its size.
pub struct View<'a, 'py> {
    pub tensor: &'a Bound<'py, PyAny>,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub data: *mut u8,
    pub len: usize,
    pub contiguous: bool,
}

unsafe extern "C" fn release(managed: *mut Managed) {
    // SAFETY: it is the first field of the box that `Exchange::tensor` gave away.
    drop(unsafe { Box::from_raw(managed.cast::<Owned>()) });
}

impl Exchange {
    /// From `torch.Tensor.__dlpack_c_exchange_api__`. None if it is not a version that we know.
    pub fn new(capsule: &Bound<PyAny>) -> Option<Self> {
        let pointer = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: every version of the table starts with its version, and it lives as long as the process.
        let table =
            unsafe { (pointer.cast::<u32>().read() == MAJOR).then(|| pointer.cast::<Self>().read())? };
        (table.import.is_some() && table.view.is_some()).then_some(table)
    }

    /// `tensor` must be a `torch.Tensor`. None if it is not dense.
    #[inline]
    pub fn describe(&self, tensor: &Bound<PyAny>) -> Option<Tensor> {
        let mut found = std::mem::MaybeUninit::uninit();
        // SAFETY: the GIL is held, and success means that it is filled in.
        unsafe {
            if self.view?(tensor.as_ptr(), found.as_mut_ptr()) != 0 {
                PyErr::take(tensor.py());
                return None;
            }
            Some(found.assume_init())
        }
    }

    /// `describe`, for a tensor in host memory and of a plain type.
    pub fn view<'a, 'py>(&self, tensor: &'a Bound<'py, PyAny>) -> Option<View<'a, 'py>> {
        let found = self.describe(tensor).filter(|found| HOST.contains(&found.device_type))?;
        let &(dtype, _) = TYPES.iter().find(|&&known| data_type(known) == found.dtype)?;
        // SAFETY: the sizes and strides are the tensor's own `ndim` numbers.
        unsafe {
            let numbers = |pointer: *const i64| match found.ndim {
                0 => Some(&[][..]),
                count => (!pointer.is_null())
                    .then(|| std::slice::from_raw_parts(pointer.cast::<usize>(), count as usize)),
            };
            let (shape, strides) = (numbers(found.shape)?, numbers(found.strides)?);
            let (mut count, mut contiguous) = (1usize, true);
            for (&size, &stride) in shape.iter().zip(strides).rev() {
                contiguous &= size == 1 || stride == count;
                count = count.checked_mul(size)?;
            }
            let (data, len) =
                (found.data.wrapping_add(found.byte_offset as usize), count.checked_mul(dtype.size())?);
            (len == 0 || !found.data.is_null()).then_some(View {
                tensor,
                dtype,
                shape,
                data,
                len,
                contiguous: contiguous || len == 0,
            })
        }
    }

    pub fn makes(dtype: DType) -> bool {
        data_type_of(dtype).is_some()
    }

    /// A tensor that owns the array's memory. `makes` must hold for its type.
    pub fn tensor<'py>(&self, py: Python<'py>, array: Array<'static>) -> PyResult<Bound<'py, PyAny>> {
        let Array { dtype, shape, data } = array;
        let mut sizes = vec![0; 2 * shape.len() + 1];
        let mut stride = 1i64;
        for (dim, &size) in shape.iter().enumerate().rev() {
            (sizes[dim], sizes[shape.len() + dim]) = (size as i64, stride);
            stride = stride.saturating_mul(size.max(1) as i64);
        }
        self.strided(py, data_type_of(dtype).unwrap_or(data_type((dtype, 0))), sizes, data)
    }

    /// A tensor that owns `data`. `sizes` holds its shape and then its strides, which must stay within `data`.
    pub fn strided<'py>(
        &self,
        py: Python<'py>,
        dtype: DataType,
        sizes: Vec<i64>,
        data: Buffer<'static>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let ndim = sizes.len() / 2;
        let tensor = Tensor {
            data: data.as_ptr(),
            device_type: HOST[0],
            device_id: 0,
            ndim: ndim as i32,
            dtype,
            shape: sizes.as_ptr(),
            strides: sizes[ndim..].as_ptr(),
            byte_offset: 0,
        };
        let managed = Managed {
            version: [MAJOR, 0],
            context: std::ptr::null_mut(),
            deleter: release,
            flags: 0,
            tensor,
        };
        let mut made = std::ptr::null_mut();
        // SAFETY: the GIL is held. torch takes the box over, and returns a new reference or sets an error.
        unsafe {
            self.import.map(|import| {
                import(Box::into_raw(Box::new(Owned { managed, sizes, data })).cast(), &mut made)
            });
            Bound::from_owned_ptr_or_err(py, made)
        }
    }
}
