//! From Python objects to the engine's rows, without copying their arrays.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rlrs_core::afford;
use rlrs_core::row::{Container, DType, Flat, Key, Kind, Path};

use crate::codec::Codec;
use crate::errors::{NeedsRows, exception};
use crate::views::is_in_a_table;

/// The keys that a TensorDict buffer adds to its batches, and does not store.
const OWN_KEYS: [&str; 3] = ["index", "index_generation", "priority_weight"];

enum Failure {
    Python(PyErr),
    /// Why, and the keys that lead there, innermost first.
    Refused(String, Vec<Key>),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<rlrs_core::Error> for Failure {
    fn from(error: rlrs_core::Error) -> Self {
        Self::Refused(error.to_string(), Vec::new())
    }
}

impl Failure {
    fn under(mut self, key: Key) -> Self {
        if let Self::Refused(_, keys) = &mut self {
            keys.push(key);
        }
        self
    }
}

type Outcome = Result<(), Failure>;

/// Keeps alive the objects that `Flat`s point into. None is let go while it is borrowed.
pub struct Owners<'py>(RefCell<Vec<Bound<'py, PyAny>>>);

impl Owners<'_> {
    pub fn new() -> Self {
        Self(RefCell::new(Vec::with_capacity(16)))
    }
}

pub struct Flattener<'a, 'py> {
    codec: &'a Codec,
    owners: &'a Owners<'py>,
    flat: Flat<'a>,
    batched: bool,
    /// A list in a batch has one item for each row, if it can. Python decides.
    pub lists_are_rows: bool,
    /// Leaves must be the objects' own writable memory, whose addresses are collected here.
    addresses: Option<Vec<Range<usize>>>,
}

impl<'a, 'py> Flattener<'a, 'py> {
    pub fn new(codec: &'a Codec, owners: &'a Owners<'py>) -> Self {
        Self { codec, owners, flat: Flat::default(), batched: false, lists_are_rows: false, addresses: None }
    }

