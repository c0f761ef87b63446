//! `estimate`: checks torch tensors and hands their memory to the return scans.
//!
//! On a short trajectory the checks are most of the call. So they are here, and they read each tensor's
//! DLPack description, which costs a third as much as asking Python for its attributes.

use std::ptr::NonNull;
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyFloat, PyInt, PyTuple};
use rlrs_core::returns::{self, Estimator, Factor, Inputs, Real, Shape};

use crate::dlpack::{DataType, Exchange, HOST, Tensor};

/// Below this many elements the scan is over sooner than another thread could use the interpreter.
const ELEMENTS_TO_DETACH: usize = 1 << 15;

type Object<'py> = Bound<'py, PyAny>;

/// Gamma, trace, rho_max, reward, done, terminated, value, next value, log pi and log mu.
type Operands<'py> = [Object<'py>; 10];

/// A type that is valid for any bits, and the tensors that hold it.
trait Element {
    const TYPE: DataType;
}
impl Element for f32 {
    const TYPE: DataType = DataType { code: 2, bits: 32, lanes: 1 };
}
impl Element for f64 {
    const TYPE: DataType = DataType { code: 2, bits: 64, lanes: 1 };
}
/// The bytes of a bool tensor, which need not be 0 or 1.
impl Element for u8 {
    const TYPE: DataType = DataType { code: 6, bits: 8, lanes: 1 };
}

/// A CPU tensor's description. Its shape and strides belong to the tensor, or to the capsule.
struct View<'py> {
    raw: Tensor,
    _owner: Object<'py>,
}

impl View<'_> {
    fn dimensions(&self, start: *const i64) -> &[i64] {
        // SAFETY: `start` is the shape or the strides, each of `ndim` entries, and `_owner` keeps them.
        if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, self.raw.ndim as usize) } }
    }

    fn shape(&self) -> &[i64] {
        self.dimensions(self.raw.shape)
    }

    /// The first element, if the tensor is contiguous and holds `T`. Null strides mean contiguous.
    fn start<T: Element>(&self) -> Option<NonNull<T>> {
        let mut expected = 1i64;
        for (&size, &stride) in self.shape().iter().zip(self.dimensions(self.raw.strides)).rev() {
            if size != 1 && stride != expected {
                return None;
            }
            expected = expected.checked_mul(size)?;
        }
        let start = NonNull::new(self.raw.data)?.as_ptr().wrapping_add(self.raw.byte_offset as usize);
        NonNull::new(start.cast::<T>()).filter(|start| self.raw.dtype == T::TYPE && start.is_aligned())
    }

    /// `[rows, steps, width]` around the dimension `time_dim`, or all rows if there is none.
    fn layout(&self, time_dim: Option<isize>) -> Option<Shape> {
        let rank = self.shape().len();
        let time = match time_dim {
            None => rank,
            Some(dim) if dim < 0 => rank.checked_add_signed(dim)?,
            Some(dim) => Some(dim.unsigned_abs()).filter(|&dim| dim < rank)?,
        };
        let mut sizes = [1usize; 3];
        for (dim, &size) in self.shape().iter().enumerate() {
            let part = &mut sizes[usize::from(dim >= time) + usize::from(dim > time)];
            *part = part.checked_mul(size.try_into().ok()?)?;
        }
        let [rows, steps, width] = sizes;
        Some(Shape { rows, steps, width })
    }
}

struct Torch {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    empty_like: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    get_num_threads: Py<PyAny>,
    /// Older releases of torch lack this, and describe a tensor by `to_dlpack`, which allocates.
    exchange: Option<Exchange>,
    to_dlpack: Py<PyAny>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let get = |name| torch.getattr(name).map(Bound::unbind);
            Ok(Self {
                tensor: get("Tensor")?,
                parameter: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
                empty_like: get("empty_like")?,
                is_grad_enabled: get("is_grad_enabled")?,
                get_num_threads: get("get_num_threads")?,
                exchange: torch
                    .getattr("Tensor")?
                    .getattr("__dlpack_c_exchange_api__")
                    .ok()
                    .as_ref()
                    .and_then(Exchange::new),
                to_dlpack: py.import("torch.utils.dlpack")?.getattr("to_dlpack")?.unbind(),
            })
        })
    }

    /// `None` for anything but a dense CPU tensor. A subclass may mean anything by its memory.
    fn view<'py>(&self, tensor: &Object<'py>) -> Option<View<'py>> {
        let (py, class) = (tensor.py(), tensor.get_type_ptr().cast());
        if class != self.tensor.as_ptr() && class != self.parameter.as_ptr() {
            return None;
        }
        let view = if let Some(exchange) = &self.exchange {
            View { raw: exchange.describe(tensor)?, _owner: tensor.clone() }
        } else {
            let capsule = self.to_dlpack.bind(py).call1((tensor,)).ok()?.cast_into::<PyCapsule>().ok()?;
            let managed = capsule.pointer_checked(Some(c"dltensor")).ok()?;
            // SAFETY: a capsule of this name holds a `DLManagedTensor`, which starts with a `DLTensor`.
            View { raw: unsafe { managed.cast().read() }, _owner: capsule.into_any() }
        };
        HOST.contains(&view.raw.device_type).then_some(view)
    }
}

fn is_false(answer: PyResult<Object<'_>>) -> bool {
    answer.and_then(|answer| answer.is_truthy()).is_ok_and(|answer| !answer)
}

/// What every tensor of one call must be like. Its methods give `None` for one that is not.
struct Expected<'py> {
    torch: &'static Torch,
    reward: View<'py>,
    len: usize,
    grad_enabled: bool,
}

