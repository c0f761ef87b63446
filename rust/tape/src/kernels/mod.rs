//! The loops. They use raw pointers, at offsets that `validate` has bounded.
//!
//! Whatever runs under `Arch::dispatch` is `#[inline(always)]`, so that it is compiled once for each set of
//! vector instructions. The compiler turns its plain loops into those.

mod element;
mod index;
mod map;
mod math;
mod memory;
mod operators;
mod product;
mod reduce;
mod tiles;

use crate::access::Access;
use crate::simplify::Numbered;
use crate::tape::Instruction;
pub use memory::prefetch;
pub(crate) use memory::{Context, Line, Memory, lines};

pub(crate) enum Kernel {
    Map(map::Map),
    Reduce(reduce::Reduce),
    Scan(reduce::Scan),
    Product(product::Product),
    Index(index::Index),
    Check(Access),
}

impl Kernel {
    /// The kernel of a group that is not a call, and the buffers that it touches, each once. A value need
    /// only be stored if its buffer `outlives` the group.
    pub fn new(group: &[Numbered], outlives: impl Fn(usize) -> bool) -> (Self, Vec<usize>) {
        let first = &group[0].1;
        let kernel = match first {
            Instruction::Reduce { op, out, input } => Self::Reduce(reduce::Reduce::new(*op, out, input)),
            Instruction::Scan { out, a, b, ends, forward } => {
                Self::Scan(reduce::Scan::new([out, a, b, ends], *forward))
            }
            Instruction::Product { out, left, right, finish } => {
                Self::Product(product::Product::new(out, left, right, finish))
            }
            Instruction::Gather { out, source, index } => {
                Self::Index(index::Index::gather(out, source, index))
            }
            Instruction::Scatter { out, source, index, add } => {
                Self::Index(index::Index::scatter(out, source, index, *add))
            }
            Instruction::Check { input } => Self::Check(Access::of(input)),
            Instruction::Map { .. } | Instruction::Call { .. } => Self::Map(map::Map::new(group, outlives)),
        };
        let mut buffers = if let Self::Map(map) = &kernel {
            map.buffers()
        } else {
            [first.reads(), first.writes()].concat()
        };
        buffers.sort_unstable();
        buffers.dedup();
        (kernel, buffers)
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Map(_) => "elementwise",
            Self::Reduce(_) | Self::Scan(_) => "reductions",
            Self::Product(_) => "matrix products",
            Self::Index(_) | Self::Check(_) => "indexing and checks",
        }
    }

    pub fn scratch_lines(&self) -> usize {
        let bytes = match self {
            Self::Map(map) => map.scratch_bytes(),
            Self::Product(product) => product.scratch_bytes(),
            _ => 0,
        };
        bytes.div_ceil(size_of::<Line>())
    }

    pub fn is_large(&self) -> bool {
        matches!(self, Self::Product(product) if product.starts_a_team())
            || matches!(self, Self::Map(map) if map.starts_a_team())
    }

    /// False if it failed.
    ///
    /// # Safety
    /// As for `Plan::run`; and each thread's scratch has `scratch_lines`.
    pub unsafe fn run(&self, context: &Context) -> bool {
        let memory = context.memory;
        unsafe {
            match self {
                Self::Map(map) => map.run(context),
                Self::Reduce(reduce) => reduce.run(context),
                Self::Scan(scan) => scan.run(memory),
                Self::Product(product) => product.run(context),
                Self::Index(index) => return index.run(memory),
                Self::Check(input) => {
                    let start = memory.start::<u8>(input.buffer);
                    return input.offsets().all(|offset| *start.add(offset) != 0);
                }
            }
        }
        true
    }
}
