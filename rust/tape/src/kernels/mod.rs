//! The loops. They use raw pointers, at offsets that `validate` has bounded.
//!
//! Whatever runs under `Arch::dispatch` is `#[inline(always)]`, so that it is compiled once for each set of
//! vector instructions. The compiler turns its plain loops into those.

mod index;
mod map;
mod math;
mod operators;
mod product;
mod reduce;
mod tiles;

use pulp::Arch;

use crate::access::Access;
use crate::simplify::Numbered;
use crate::tape::Instruction;
use crate::team::Team;

/// A cache line, the unit in which memory is set aside.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Line([u64; 8]);

pub(crate) fn lines(count: usize) -> Option<Vec<Line>> {
    let mut lines = Vec::new();
    lines.try_reserve_exact(count).ok()?;
    lines.resize(count, Line::default());
    Some(lines)
}

/// Where each of some buffers starts.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a>(pub &'a [*mut u8]);

// SAFETY: the kernels give each thread elements of its own to write.
unsafe impl Sync for Memory<'_> {}

impl Memory<'_> {
    #[inline(always)]
    fn start<T>(self, buffer: usize) -> *mut T {
        self.0[buffer].cast()
    }
}

/// Asks for the line that holds `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

pub(crate) struct Context<'a> {
    pub memory: Memory<'a>,
    /// By thread.
    pub scratch: Memory<'a>,
    pub arch: Arch,
    pub team: &'a Team,
}

/// The element types. A boolean is a byte, and any byte but zero is true.
trait Element: Copy + PartialOrd + Default {
    const LOWEST: Self;
    const HIGHEST: Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }
}

macro_rules! element {
    ($type:ty, $lowest:expr, $highest:expr, $plus:expr, $times:expr) => {
        impl Element for $type {
            const LOWEST: Self = $lowest;
            const HIGHEST: Self = $highest;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    };
}

element!(f32, f32::NEG_INFINITY, f32::INFINITY, std::ops::Add::add, std::ops::Mul::mul);
element!(f64, f64::NEG_INFINITY, f64::INFINITY, std::ops::Add::add, std::ops::Mul::mul);
element!(i64, i64::MIN, i64::MAX, i64::wrapping_add, i64::wrapping_mul);
element!(u8, 0, u8::MAX, Ord::max, Ord::min);

/// Calls a function with the element type of a `DType` as its first type argument.
macro_rules! by_dtype {
    ($dtype:expr, $receiver:ident.$method:ident($($argument:expr),*)) => {
        match $dtype {
            crate::tape::DType::Float32 => $receiver.$method::<f32>($($argument),*),
            crate::tape::DType::Int64 => $receiver.$method::<i64>($($argument),*),
            crate::tape::DType::Bool => $receiver.$method::<u8>($($argument),*),
        }
    };
}
use by_dtype;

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