    /// The description of `out`, and the addresses of its leaves: writable, apart from each other, and alive
    /// as long as the owners.
    pub fn destination(
        mut self,
        out: &Bound<'py, PyAny>,
        drop_own_keys: bool,
    ) -> PyResult<(Flat<'a>, Vec<usize>)> {
        self.addresses = Some(Vec::new());
        let flat = self.flatten(out, 0, drop_own_keys)?.without_data();
        let mut leaves = self.addresses.unwrap_or_default();
        let starts = leaves.iter().map(|leaf| leaf.start).collect();
        leaves.retain(|leaf| !leaf.is_empty());
        leaves.sort_unstable_by_key(|leaf| leaf.start);
        if leaves.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(PyValueError::new_err(
                "Cannot sample into out: two of its entries share memory. Pass an earlier batch, or a clone.",
            ));
        }
        Ok((flat, starts))
    }

    /// `object` as rows along its first `batch_dims` dimensions, or as one row.
    pub fn flatten(
        &mut self,
        object: &Bound<'py, PyAny>,
        batch_dims: usize,
        drop_own_keys: bool,
    ) -> PyResult<Flat<'a>> {
        (self.flat, self.batched) = (Flat::new(batch_dims), batch_dims > 0);
        match self.visit(object, drop_own_keys) {
            Ok(()) if self.batched && self.flat.batch().is_empty() => Err(NeedsRows::new_err("")),
            Ok(()) => Ok(std::mem::take(&mut self.flat)),
            Err(Failure::Python(error)) => Err(error),
            Err(Failure::Refused(why, keys)) => {
                let path = Path(keys.into_iter().rev().take(8).collect());
                Err(PyValueError::new_err(match self.addresses {
                    Some(_) => format!("Cannot sample into {path} of out: {why}."),
                    None => format!("Cannot store {path}: {why}. Nothing was written."),
                }))
            }
        }
    }

    /// One priority for all of `rows` rows, or any number for each along the leading dimensions.
    pub fn priorities(&mut self, object: &Bound<'py, PyAny>, rows: usize) -> PyResult<Vec<f64>> {
        let flat = self.flatten(object, 0, false)?;
        let mut count = 1;
        let by_row = rows <= 1
            || flat.dims().iter().any(|&size| {
                count *= size as usize;
                count == rows
            });
        if !by_row && count != 1 {
            let message =
                format!("Got priorities of shape {:?} for {rows} rows. Nothing was changed.", flat.dims());
            return Err(PyValueError::new_err(message));
        }
        let (dtype, bytes) = numbers(flat, "priority")?;
        dtype
            .reals(&bytes)
            .ok_or_else(|| PyTypeError::new_err(format!("priority must be real, but is {}.", dtype.name())))
    }

    pub fn integers(&mut self, object: &Bound<'py, PyAny>, name: &str) -> PyResult<Vec<i64>> {
        let (dtype, bytes) = numbers(self.flatten(object, 0, false)?, name)?;
        let wide = match dtype {
            DType::I64 => Some(bytes),
            _ if dtype.name().contains("int") || bytes.is_empty() => {
                dtype.cast(&bytes, DType::I64).ok().map(Cow::Owned)
            }
            _ => None,
        };
        let wide = wide.ok_or_else(|| {
            PyTypeError::new_err(format!("{name} must be integers, but is {}.", dtype.name()))
        })?;
        Ok(wide.as_chunks().0.iter().map(|&each| i64::from_le_bytes(each)).collect())
    }

    fn borrowed(
        &mut self,
        owner: &Bound<'py, PyAny>,
        kind: Kind,
        dtype: DType,
        shape: &[usize],
        (data, len): (*const u8, usize),
    ) -> Outcome {
        self.owners.0.borrow_mut().push(owner.clone());
        self.addresses.iter_mut().for_each(|addresses| addresses.push(data.addr()..data.addr() + len));
        if len > 0 && is_in_a_table(data) {
            if self.addresses.is_some() {
                return Err(Failure::Refused("it is a view of a table".into(), Vec::new()));
            }
            afford(len, 1).map_err(exception)?;
            let mut copy = vec![0; len];
            // SAFETY: `owner` has these bytes. Like the engine's own copies, this may race with a writer.
            unsafe { data.copy_to_nonoverlapping(copy.as_mut_ptr(), len) };
            return Ok(self.flat.leaf(kind, dtype, shape, Cow::Owned(copy))?);
        }
        // SAFETY: `owner` has these bytes, and the owners keep it for `'a`.
        let bytes = if len == 0 { &[][..] } else { unsafe { std::slice::from_raw_parts(data, len) } };
        Ok(self.flat.leaf(kind, dtype, shape, Cow::Borrowed(bytes))?)
    }

    /// Something that has no batch dimension to split along.
    fn require_single(&self) -> Outcome {
        match (self.batched, &self.addresses) {
            (true, _) => Err(NeedsRows::new_err("").into()),
            (_, Some(_)) => Err(Failure::Refused("it is not a tensor or an array".into(), Vec::new())),
            _ => Ok(()),
        }
    }

    fn number(&mut self, dtype: DType, bytes: &[u8]) -> Outcome {
        self.require_single()?;
        Ok(self.flat.leaf(Kind::Number, dtype, &[], Cow::Owned(bytes.to_vec()))?)
    }

    fn bytes(&mut self, owner: &Bound<'py, PyAny>, kind: Kind, bytes: &[u8]) -> Outcome {
        self.require_single()?;
        self.borrowed(owner, kind, DType::U8, &[bytes.len()], (bytes.as_ptr(), bytes.len()))
    }

    fn tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Result<bool, Failure> {
        let (py, exchange) = (tensor.py(), self.codec.exchange);
        let Some(view) = exchange.and_then(|exchange| exchange.view(tensor)) else { return Ok(false) };
        if !view.contiguous {
            return match self.addresses {
                Some(_) => Ok(false),
                None => self.tensor(&tensor.call_method0(intern!(py, "contiguous"))?),
            };
        }
        // The imaginary part of a conjugate is negated lazily, and with one element it is contiguous too.
        let float = matches!(view.dtype, DType::F16 | DType::F32 | DType::F64);
        if float
            && view.len == view.dtype.size()
            && tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        {
            return Ok(false);
        }
        self.borrowed(tensor, Kind::Tensor, view.dtype, view.shape, (view.data, view.len)).map(|()| true)
    }

    fn array(&mut self, array: &Bound<'py, PyUntypedArray>) -> Result<bool, Failure> {
        let descriptor = array.dtype();
        let same = |known: &Option<Py<_>>| known.as_ref().is_some_and(|known| known.is(&descriptor));
        let Some(index) = self.codec.descriptors.iter().position(same) else { return Ok(false) };
        if !array.is_c_contiguous() || self.addresses.is_some() {
            return Ok(false);
        }
        self.borrowed(array, Kind::Array, DType::ALL[index], array.shape(), memory(array)).map(|()| true)
    }

    fn sequence(&mut self, container: Container, items: impl Iterator<Item = Bound<'py, PyAny>>) -> Outcome {
        self.flat.open(container, &[])?;
        for (position, item) in items.enumerate() {
            self.visit(&item, false).map_err(|failure| failure.under(Key::Integer(position as i64)))?;
        }
        self.flat.close();
        Ok(())
    }

    /// Fills and closes the dict or TensorDict just opened.
    fn entries(&mut self, dict: &Bound<'py, PyDict>, drop_own_keys: bool) -> Outcome {
        for (key, value) in dict {
            if let Ok(text) = key.cast::<PyString>() {
                let text = text.to_str()?;
                if !(drop_own_keys && OWN_KEYS.contains(&text)) {
                    self.flat.text_key(text)?;
                    self.visit(&value, false).map_err(|failure| failure.under(Key::Text(text.into())))?;
                }
            } else {
                let number = key.extract()?;
                self.flat.integer_key(number);
                self.visit(&value, false).map_err(|failure| failure.under(Key::Integer(number)))?;
            }
        }
        self.flat.close();
        Ok(())
    }

    fn tensordict(
        &mut self,
        batch_size: &Bound<'py, PyAny>,
        names: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
        entries: &Bound<'py, PyAny>,
        drop_own_keys: bool,
    ) -> Outcome {
        let sizes: Vec<usize> = match batch_size.cast::<PyTuple>() {
            Ok(tuple) => tuple.iter().map(|size| size.extract()).collect::<PyResult<_>>()?,
            Err(_) => batch_size.extract()?,
        };
        self.flat.open(Container::TensorDict, &sizes)?;
        if self.flat.has_own_dims(sizes.len()) {
            self.flat.name_dims(&names()?.extract::<Option<Vec<_>>>()?.unwrap_or_default())?;
        }
        self.entries(entries.cast().map_err(PyErr::from)?, drop_own_keys)
    }

    fn visit(&mut self, object: &Bound<'py, PyAny>, drop_own_keys: bool) -> Outcome {
        let (py, class) = (object.py(), object.get_type_ptr().cast());
        if class == self.codec.tensor_type.as_ptr() {
            if self.tensor(object)? {
                return Ok(());
            }
        } else if self.codec.tensordict_type.as_ref().is_some_and(|known| known.as_ptr() == class) {
            let (batch_size, entries) =
                (object.getattr(intern!(py, "_batch_size"))?, object.getattr(intern!(py, "_tensordict"))?);
            let names = || object.getattr(intern!(py, "_td_dim_names"));
            return self.tensordict(&batch_size, names, &entries, drop_own_keys);
        } else if let Ok(array) = object.cast_exact::<PyUntypedArray>() {
            if self.array(array)? {
                return Ok(());
            }
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            if dict.iter().all(|(key, _)| is_plain_key(&key)) {
                self.flat.open(Container::Dict, &[])?;
                return self.entries(dict, drop_own_keys);
            }
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            return self.number(DType::F64, &number.value().to_le_bytes());
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            return self.number(DType::Bool, &[flag.is_true().into()]);
        } else if object.is_exact_instance_of::<PyInt>() {
            if let Ok(number) = object.extract::<i64>() {
                return self.number(DType::I64, &number.to_le_bytes());
            }
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            return self.sequence(Container::Tuple, tuple.iter());
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            if self.batched && self.lists_are_rows {
                return Err(NeedsRows::new_err("").into());
            }
            return self.sequence(Container::List, list.iter());
        } else if let Ok(text) = object.cast_exact::<PyString>() {
            if let Ok(text) = text.to_str() {
                return self.bytes(object, Kind::Text, text.as_bytes());
            }
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return self.bytes(object, Kind::Bytes, bytes.as_bytes());
        } else if object.is_none() {
            return Ok(self.flat.none()?);
        }
        self.described(object, drop_own_keys)
    }

    /// Asks Python what an uncommon object is made of.
    fn described(&mut self, object: &Bound<'py, PyAny>, drop_own_keys: bool) -> Outcome {
        let described =
            self.codec.describe.bind(object.py()).call1((object, self.batched, self.addresses.is_some()))?;
        let (form, detail, content): (String, Bound<PyAny>, Bound<PyAny>) = described.extract()?;
        match &form[..] {
            "tensor" | "array" | "scalar" => {
                let kind = [Kind::Tensor, Kind::Array, Kind::Scalar]
                    [usize::from(form != "tensor") + usize::from(form == "scalar")];
                let (name, shape): (String, Vec<usize>) = detail.extract()?;
                let array = content.cast::<PyUntypedArray>().map_err(PyErr::from)?;
                match DType::from_name(&name).filter(|_| array.is_c_contiguous()) {
                    Some(dtype) => self.borrowed(array, kind, dtype, &shape, memory(array)),
                    None => {
                        Err(Failure::Refused(format!("its type, {name}, is not a number type"), Vec::new()))
                    }
                }
            }
            "tensordict" => self.tensordict(&detail, || object.getattr("names"), &content, drop_own_keys),
            "class" | "object" => {
                if form == "object" {
                    self.require_single()?;
                }
                self.flat.wrap(&detail.extract::<String>()?, form == "class")?;
                self.visit(&content, false)?;
                self.flat.unwrap();
                Ok(())
            }
            "text" | "pickle" => {
                let kind = if form == "text" { Kind::Text } else { Kind::Pickle };
                self.bytes(&content, kind, content.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes())
            }
            "rows" => Err(NeedsRows::new_err("").into()),
            _ => Err(Failure::Refused(detail.extract()?, Vec::new())),
        }
    }
}

/// All the elements of a tensor, array or number, and their type.
fn numbers<'a>(flat: Flat<'a>, name: &str) -> PyResult<(DType, Cow<'a, [u8]>)> {
    let (dtype, bytes) = flat
        .into_array()
        .ok_or_else(|| PyTypeError::new_err(format!("{name} must be a tensor, an array or a number.")))?;
    // They are about to be widened.
    afford(bytes.len() / dtype.size(), 16).map_err(exception)?;
    Ok((dtype, bytes))
}

fn is_plain_key(key: &Bound<PyAny>) -> bool {
    match key.cast_exact::<PyString>() {
        Ok(text) => text.to_str().is_ok(),
        Err(_) => key.is_exact_instance_of::<PyInt>() && key.extract::<i64>().is_ok(),
    }
}

fn memory(array: &Bound<PyUntypedArray>) -> (*const u8, usize) {
    // SAFETY: it is an array, and the GIL is held.
    (
        unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.cast(),
        array.len() * array.dtype().itemsize(),
    )
}
