//! `estimate`: checks torch tensors and hands their memory to the return scans.
//!
//! The checks are here because, on a short trajectory, they are most of the call.

use std::ptr::NonNull;
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyTuple};
use rlrs_core::returns::{self, Estimator, Factor, Inputs, Real, Shape};

/// Below this many elements the scan is over sooner than another thread could use the interpreter.
const ELEMENTS_TO_DETACH: usize = 1 << 15;

type Object<'py> = Bound<'py, PyAny>;

struct Torch {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    bool: Py<PyAny>,
    float32: Py<PyAny>,
    float64: Py<PyAny>,
    empty_like: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    get_num_threads: Py<PyAny>,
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
                bool: get("bool")?,
                float32: get("float32")?,
                float64: get("float64")?,
                empty_like: get("empty_like")?,
                is_grad_enabled: get("is_grad_enabled")?,
                get_num_threads: get("get_num_threads")?,
            })
        })
    }

    /// Subclasses may mean anything by their memory, so they do not count.
    fn is_tensor(&self, object: &Object<'_>) -> bool {
        let class = object.get_type_ptr().cast();
        class == self.tensor.as_ptr() || class == self.parameter.as_ptr()
    }
}

fn is_true(answer: PyResult<Object<'_>>) -> Option<bool> {
    answer.ok()?.is_truthy().ok()
}

fn shape_of<'py>(tensor: &Object<'py>) -> Option<Bound<'py, PyTuple>> {
    tensor.getattr(intern!(tensor.py(), "shape")).ok()?.cast_into().ok()
}

fn address<T>(tensor: &Object<'_>) -> Option<NonNull<T>> {
    let address: usize = tensor.call_method0(intern!(tensor.py(), "data_ptr")).ok()?.extract().ok()?;
    NonNull::new(address as *mut T).filter(|pointer| pointer.is_aligned())
}

/// What every tensor of one call must be like. Its methods give `None` for one that is not.
struct Expected<'py> {
    torch: &'static Torch,
    dtype: Object<'py>,
    shape: Bound<'py, PyTuple>,
    len: usize,
    grad_enabled: bool,
}

impl<'py> Expected<'py> {
    /// Whether `tensor` is on the CPU and autograd need not hear of its use.
    fn is_local(&self, tensor: &Object<'py>) -> Option<bool> {
        let py = tensor.py();
        let tracked = self.grad_enabled && is_true(tensor.getattr(intern!(py, "requires_grad")))?;
        Some(!tracked && is_true(tensor.getattr(intern!(py, "is_cpu")))?)
    }

