//! From Python objects to the engine's rows, without copying their arrays.

use std::borrow::Cow;

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rlrs_core::row::{BadItem, Container, DType, Flat, Key, Kind, Path};
use rlrs_core::{Destination, afford};

use crate::codec::Codec;
use crate::errors::{NeedsRows, OnDevice, exception};
use crate::owners::{Memory, Owners};
use crate::views::is_in_a_table;

/// The keys that a TensorDict buffer adds to its batches, and does not store.
const OWN_KEYS: [&str; 3] = ["index", "index_generation", "priority_weight"];

/// Why an object cannot be stored, or sampled into.
#[derive(Debug, thiserror::Error)]
enum Reason {
    #[error(transparent)]
    Item(BadItem),
    #[error("it is a view of a table")]
    TableView,
    #[error("it is not a tensor or an array")]
    NoArray,
    #[error("its type, {0}, is not a number type")]
    NoNumber(String),
    /// In the words of the hook `describe`.
    #[error("{0}")]
    Described(String),
}

enum Failure {
    Python(PyErr),
    /// Why, and the keys that lead there, innermost first.
    Refused(Reason, Vec<Key>),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Reason> for Failure {
    fn from(reason: Reason) -> Self {
        Self::Refused(reason, Vec::new())
    }
}

impl From<BadItem> for Failure {
    fn from(item: BadItem) -> Self {
        Reason::Item(item).into()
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

pub struct Flattener<'a, 'py> {
    codec: &'a Codec,
    owners: &'a Owners<'py>,
    flat: Flat<'a>,
    batched: bool,
    /// A list in a batch has one item for each row, if it can. Python decides.
    pub lists_are_rows: bool,
    /// A tensor on a device raises `OnDevice`, so that Python can copy all of them at once.
    pub host_only: bool,
    /// In a destination, leaves must be the objects' own writable memory, which is collected here.
    targets: Option<Vec<Memory<'py>>>,
}

/// `out`, as memory that a batch can be gathered into for as long as `owners` is borrowed.
pub fn destination<'a, 'py>(
    codec: &Codec,
    owners: &'a mut Owners<'py>,
    out: &Bound<'py, PyAny>,
    drop_own_keys: bool,
) -> PyResult<Destination<'a>> {
    let mut flattener = Flattener { targets: Some(Vec::new()), ..Flattener::new(codec, owners) };
    let batch = flattener.flatten(out, 0, drop_own_keys)?.without_data();
    let targets = flattener.targets.unwrap_or_default();
    // SAFETY: they are tensors, or arrays that `describe` found writable.
    let leaves = unsafe { owners.write(targets) }.ok_or_else(|| {
        PyValueError::new_err(
            "Cannot sample into out: two of its entries share memory. Pass an earlier batch, or a clone.",
        )
    })?;
    Ok(Destination::new(batch, leaves))
}

impl<'a, 'py> Flattener<'a, 'py> {
    pub fn new(codec: &'a Codec, owners: &'a Owners<'py>) -> Self {
        let flat = Flat::default();
        Self { codec, owners, flat, batched: false, lists_are_rows: false, host_only: false, targets: None }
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
                Err(PyValueError::new_err(match self.targets {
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
            _ if dtype.is_integer() || bytes.is_empty() => {
                dtype.cast(&bytes, DType::I64).ok().map(Cow::Owned)
            }
            _ => None,
        };
        let wide = wide.ok_or_else(|| {
            PyTypeError::new_err(format!("{name} must be integers, but is {}.", dtype.name()))
        })?;
        Ok(wide.as_chunks().0.iter().map(|&each| i64::from_le_bytes(each)).collect())
    }

    fn leaf(&mut self, kind: Kind, dtype: DType, shape: &[usize], memory: Memory<'py>) -> Outcome {
        let addresses = memory.addresses();
        let bytes = if addresses.is_empty() || !is_in_a_table(addresses.start) {
            Cow::Borrowed(self.owners.read(&memory))
        } else if self.targets.is_some() {
            return Err(Reason::TableView.into());
        } else {
            afford(addresses.len(), 1).map_err(exception)?;
            Cow::Owned(memory.copy())
        };
        if let Some(targets) = &mut self.targets {
            targets.push(memory);
        }
        Ok(self.flat.leaf(kind, dtype, shape, bytes)?)
    }

    /// Something that has no batch dimension to split along.
    fn require_single(&self) -> Outcome {
        match (self.batched, &self.targets) {
            (true, _) => Err(NeedsRows::new_err("").into()),
            (_, Some(_)) => Err(Reason::NoArray.into()),
            _ => Ok(()),
        }
    }

    fn number(&mut self, dtype: DType, bytes: &[u8]) -> Outcome {
        self.require_single()?;
        Ok(self.flat.leaf(Kind::Number, dtype, &[], Cow::Owned(bytes.to_vec()))?)
    }

    fn bytes(&mut self, kind: Kind, memory: Memory<'py>) -> Outcome {
        self.require_single()?;
        self.leaf(kind, DType::U8, &[memory.addresses().len()], memory)
    }

    fn tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Result<bool, Failure> {
        let (py, exchange) = (tensor.py(), self.codec.exchange);
        let Some(view) = exchange.and_then(|exchange| exchange.view(tensor)) else { return Ok(false) };
        let Some(memory) = Memory::of_tensor(&view) else {
            return match self.targets {
                Some(_) => Ok(false),
                None => self.tensor(&tensor.call_method0(intern!(py, "contiguous"))?),
            };
        };
        // The imaginary part of a conjugate is negated lazily, and with one element it is contiguous too.
        let float = matches!(view.dtype, DType::F16 | DType::F32 | DType::F64);
        if float
            && view.len == view.dtype.size()
            && tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        {
            return Ok(false);
        }
        self.leaf(Kind::Tensor, view.dtype, view.shape, memory).map(|()| true)
    }

    fn array(&mut self, array: &Bound<'py, PyUntypedArray>) -> Result<bool, Failure> {
        let descriptor = array.dtype();
        let same = |known: &Option<Py<_>>| known.as_ref().is_some_and(|known| known.is(&descriptor));
        let Some(index) = self.codec.descriptors.iter().position(same) else { return Ok(false) };
        let Some(memory) = Memory::of_array(array).filter(|_| self.targets.is_none()) else {
            return Ok(false);
        };
        self.leaf(Kind::Array, DType::ALL[index], array.shape(), memory).map(|()| true)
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
        let class = object.get_type_ptr().cast();
        if class == self.codec.tensor_type.as_ptr() {
            if self.tensor(object)? {
                return Ok(());
            }
        } else if let Some(known) =
            self.codec.tensordict.as_ref().filter(|known| known.class.as_ptr() == class)
        {
            let (batch_size, entries) = (object.getattr(&known.batch_size)?, object.getattr(&known.entries)?);
            let names = || object.getattr(&known.names);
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
            if let Some(memory) = Memory::of_text(text) {
                return self.bytes(Kind::Text, memory);
            }
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return self.bytes(Kind::Bytes, Memory::of_bytes(bytes));
        } else if object.is_none() {
            return Ok(self.flat.none()?);
        }
        self.described(object, drop_own_keys)
    }

    /// Asks Python what an uncommon object is made of.
    fn described(&mut self, object: &Bound<'py, PyAny>, drop_own_keys: bool) -> Outcome {
        let py = object.py();
        if self.host_only
            && object.is_instance(self.codec.tensor_type.bind(py))?
            && !object.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        {
            return Err(OnDevice::new_err("").into());
        }
        let described = self.codec.describe.bind(py).call1((object, self.batched, self.targets.is_some()))?;
        let (form, detail, content): (String, Bound<PyAny>, Bound<PyAny>) = described.extract()?;
        match &form[..] {
            "tensor" | "array" | "scalar" => {
                let kind = [Kind::Tensor, Kind::Array, Kind::Scalar]
                    [usize::from(form != "tensor") + usize::from(form == "scalar")];
                let (name, shape): (String, Vec<usize>) = detail.extract()?;
                let array = content.cast::<PyUntypedArray>().map_err(PyErr::from)?;
                match DType::from_name(&name).zip(Memory::of_array(array)) {
                    Some((dtype, memory)) => self.leaf(kind, dtype, &shape, memory),
                    None => Err(Reason::NoNumber(name).into()),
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
                self.bytes(kind, Memory::of_bytes(content.cast().map_err(PyErr::from)?))
            }
            "rows" => Err(NeedsRows::new_err("").into()),
            _ => Err(Reason::Described(detail.extract()?).into()),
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
