//! What a tape is made of.

use strum::{EnumString, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum DType {
    Float32,
    Int64,
    Bool,
}

impl DType {
    pub fn size(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Int64 => 8,
            Self::Bool => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    /// The owner's memory, which outlives a run. A write to it is an *effect*: it is never dropped, and never
    /// moves past an instruction that can fail.
    Shared,
    /// The owner's memory, which it wants to find filled in after a whole run.
    Result,
    /// Nobody looks at it afterwards. It is in the arena, unless a call reads or writes it.
    Temporary,
}

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub bytes: usize,
    pub role: Role,
}

/// A strided array in a buffer. The offset and the strides count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: usize,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl View {
    pub(crate) fn count(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    View(View),
    /// The bits of an `f32`.
    Float(u32),
    Int(i64),
}

/// An elementwise operation. Booleans are computed as the floats 0 and 1, and NaN passes through `Max` and
/// `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum MapOp {
    /// Also converts between floats and integers.
    Copy,
    Neg,
    Abs,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Sin,
    Cos,
    Floor,
    Trunc,
    /// Halves go to the even neighbour.
    Round,
    Add,
    Sub,
    Mul,
    Div,
    /// With the sign of the divisor. For integers, a divisor of zero gives zero.
    Remainder,
    Pow,
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    /// `a * b + c`.
    MulAdd,
    /// `b` where `a` is not zero, and otherwise `c`.
    Where,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ReduceOp {
    Sum,
    Max,
    Min,
    /// The position of the first largest element, or of the first NaN.
    Argmax,
    Argmin,
}

/// What is done to a product before it is stored, in this order. The planner fills it in from the elementwise
/// instructions that follow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Finish {
    /// A contiguous row, which is added to each.
    pub bias: Option<View>,
    /// Negative elements become zero.
    pub rectify: bool,
    /// Contiguous, with as many elements as the result, which becomes zero where these are not above zero.
    pub gate: Option<View>,
}

/// Except in `Map` and `Scatter`, `out` is contiguous, and no input is in its buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// All views have one shape: a stride of zero broadcasts.
    Map { op: MapOp, out: View, inputs: Vec<Operand> },
    /// Reduces the dimensions of `input` that follow those of `out`.
    Reduce { op: ReduceOp, out: View, input: View },
    /// `[batch, m, n]` from `[batch, m, k]` and `[batch, k, n]`.
    Product { out: View, left: View, right: View, finish: Finish },
    /// `out[i] = source[i, index[i]]`. It fails on an index that is out of range, with `out` partly written.
    Gather { out: View, source: View, index: View },
    /// `out[i, index[i]] = source[i]`, or `+=`. It fails likewise, but then writes nothing.
    Scatter { out: View, source: View, index: View, add: bool },
    /// `out[t] = a[t] + b[t] * out[t + 1]` along the last dimension, or `a[t]` at `ends` and at the last
    /// step. With `forward`, time runs the other way.
    Scan { out: View, a: View, b: View, ends: View, forward: bool },
    /// Fails unless every element is true.
    Check { input: View },
    /// Work that the owner does. It may fail, so no effect moves past it.
    Call {
        /// Calls with one number do the same to the buffers that they are given.
        function: usize,
        reads: Vec<usize>,
        writes: Vec<usize>,
        /// It fills `writes` from `reads` and nothing else. Any other call may touch every shared buffer.
        pure: bool,
    },
}

impl Instruction {
    pub(crate) fn out(&self) -> Option<&View> {
        match self {
            Self::Map { out, .. }
            | Self::Reduce { out, .. }
            | Self::Product { out, .. }
            | Self::Gather { out, .. }
            | Self::Scatter { out, .. }
            | Self::Scan { out, .. } => Some(out),
            Self::Check { .. } | Self::Call { .. } => None,
        }
    }

    pub(crate) fn inputs(&self) -> Vec<&View> {
        match self {
            Self::Map { inputs, .. } => inputs
                .iter()
                .filter_map(|input| if let Operand::View(view) = input { Some(view) } else { None })
                .collect(),
            Self::Reduce { input, .. } | Self::Check { input } => vec![input],
            Self::Product { left, right, finish, .. } => {
                [left, right].into_iter().chain(&finish.bias).chain(&finish.gate).collect()
            }
            Self::Gather { source, index, .. } | Self::Scatter { source, index, .. } => vec![source, index],
            Self::Scan { a, b, ends, .. } => vec![a, b, ends],
            Self::Call { .. } => vec![],
        }
    }

    pub(crate) fn reads(&self) -> Vec<usize> {
        match self {
            Self::Call { reads, .. } => reads.clone(),
            _ => self.inputs().iter().map(|view| view.buffer).collect(),
        }
    }

    pub fn writes(&self) -> Vec<usize> {
        match self {
            Self::Call { writes, .. } => writes.clone(),
            _ => self.out().iter().map(|view| view.buffer).collect(),
        }
    }

    /// Every buffer number in it.
    pub(crate) fn buffers_mut(&mut self) -> Vec<&mut usize> {
        let views = match self {
            Self::Map { out, inputs, .. } => inputs
                .iter_mut()
                .filter_map(|input| if let Operand::View(view) = input { Some(view) } else { None })
                .chain([out])
                .collect(),
            Self::Reduce { out, input, .. } => vec![input, out],
            Self::Product { out, left, right, finish } => {
                [left, right, out].into_iter().chain(&mut finish.bias).chain(&mut finish.gate).collect()
            }
            Self::Gather { out, source, index } | Self::Scatter { out, source, index, .. } => {
                vec![source, index, out]
            }
            Self::Scan { out, a, b, ends, .. } => vec![a, b, ends, out],
            Self::Check { input } => vec![input],
            Self::Call { reads, writes, .. } => return reads.iter_mut().chain(writes).collect(),
        };
        views.into_iter().map(|view| &mut view.buffer).collect()
    }

    pub(crate) fn can_fail(&self) -> bool {
        matches!(self, Self::Gather { .. } | Self::Scatter { .. } | Self::Check { .. } | Self::Call { .. })
    }

    pub(crate) fn is_barrier(&self) -> bool {
        matches!(self, Self::Call { pure: false, .. })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tape {
    pub buffers: Vec<Buffer>,
    pub instructions: Vec<Instruction>,
}
