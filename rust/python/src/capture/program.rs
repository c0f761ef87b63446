//! Running a plan on a list of tensors.

use std::ops::Range;

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;
use rlrs_tape::{Buffer, Instruction, Invalid, Plan, Role, Step};

use super::slot::{RawSlot, Slot};
use super::tape::{Tape, named};

/// What `run` returns if it did not succeed or fail at an instruction: a tensor is not as it was recorded.
const MISMATCH: isize = -1;

struct Addresses(Vec<*mut u8>);

// SAFETY: they are only followed within one `run`, which holds their tensors.
unsafe impl Send for Addresses {}
unsafe impl Sync for Addresses {}

/// A plan, and which tensor of a list each of its buffers is.
#[pyclass(module = "rlrs._core")]
pub struct Program {
    plan: Plan,
    slots: Vec<Slot>,
    /// By buffer.
    buffers: Vec<Buffer>,
    written: Vec<bool>,
    addresses: Addresses,
    /// For each step, the slots that it reads the addresses of. The first has all the shared ones.
    needs: Vec<Vec<usize>>,
}

#[pymethods]
impl Program {
    /// `buffers` are sizes and roles. A buffer is the memory of its `slots`: one, or for a shared buffer several.
    #[new]
    fn new(py: Python, tape: &Tape, buffers: Vec<(usize, String)>, slots: Vec<RawSlot>) -> PyResult<Self> {
        let buffers: Vec<_> = buffers
            .iter()
            .map(|(bytes, role)| Ok(Buffer { bytes: *bytes, role: named(role)? }))
            .collect::<PyResult<_>>()?;
        let slots: Vec<_> = slots.into_iter().map(|slot| Slot::new(py, slot)).collect::<PyResult<_>>()?;
        let tape = rlrs_tape::Tape { buffers, instructions: tape.0.clone() };
        let plan = Plan::new(&tape).map_err(|error| match error {
            Invalid::Memory(_) => PyMemoryError::new_err(error.to_string()),
            Invalid::Instruction(..) => PyValueError::new_err(error.to_string()),
        })?;
        let invalid = || PyValueError::new_err("The tensors do not cover the tape's buffers.");
        let mut members = vec![Vec::new(); tape.buffers.len()];
        for (number, slot) in slots.iter().enumerate() {
            members.get_mut(slot.buffer).ok_or_else(invalid)?.push(number);
        }
        let mut written = vec![false; tape.buffers.len()];
        for buffer in tape.instructions.iter().flat_map(Instruction::writes) {
            written[buffer] = true;
        }
        let is_covered = |buffer: usize| {
            let own = || members[buffer].iter().map(|&slot| &slots[slot]);
            own().any(|slot| slot.start == 0)
                && own().any(|slot| slot.start + slot.bytes >= tape.buffers[buffer].bytes)
        };
        let shared: Vec<_> =
            (0..members.len()).filter(|&buffer| tape.buffers[buffer].role == Role::Shared).collect();
        let mut needs = Vec::new();
        for step in 0..plan.steps().len().max(1) {
            let mut buffers = if step == 0 { shared.clone() } else { Vec::new() };
            if let Some(Step::Run { buffers: used, .. }) = plan.steps().get(step) {
                if !used.iter().all(|&buffer| is_covered(buffer)) {
                    return Err(invalid());
                }
                buffers.extend(used);
            }
            buffers.sort_unstable();
            buffers.dedup();
            needs.push(buffers.iter().flat_map(|&buffer| members[buffer].clone()).collect());
        }
        let addresses = Addresses(vec![std::ptr::null_mut(); written.len()]);
        Ok(Self { plan, slots, buffers: tape.buffers, written, addresses, needs })
    }

    /// For each step, the place in the tape of its call, if it is one; and the slots that `run` needs for it.
    fn steps(&self) -> Vec<(Option<usize>, Vec<usize>)> {
        let call = |step: usize| match self.plan.steps().get(step) {
            Some(Step::Call { instruction }) => Some(*instruction),
            _ => None,
        };
        self.needs.iter().enumerate().map(|(step, needs)| (call(step), needs.clone())).collect()
    }