    /// `T` must be the element of `dtype`, and valid for any bits.
    fn elements<'a, T>(&self, tensor: &'a Object<'py>, dtype: &Object<'py>) -> Option<&'a [T]> {
        let py = tensor.py();
        let fits = self.torch.is_tensor(tensor)
            && tensor.getattr(intern!(py, "dtype")).ok()?.is(dtype)
            && shape_of(tensor)?.eq(&self.shape).ok()?
            && is_true(tensor.call_method0(intern!(py, "is_contiguous")))?;
        let start = fits.then(|| address::<T>(tensor))??;
        // SAFETY: both callers have seen that the tensor is on the CPU. It is contiguous and has `len`
        // elements of `T`, and the borrow keeps it alive. As with any torch operator, the caller must not
        // write to it or resize it from another thread meanwhile.
        Some(unsafe { slice::from_raw_parts(start.as_ptr(), self.len) })
    }

    fn flags<'a>(&self, tensor: &'a Object<'py>) -> Option<&'a [u8]> {
        let py = tensor.py();
        is_true(tensor.getattr(intern!(py, "is_cpu")))?
            .then(|| self.elements(tensor, self.torch.bool.bind(py)))?
    }

    fn reals<'a, T: Real>(&self, tensor: &'a Object<'py>) -> Option<&'a [T]> {
        let plain = self.is_local(tensor)? && !is_true(tensor.call_method0(intern!(tensor.py(), "is_neg")))?;
        plain.then(|| self.elements(tensor, &self.dtype))?
    }

    fn optional<'a, T: Real>(&self, tensor: &'a Object<'py>) -> Option<Option<&'a [T]>> {
        if tensor.is_none() { Some(None) } else { self.reals(tensor).map(Some) }
    }

    fn factor<'a, T: Real>(&self, factor: &'a Object<'py>) -> Option<Factor<'a, T>> {
        let py = factor.py();
        let number = if factor.is_instance_of::<PyFloat>() || factor.is_instance_of::<PyInt>() {
            factor.extract()
        } else if !self.torch.is_tensor(factor) {
            return None;
        } else if factor.getattr(intern!(py, "ndim")).ok()?.is_truthy().ok()? {
            return self.reals(factor).map(Factor::Each);
        } else {
            self.is_local(factor)?.then(|| factor.call_method0(intern!(py, "item")))?.ok()?.extract()
        };
        Some(Factor::All(T::from_f64(number.ok()?)))
    }

    /// `[rows, steps, width]` around the dimension `time_dim`, or all rows if there is none.
    fn layout(shape: &Bound<'py, PyTuple>, time_dim: Option<isize>) -> Option<Shape> {
        let rank = shape.len();
        let time = match time_dim {
            None => rank,
            Some(dim) if dim < 0 => rank.checked_add_signed(dim)?,
            Some(dim) => Some(dim.unsigned_abs()).filter(|&dim| dim < rank)?,
        };
        let mut sizes = [1usize; 3];
        for (dim, size) in shape.iter_borrowed().enumerate() {
            let part = &mut sizes[usize::from(dim >= time) + usize::from(dim > time)];
            *part = part.checked_mul(size.extract().ok()?)?;
        }
        let [rows, steps, width] = sizes;
        Some(Shape { rows, steps, width })
    }

    fn inputs<'a, T: Real>(&self, operands: &'a Operands<'py>) -> Option<Inputs<'a, T>> {
        let [gamma, trace, rho_max, reward, done, terminated, value, next_value, log_pi, log_mu] = operands;
        let done_flags = self.flags(done)?;
        Some(Inputs {
            reward: self.reals(reward)?,
            done: done_flags,
            terminated: if terminated.is(done) { done_flags } else { self.flags(terminated)? },
            value: self.optional(value)?,
            next_value: self.optional(next_value)?,
            log_pi: self.optional(log_pi)?,
            log_mu: self.optional(log_mu)?,
            gamma: self.factor(gamma)?,
            trace: self.factor(trace)?,
            rho_max: self.factor(rho_max)?,
        })
    }

    /// A new tensor like `reward`, which has passed [`Self::reals`], and the start of its memory.
    fn output<T>(&self, reward: &Object<'py>) -> PyResult<Option<(Object<'py>, NonNull<T>)>> {
        let tensor = self.torch.empty_like.bind(reward.py()).call1((reward,))?;
        Ok(self.torch.is_tensor(&tensor).then(|| address(&tensor)).flatten().map(|start| (tensor, start)))
    }

    fn run<T: Real>(
        &self,
        estimator: Estimator,
        shape: Shape,
        operands: &Operands<'py>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let (py, reward) = (self.dtype.py(), &operands[3]);
        let Some(inputs) = self.inputs::<T>(operands) else { return Ok(None) };
        let Some((out_tensor, start)) = self.output::<T>(reward)? else { return Ok(None) };
        // SAFETY: a new contiguous CPU tensor of `len` elements, which no one else has seen.
        let out = unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len) };
        let (tensors, target) = if estimator.has_target() {
            let Some((tensor, start)) = self.output::<T>(reward)? else { return Ok(None) };
            // SAFETY: as for `out`.
            (PyTuple::new(py, [out_tensor, tensor])?, unsafe {
                slice::from_raw_parts_mut(start.as_ptr(), self.len)
            })
        } else {
            (PyTuple::new(py, [out_tensor])?, Default::default())
        };
        let threads = match returns::useful_threads(self.len) {
            1 => 1,
            _ => self.torch.get_num_threads.bind(py).call0()?.extract()?,
        };
        let mut scan = || returns::estimate(estimator, shape, &inputs, out, target, threads);
        let outcome = if self.len < ELEMENTS_TO_DETACH { scan() } else { py.detach(scan) };
        // The scan refuses a call that lacks an array; the caller knows that argument's public name.
        Ok(outcome.ok().map(|()| tensors))
    }
}

/// Gamma, trace, rho_max, reward, done, terminated, value, next value, log pi and log mu.
type Operands<'py> = [Object<'py>; 10];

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
    let (torch, reward) = (Torch::get(py)?, &operands[3]);
    let Some(shape) = torch.is_tensor(reward).then(|| shape_of(reward)).flatten() else { return Ok(None) };
    let time_dim = (estimator != Estimator::Td0).then_some(time_dim);
    let Some(layout) = Expected::layout(&shape, time_dim) else { return Ok(None) };
    let expected = Expected {
        torch,
        dtype: reward.getattr(intern!(py, "dtype"))?,
        shape,
        len: layout.rows.saturating_mul(layout.steps).saturating_mul(layout.width),
        grad_enabled: torch.is_grad_enabled.bind(py).call0()?.is_truthy()?,
    };
    if expected.dtype.is(&torch.float32) {
        expected.run::<f32>(estimator, layout, &operands)
    } else if expected.dtype.is(&torch.float64) {
        expected.run::<f64>(estimator, layout, &operands)
    } else {
        Ok(None)
    }
}
