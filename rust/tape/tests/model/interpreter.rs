//! What a tape means, one element at a time.
//!
//! A plan may add terms in any order and fuse a multiplication with an addition. So the tapes keep to numbers
//! for which that makes no difference, and the interpreter gives up on one that does not.

use rlrs_tape::{DType, Instruction, MapOp, Operand, ReduceOp, Role, View};

use super::{Case, whole};

pub type Bytes = Vec<u8>;
pub type Memory = Vec<Bytes>;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Float(f32),
    Int(i64),
}
use Number::{Float, Int};

impl Number {
    fn float(self) -> f32 {
        match self {
            Float(value) => value,
            Int(value) => value as f32,
        }
    }

    pub fn is(self, other: Self) -> bool {
        self == other || (self.float().is_nan() && other.float().is_nan())
    }
}

fn offsets(view: &View) -> Vec<usize> {
    view.shape.iter().zip(&view.strides).fold(vec![view.offset], |outer, (&size, &stride)| {
        outer.iter().flat_map(|start| (0..size).map(move |i| start + i * stride)).collect()
    })
}

fn load(memory: &Memory, view: &View, offset: usize) -> Number {
    let bytes = &memory[view.buffer][offset * view.dtype.size()..];
    match view.dtype {
        DType::Float32 => Float(f32::from_ne_bytes(*bytes.first_chunk().unwrap())),
        DType::Int64 => Int(i64::from_ne_bytes(*bytes.first_chunk().unwrap())),
        DType::Bool => Float(f32::from(bytes[0] != 0)),
    }
}

pub fn store(memory: &mut Memory, view: &View, offset: usize, value: Number) {
    let bytes = &mut memory[view.buffer][offset * view.dtype.size()..][..view.dtype.size()];
    match (view.dtype, value) {
        (DType::Float32, _) => bytes.copy_from_slice(&value.float().to_ne_bytes()),
        (DType::Int64, Int(value)) => bytes.copy_from_slice(&value.to_ne_bytes()),
        (DType::Int64, Float(value)) => bytes.copy_from_slice(&(value as i64).to_ne_bytes()),
        (DType::Bool, _) => bytes[0] = u8::from(value.float() != 0.),
    }
}

pub fn read(memory: &Memory, view: &View) -> Vec<Number> {
    offsets(view).into_iter().map(|offset| load(memory, view, offset)).collect()
}

/// None if the order of the terms could matter.
fn sum(terms: impl Iterator<Item = f64>) -> Option<f32> {
    let (mut total, mut size, mut is_whole) = (0., 0., true);
    for term in terms {
        total += term;
        if term.is_finite() {
            size += term.abs();
            is_whole &= (term * 16.) as i64 as f64 == term * 16.;
        }
    }
    (is_whole && size < f64::from(1 << 20)).then_some(total as f32)
}

fn map(op: MapOp, operands: &[Number]) -> Option<Number> {
    use MapOp::*;
    let flag = |holds: bool| Float(holds.into());
    Some(match (op, operands) {
        (Copy, &[a]) => a,
        (Where, &[condition, a, b]) => [a, b][usize::from(condition.float() == 0.)],
        (Eq, [a, b]) => flag(a == b),
        (Ne, [a, b]) => flag(a != b),
        (Lt, [a, b]) => flag(a < b),
        (Le, [a, b]) => flag(a <= b),
        (Max | Min, [a, b]) if a.partial_cmp(b).is_none() => Float(f32::NAN),
        (Max, &[a, b]) => [a, b][usize::from(a < b)],
        (Min, &[a, b]) => [a, b][usize::from(a > b)],
        (Neg, &[Int(a)]) => Int(a.wrapping_neg()),
        (Abs, &[Int(a)]) => Int(a.wrapping_abs()),
        (Add, &[Int(a), Int(b)]) => Int(a.wrapping_add(b)),
        (Sub, &[Int(a), Int(b)]) => Int(a.wrapping_sub(b)),
        (Mul, &[Int(a), Int(b)]) => Int(a.wrapping_mul(b)),
        (Remainder, &[_, Int(0)]) => Int(0),
        (Remainder, &[Int(a), Int(b)]) => {
            let (a, b) = (i128::from(a), i128::from(b));
            Int(((a % b + b) % b) as i64)
        }
        (Neg, &[Float(a)]) => Float(-a),
        (Abs, &[Float(a)]) => Float(a.abs()),
        (Sqrt, &[Float(a)]) => Float(a.sqrt()),
        (Floor, &[Float(a)]) => Float(a.floor()),
        (Trunc, &[Float(a)]) => Float(a.trunc()),
        (Round, &[Float(a)]) => Float(a.round_ties_even()),
        (Add, &[Float(a), Float(b)]) => Float(a + b),
        (Sub, &[Float(a), Float(b)]) => Float(a - b),
        (Mul, &[Float(a), Float(b)]) => Float(a * b),
        // The sign of a zero is not kept everywhere.
        (Div, &[Float(a), Float(b)]) => Float((b != 0.).then(|| a / b)?),
        (MulAdd, &[Float(a), Float(b), Float(c)]) => {
            Float(a.mul_add(b, c)).is(Float(a * b + c)).then_some(Float(a * b + c))?
        }
        _ => panic!("no tape has {op:?} of {operands:?}"),
    })
}

