//! The checks after which no instruction can reach outside its buffers. The kernels rely on every one.

use crate::access::Access;
use crate::tape::{DType, Instruction, MapOp, Operand, ReduceOp, Tape, View};

/// Elements in one view, and bytes in one buffer. Sums and products of a few of these cannot overflow.
const MOST: usize = 1 << 40;

#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("Instruction {0} of the tape is invalid: {1}.")]
    Instruction(usize, &'static str),
    #[error("Cannot allocate {0} bytes for the tape.")]
    Memory(usize),
}

type Checked = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub(crate) fn validate(tape: &Tape) -> Result<(), Invalid> {
    if let Some(buffer) = tape.buffers.iter().find(|buffer| buffer.bytes > MOST) {
        return Err(Invalid::Memory(buffer.bytes));
    }
    tape.instructions.iter().enumerate().try_for_each(|(number, instruction)| {
        check(tape, instruction).map_err(|reason| Invalid::Instruction(number, reason))
    })
}

fn check_view(tape: &Tape, view: &View) -> Checked {
    require(view.shape.len() == view.strides.len(), "a view's shape and strides differ in length")?;
    let count = view.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    require(count.is_some_and(|count| count <= MOST), "a view has too many elements")?;
    let end = view.shape.iter().zip(&view.strides).try_fold(view.offset, |last, (&size, &stride)| {
        last.checked_add(stride.checked_mul(size.saturating_sub(1))?).filter(|_| stride <= MOST)
    });
    let room = if view.count() == 0 { MOST } else { tape.buffers[view.buffer].bytes / view.dtype.size() };
    require(end.is_some_and(|last| last < room), "a view reaches outside its buffer")
}

fn check(tape: &Tape, instruction: &Instruction) -> Checked {
    use DType::{Bool, Float32, Int64};
    let (reads, writes) = (instruction.reads(), instruction.writes());
    require(reads.iter().chain(&writes).all(|&buffer| buffer < tape.buffers.len()), "no such buffer")?;
    instruction.inputs().into_iter().chain(instruction.out()).try_for_each(|view| check_view(tape, view))?;
    if let Some(out) = instruction.out().filter(|_| !matches!(instruction, Instruction::Map { .. })) {
        require(!reads.contains(&out.buffer), "an input is in the buffer of the output")?;
        let scatters = matches!(instruction, Instruction::Scatter { .. });
        require(scatters || Access::of(out).is_dense(), "the output is not contiguous")?;
    }
    let indexes = |index: &View, values: &View, table: &View| {
        let rows = table.shape.split_last().map(|(_, rows)| rows);
        require(index.shape == values.shape && rows == Some(&index.shape), "the shapes differ")?;
        require(index.dtype == Int64 && values.dtype == table.dtype, "the dtypes do not suit indexing")
    };
    match instruction {
        Instruction::Map { op, out, inputs } => {
            require(instruction.inputs().iter().all(|view| view.shape == out.shape), "the shapes differ")?;
            check_map(*op, out.dtype == Int64, &inputs.iter().map(is_int).collect::<Vec<_>>())
        }
        Instruction::Reduce { op, out, input } => {
            require(input.shape.starts_with(&out.shape), "the shapes differ")?;
            require(*op == ReduceOp::Sum || input.count() > 0 || out.count() == 0, "nothing to choose from")?;
            let result = if matches!(op, ReduceOp::Argmax | ReduceOp::Argmin) { Int64 } else { input.dtype };
            require(out.dtype == result && (*op, result) != (ReduceOp::Sum, Bool), "wrong dtypes")
        }
        Instruction::Product { out, left, right, finish } => {
            require([out, left, right].iter().all(|view| view.dtype == Float32), "a product takes floats")?;
            let fits = matches!(
                (&out.shape[..], &left.shape[..]),
                (&[batch, m, n], &[same, rows, k]) if (same, rows) == (batch, m) && right.shape == [batch, k, n]
            );
            require(fits, "the shapes do not suit a product")?;
            let is_floats = |view: &Option<View>, count: usize| {
                view.iter()
                    .all(|view| view.dtype == Float32 && view.count() == count && Access::of(view).is_dense())
            };
            require(
                is_floats(&finish.bias, out.shape[2]) && is_floats(&finish.gate, out.count()),
                "a wrong finish",
            )
        }
        Instruction::Gather { out, source, index } => indexes(index, out, source),
        Instruction::Scatter { out, source, index, .. } => indexes(index, source, out),
        Instruction::Scan { out, a, b, ends, .. } => {
            require([a, b, ends].iter().all(|view| view.shape == out.shape), "the shapes differ")?;
            require(!out.shape.is_empty(), "a scan needs a dimension")?;
            require(out.dtype != Bool && [a.dtype, b.dtype] == [out.dtype; 2], "wrong dtypes")?;
            require(ends.dtype == Bool, "the ends are not booleans")
        }
        Instruction::Check { input } => require(input.dtype == Bool, "a check takes booleans"),
        Instruction::Call { .. } => Ok(()),
    }
}

pub(crate) fn is_int(operand: &Operand) -> bool {
    matches!(operand, Operand::Int(_) | Operand::View(View { dtype: DType::Int64, .. }))
}

/// Each flag says whether a value is an integer.
fn check_map(op: MapOp, out: bool, inputs: &[bool]) -> Checked {
    use MapOp::*;
    let fits = match (op, inputs) {
        (Copy, [_]) => true,
        (Neg | Abs, &[a]) => a == out,
        (Sqrt | Exp | Expm1 | Log | Log1p | Tanh | Erf | Sin | Cos | Floor | Trunc | Round, [false]) => !out,
        (Add | Sub | Mul | Remainder | Max | Min, &[a, b]) => a == out && b == out,
        (Div | Pow, [false, false]) | (MulAdd, [false, false, false]) => !out,
        (Eq | Ne | Lt | Le, &[a, b]) => a == b && !out,
        (Where, &[false, a, b]) => a == out && b == out,
        _ => false,
    };
    require(fits, "the operands do not suit the operation")
}