impl<'py> Expected<'py> {
    /// The start of `len` elements.
    fn start<T: Element>(&self, tensor: &Object<'py>) -> Option<NonNull<T>> {
        self.torch.view(tensor).filter(|view| view.shape() == self.reward.shape())?.start()
    }

    fn elements<'a, T: Element>(&self, tensor: &'a Object<'py>) -> Option<&'a [T]> {
        // SAFETY: the tensor has `len` contiguous elements of `T`, and the borrow keeps it alive. As with
        // any torch operator, the caller must not write to it or resize it from another thread meanwhile.
        self.start(tensor).map(|start| unsafe { slice::from_raw_parts(start.as_ptr(), self.len) })
    }

    /// Whether the tensor's memory is all that there is to it: no gradient is due, and no lazy negation.
    fn is_plain(&self, tensor: &Object<'py>) -> bool {
        let py = tensor.py();
        (!self.grad_enabled || is_false(tensor.getattr(intern!(py, "requires_grad"))))
            && is_false(tensor.call_method0(intern!(py, "is_neg")))
    }

    fn reals<'a, T: Element>(&self, tensor: &'a Object<'py>) -> Option<&'a [T]> {
        self.elements(tensor).filter(|_| self.is_plain(tensor))
    }

    fn optional<'a, T: Element>(&self, tensor: &'a Object<'py>) -> Option<Option<&'a [T]>> {
        if tensor.is_none() { Some(None) } else { self.reals(tensor).map(Some) }
    }

    fn factor<'a, T: Real + Element>(&self, factor: &'a Object<'py>) -> Option<Factor<'a, T>> {
        if factor.is_instance_of::<PyFloat>() || factor.is_instance_of::<PyInt>() {
            return Some(Factor::All(T::from_f64(factor.extract().ok()?)));
        }
        let view = self.torch.view(factor)?;
        if !view.shape().is_empty() {
            return self.reals(factor).map(Factor::Each);
        }
        // SAFETY: a tensor of no dimensions has one element.
        let number = unsafe {
            view.start::<f32>()
                .map(|one| one.read().into())
                .or_else(|| view.start::<f64>().map(|one| one.read()))
        };
        self.is_plain(factor).then_some(Factor::All(T::from_f64(number?)))
    }

    fn inputs<'a, T: Real + Element>(&self, operands: &'a Operands<'py>) -> Option<Inputs<'a, T>> {
        let [gamma, trace, rho_max, reward, done, terminated, value, next_value, log_pi, log_mu] = operands;
        Some(Inputs {
            reward: self.reals(reward)?,
            done: self.elements(done)?,
            terminated: self.elements(terminated)?,
            value: self.optional(value)?,
            next_value: self.optional(next_value)?,
            log_pi: self.optional(log_pi)?,
            log_mu: self.optional(log_mu)?,
            gamma: self.factor(gamma)?,
            trace: self.factor(trace)?,
            rho_max: self.factor(rho_max)?,
        })
    }

    fn run<T: Real + Element>(
        &self,
        estimator: Estimator,
        shape: Shape,
        operands: &Operands<'py>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let (py, reward) = (operands[3].py(), &operands[3]);
        let Some(inputs) = self.inputs::<T>(operands) else { return Ok(None) };
        let new = || self.torch.empty_like.bind(py).call1((reward,));
        let tensors = if estimator.has_target() {
            PyTuple::new(py, [new()?, new()?])?
        } else {
            PyTuple::new(py, [new()?])?
        };
        let mut outputs: [&mut [T]; 2] = Default::default();
        for (output, tensor) in outputs.iter_mut().zip(&tensors) {
            let Some(start) = self.start(&tensor) else { return Ok(None) };
            // SAFETY: a new tensor of `len` elements, which `tensors` keeps and no one else has seen.
            *output = unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len) };
        }
        let threads = match returns::useful_threads(self.len) {
            1 => 1,
            _ => self.torch.get_num_threads.bind(py).call0()?.extract()?,
        };
        let [out, target] = outputs;
        let mut scan = || returns::estimate(estimator, shape, &inputs, out, target, threads);
        let outcome = if self.len < ELEMENTS_TO_DETACH { scan() } else { py.detach(scan) };
        // The scan refuses a call that lacks an array; the caller knows that argument's public name.
        Ok(outcome.ok().map(|()| tensors))
    }
}

/// The estimator's outputs, or `None` unless the tensors are plain, contiguous, on the CPU, not empty, alike
/// in shape and dtype, and in no need of a gradient. The caller then converts them, or says what is wrong.
#[pyfunction]
#[pyo3(signature = (kind, time_dim, operands, /))]
pub fn estimate<'py>(
    py: Python<'py>,
    kind: &str,
    time_dim: isize,
    operands: Operands<'py>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let estimator = match kind {
        "gae" => Estimator::Gae,
        "td0" => Estimator::Td0,
        "td_lambda" => Estimator::TdLambda,
        "vtrace" => Estimator::VTrace,
        "reward_to_go" => Estimator::RewardToGo,
        _ => return Err(PyValueError::new_err(format!("There is no estimator called {kind:?}."))),
    };
    let torch = Torch::get(py)?;
    let Some(reward) = torch.view(&operands[3]) else { return Ok(None) };
    let Some(layout) = reward.layout((estimator != Estimator::Td0).then_some(time_dim)) else {
        return Ok(None);
    };
    let len = layout.rows.saturating_mul(layout.steps).saturating_mul(layout.width);
    let grad_enabled = torch.is_grad_enabled.bind(py).call0()?.is_truthy()?;
    let expected = Expected { torch, reward, len, grad_enabled };
    if expected.reward.raw.dtype == f64::TYPE {
        expected.run::<f64>(estimator, layout, &operands)
    } else {
        expected.run::<f32>(estimator, layout, &operands)
    }
}