fn reduce(op: ReduceOp, dtype: DType, terms: &[Number]) -> Option<Number> {
    let first = |beats: fn(&Number, &Number) -> bool| {
        let best = terms.iter().fold(terms[0], |best, term| if beats(term, &best) { *term } else { best });
        let nan = terms.iter().position(|term| term.float().is_nan());
        nan.or(terms.iter().position(|term| *term == best)).unwrap()
    };
    Some(match op {
        ReduceOp::Sum if dtype == DType::Int64 => {
            terms.iter().try_fold(Int(0), |a, &b| map(MapOp::Add, &[a, b]))?
        }
        ReduceOp::Sum => Float(sum(terms.iter().map(|term| term.float().into()))?),
        ReduceOp::Max => terms[first(Number::gt)],
        ReduceOp::Min => terms[first(Number::lt)],
        ReduceOp::Argmax => Int(first(Number::gt) as i64),
        ReduceOp::Argmin => Int(first(Number::lt) as i64),
    })
}

/// The element of `table` that each of `index` stands for, if all are in range.
fn cells(memory: &Memory, table: &View, index: &View) -> Option<Vec<usize>> {
    let (len, stride) = (table.shape[index.shape.len()], table.strides[index.shape.len()]);
    let rows = offsets(&View { shape: index.shape.clone(), ..table.clone() });
    let cell = |(row, place)| match place {
        Int(place) if (0..len as i64).contains(&place) => Some(row + place as usize * stride),
        _ => None,
    };
    rows.into_iter().zip(read(memory, index)).map(cell).collect()
}

/// Fills `writes` from a digest of `reads`. One that is not pure also reads and changes all that is shared.
pub fn call(
    case: &Case,
    memory: &mut Memory,
    function: usize,
    reads: &[usize],
    writes: &[usize],
    pure: bool,
) {
    let is_hidden = |&buffer: &usize| !pure && case.tape.buffers[buffer].role == Role::Shared;
    let hidden: Vec<_> = (0..memory.len()).filter(is_hidden).collect();
    let values = reads.iter().chain(&hidden).flat_map(|&buffer| read(memory, &whole(case, buffer)));
    let digest =
        values.fold(function, |digest, value| (3 * digest + value.float() as i8 as u8 as usize) % 1009);
    for &buffer in writes.iter().chain(&hidden) {
        let view = whole(case, buffer);
        (0..view.shape[0]).for_each(|i| store(memory, &view, i, Int(((digest + i) % 5) as i64 - 1)));
    }
}

