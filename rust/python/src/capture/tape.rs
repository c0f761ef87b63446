//! Writing a tape from Python.

use std::str::FromStr;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyFloat;
use rlrs_tape::{Instruction, Operand, View};

/// Buffer, dtype, offset, shape and strides.
type RawView = (usize, String, usize, Vec<usize>, Vec<usize>);

pub fn named<T: FromStr>(name: &str) -> PyResult<T> {
    name.parse().map_err(|_| PyValueError::new_err(format!("A tape has nothing named {name:?}.")))
}

fn view((buffer, dtype, offset, shape, strides): RawView) -> PyResult<View> {
    Ok(View { buffer, dtype: named(&dtype)?, offset, shape, strides })
}

fn operand(value: &Bound<PyAny>) -> PyResult<Operand> {
    Ok(if let Ok(number) = value.cast::<PyFloat>() {
        Operand::Float((number.value() as f32).to_bits())
    } else if value.is_instance_of::<pyo3::types::PyInt>() {
        Operand::Int(value.extract()?)
    } else {
        Operand::View(view(value.extract()?)?)
    })
}

/// Each method appends the instruction of its name.
#[pyclass(module = "rlrs._core")]
#[derive(Default)]
pub struct Tape(pub Vec<Instruction>);

#[pymethods]
impl Tape {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn map(&mut self, op: &str, out: RawView, inputs: Vec<Bound<PyAny>>) -> PyResult<()> {
        let inputs = inputs.iter().map(operand).collect::<PyResult<_>>()?;
        self.0.push(Instruction::Map { op: named(op)?, out: view(out)?, inputs });
        Ok(())
    }

    fn reduce(&mut self, op: &str, out: RawView, input: RawView) -> PyResult<()> {
        self.0.push(Instruction::Reduce { op: named(op)?, out: view(out)?, input: view(input)? });
        Ok(())
    }

    fn product(&mut self, out: RawView, left: RawView, right: RawView) -> PyResult<()> {
        self.0.push(Instruction::Product {
            out: view(out)?,
            left: view(left)?,
            right: view(right)?,
            finish: Default::default(),
        });
        Ok(())
    }

    fn gather(&mut self, out: RawView, source: RawView, index: RawView) -> PyResult<()> {
        self.0.push(Instruction::Gather { out: view(out)?, source: view(source)?, index: view(index)? });
        Ok(())
    }

    fn scatter(&mut self, out: RawView, source: RawView, index: RawView, add: bool) -> PyResult<()> {
        self.0.push(Instruction::Scatter {
            out: view(out)?,
            source: view(source)?,
            index: view(index)?,
            add,
        });
        Ok(())
    }

    fn scan(&mut self, out: RawView, a: RawView, b: RawView, ends: RawView, forward: bool) -> PyResult<()> {
        let (out, a, b, ends) = (view(out)?, view(a)?, view(b)?, view(ends)?);
        self.0.push(Instruction::Scan { out, a, b, ends, forward });
        Ok(())
    }

    fn check(&mut self, input: RawView) -> PyResult<()> {
        self.0.push(Instruction::Check { input: view(input)? });
        Ok(())
    }

    fn call(&mut self, function: usize, reads: Vec<usize>, writes: Vec<usize>, pure: bool) {
        self.0.push(Instruction::Call { function, reads, writes, pure });
    }
}