    fn homes(&self) -> Vec<usize> {
        self.plan.homes().to_vec()
    }

    fn arena_bytes(&self) -> usize {
        self.plan.arena_bytes()
    }

    /// Each kernel's kind, first instruction, and seconds in the timed runs.
    fn times(&self) -> Vec<(&'static str, usize, f64)> {
        self.plan.times().map(|(kind, first, time)| (kind, first, time.as_secs_f64())).collect()
    }

    /// A new tensor for a slot.
    fn make<'py>(&self, py: Python<'py>, slot: usize) -> PyResult<Bound<'py, PyAny>> {
        self.slots.get(slot).ok_or_else(|| PyValueError::new_err("No such slot."))?.make(py, false)
    }

    /// Checks the step's entries of `values`, fills those that are None with new tensors or `arrays`, calls each
    /// of `before`, and runs the step's kernels without the GIL.
    ///
    /// Returns None; or -1, with nothing done, if a value is not as recorded; or the instruction that failed.
    fn run(
        &mut self,
        step: usize,
        values: &Bound<PyList>,
        before: &Bound<PyList>,
        threads: usize,
        timed: bool,
        arrays: bool,
    ) -> PyResult<Option<isize>> {
        let py = values.py();
        let needs = self.needs.get(step).ok_or_else(|| PyValueError::new_err("No such step."))?;
        let mut held = Vec::with_capacity(needs.len());
        let mut extents: Vec<(Range<usize>, bool)> = Vec::with_capacity(needs.len());
        let mut previous = None;
        for &number in needs {
            let slot = &self.slots[number];
            let (Buffer { bytes, role }, written) = (self.buffers[slot.buffer], self.written[slot.buffer]);
            let mut value = values.get_item(number)?;
            if value.is_none() && role != Role::Shared {
                value = slot.make(py, arrays)?;
                values.set_item(number, &value)?;
            }
            let Some(address) = slot.address(&value, written) else { return Ok(Some(MISMATCH)) };
            let start = address.wrapping_sub(slot.start);
            if previous.replace(slot.buffer) != Some(slot.buffer) {
                self.addresses.0[slot.buffer] = start;
                if step == 0 && role == Role::Shared && bytes > 0 {
                    extents.push((start.addr()..start.addr().saturating_add(bytes), written));
                }
            } else if self.addresses.0[slot.buffer] != start {
                return Ok(Some(MISMATCH));
            }
            held.push(value);
        }
        if writes_overlap(&mut extents) {
            return Ok(Some(MISMATCH));
        }
        for call in before {
            call.call0()?;
        }
        let Self { plan, addresses, .. } = self;
        if !matches!(plan.steps().get(step), Some(Step::Run { .. })) {
            return Ok(None);
        }
        let addresses = &*addresses;
        // SAFETY: each buffer is covered by tensors that are held, and whose layouts and overlaps were just checked.
        let outcome = py.detach(|| unsafe { plan.run(step, |buffer| addresses.get(buffer), threads, timed) });
        Ok(outcome.err().map(|failure| failure.instruction as isize))
    }
}

impl Addresses {
    fn get(&self, buffer: usize) -> *mut u8 {
        self.0[buffer]
    }
}

/// Whether a range that is written overlaps any other.
fn writes_overlap(extents: &mut [(Range<usize>, bool)]) -> bool {
    if !extents.iter().any(|&(_, written)| written) {
        return false;
    }
    extents.sort_unstable_by_key(|(range, _)| range.start);
    // How far the ranges so far reach: all of them, and the written ones.
    let (mut all, mut writes) = (0, 0);
    extents.iter().any(|(range, written)| {
        let overlaps = range.start < if *written { all } else { writes };
        all = all.max(range.end);
        writes = if *written { writes.max(range.end) } else { writes };
        overlaps
    })
}