/// The instruction that fails, if any; or None if the results depend on rounding.
pub fn interpret(case: &Case, memory: &mut Memory) -> Option<Option<usize>> {
    for (number, instruction) in case.tape.instructions.iter().enumerate() {
        let (out, values): (_, Vec<Number>) = match instruction {
            Instruction::Map { op, out, inputs } => {
                let count = out.shape.iter().product();
                let columns: Vec<_> = (inputs.iter())
                    .map(|input| match input {
                        Operand::View(view) => read(memory, view),
                        Operand::Float(bits) => vec![Float(f32::from_bits(*bits)); count],
                        Operand::Int(value) => vec![Int(*value); count],
                    })
                    .collect();
                let at = |i: usize| {
                    let operands = [0, 1, 2].map(|column| columns[column % columns.len()][i]);
                    // Out of range, machines convert differently.
                    let fits = |value: &Number| matches!(value, Int(_)) || value.float().abs() < 1e18;
                    map(*op, &operands[..columns.len()])
                        .filter(|value| out.dtype != DType::Int64 || fits(value))
                };
                (out, (0..count).map(at).collect::<Option<_>>()?)
            }
            Instruction::Reduce { op, out, input } => {
                let (terms, len) =
                    (read(memory, input), input.shape[out.shape.len()..].iter().product::<usize>());
                let at = |i: usize| reduce(*op, input.dtype, &terms[i * len..][..len]);
                (out, (0..out.shape.iter().product()).map(at).collect::<Option<_>>()?)
            }
            Instruction::Product { out, left, right, finish } => {
                let floats = |view| read(memory, view).into_iter().map(Number::float).collect::<Vec<_>>();
                let (m, k, n) = (left.shape[1], left.shape[2], right.shape[2]);
                let (a, b) = (floats(left), floats(right));
                let (bias, gate) = (finish.bias.as_ref().map(floats), finish.gate.as_ref().map(floats));
                let at = |i: usize| {
                    let (row, column) = (&a[i / n * k..][..k], i / (m * n) * k * n + i % n);
                    let terms = (0..k).map(|term| f64::from(row[term]) * f64::from(b[column + term * n]));
                    let value = sum(terms)? + bias.as_ref().map_or(0., |bias| bias[i % n]);
                    let is_closed = gate.as_ref().is_some_and(|gate| gate[i] <= 0.);
                    Some(Float(if is_closed || (finish.rectify && value < 0.) { 0. } else { value }))
                };
                (out, (0..out.shape.iter().product()).map(at).collect::<Option<_>>()?)
            }
            Instruction::Gather { out, source, index } => {
                let Some(cells) = cells(memory, source, index) else { return Some(Some(number)) };
                (out, cells.into_iter().map(|cell| load(memory, source, cell)).collect())
            }
            Instruction::Scatter { out, source, index, add } => {
                let Some(cells) = cells(memory, out, index) else { return Some(Some(number)) };
                for (cell, value) in cells.into_iter().zip(read(memory, source)) {
                    let value =
                        if *add { map(MapOp::Add, &[load(memory, out, cell), value])? } else { value };
                    store(memory, out, cell, value);
                }
                continue;
            }
            Instruction::Scan { out, a, b, ends, forward } => {
                let ([mut values, b, ends], steps) =
                    ([a, b, ends].map(|view| read(memory, view)), *out.shape.last()?);
                let count = values.len();
                for done in (0..count).filter(|done| done % steps > 0) {
                    let (now, last) =
                        if *forward { (done, done - 1) } else { (count - 1 - done, count - done) };
                    values[now] = match (values[now], b[now], values[last]) {
                        (a, ..) if ends[now] != Float(0.) => a,
                        (Int(a), Int(b), Int(last)) => Int(a.wrapping_add(b.wrapping_mul(last))),
                        (a, b, last) => {
                            let [a, b, last] = [a, b, last].map(|each| f64::from(each.float()));
                            Float(sum([a, b * last].into_iter())?)
                        }
                    };
                }
                (out, values)
            }
            Instruction::Check { input } if read(memory, input).contains(&Float(0.)) => {
                return Some(Some(number));
            }
            Instruction::Check { .. } => continue,
            Instruction::Call { function, reads, writes, pure } => {
                call(case, memory, *function, reads, writes, *pure);
                continue;
            }
        };
        offsets(out).into_iter().zip(values).for_each(|(offset, value)| store(memory, out, offset, value));
    }
    Some(None)
}
