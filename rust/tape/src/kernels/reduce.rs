//! Reductions and scans.

use pulp::{Simd, WithSimd};

use super::element::{Element, by_dtype};
use super::memory::{Context, Memory};
use crate::access::Access;
use crate::tape::{DType, ReduceOp, View};

/// The values that are accumulated side by side.
const WIDTH: usize = 64;
/// A running sum takes this many terms before it is added to the total, which bounds its rounding error.
const TERMS: usize = 256;

pub(crate) struct Reduce {
    op: ReduceOp,
    out: Access,
    kept: Access,
    /// From the start of one output's elements.
    reduced: Access,
}

/// A way to combine elements, as a type, so that each gets loops of its own.
trait Fold<T> {
    fn start() -> T;
    fn fold(a: T, b: T) -> T;
}

macro_rules! fold {
    ($name:ident, $start:expr, $method:ident) => {
        struct $name;

        impl<T: Element> Fold<T> for $name {
            #[inline(always)]
            fn start() -> T {
                $start
            }

            #[inline(always)]
            fn fold(a: T, b: T) -> T {
                a.$method(b)
            }
        }
    };
}

fold!(Sum, T::default(), plus);
fold!(Max, T::LOWEST, larger);
fold!(Min, T::HIGHEST, smaller);

/// Folds `len` elements into as many of `into`.
#[inline(always)]
unsafe fn fold_into<T: Element, F: Fold<T>>(
    into: &mut [T; WIDTH],
    from: *const T,
    stride: usize,
    len: usize,
) {
    unsafe {
        if stride == 1 && len == WIDTH {
            for (i, each) in into.iter_mut().enumerate() {
                *each = F::fold(*each, *from.add(i));
            }
        } else if stride == 1 {
            for (i, each) in into[..len].iter_mut().enumerate() {
                *each = F::fold(*each, *from.add(i));
            }
        } else {
            for (i, each) in into[..len].iter_mut().enumerate() {
                *each = F::fold(*each, *from.add(i * stride));
            }
        }
    }
}

/// `WIDTH` running results, each in two levels.
struct Lanes<T> {
    recent: [T; WIDTH],
    total: [T; WIDTH],
    terms: usize,
}

impl<T: Element> Lanes<T> {
    #[inline(always)]
    fn new<F: Fold<T>>() -> Self {
        Self { recent: [F::start(); WIDTH], total: [F::start(); WIDTH], terms: 0 }
    }

    #[inline(always)]
    unsafe fn take<F: Fold<T>>(&mut self, from: *const T, stride: usize, len: usize) {
        unsafe { fold_into::<T, F>(&mut self.recent, from, stride, len) };
        self.terms += 1;
        if self.terms.is_multiple_of(TERMS) {
            self.total = self.results::<F>();
            self.recent = [F::start(); WIDTH];
        }
    }

    #[inline(always)]
    fn results<F: Fold<T>>(&self) -> [T; WIDTH] {
        let mut results = self.recent;
        // SAFETY: `WIDTH` elements.
        unsafe { fold_into::<T, F>(&mut results, self.total.as_ptr(), 1, WIDTH) };
        results
    }
}

impl Reduce {
    pub fn new(op: ReduceOp, out: &View, input: &View) -> Self {
        let cut = out.shape.len();
        let mut reduced = Access::over(input, cut..input.shape.len());
        reduced.offset = 0;
        Self { op, out: Access::of(out), kept: Access::over(input, 0..cut), reduced }
    }

    pub unsafe fn run(&self, context: &Context) {
        struct Call<'a>(&'a Reduce, Memory<'a>);

        impl WithSimd for Call<'_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, _: S) {
                let Self(reduce, memory) = self;
                unsafe { by_dtype!(reduce.kept.dtype, reduce.run_as(memory)) }
            }
        }

        context.arch.dispatch(Call(self, context.memory));
    }

    #[inline(always)]
    unsafe fn run_as<T: Element>(&self, memory: Memory) {
        unsafe {
            match self.op {
                ReduceOp::Sum => self.fold::<T, Sum>(memory),
                ReduceOp::Max => self.fold::<T, Max>(memory),
                ReduceOp::Min => self.fold::<T, Min>(memory),
                ReduceOp::Argmax => self.find::<T>(memory, T::gt),
                ReduceOp::Argmin => self.find::<T>(memory, T::lt),
            }
        }
    }

    #[inline(always)]
    unsafe fn fold<T: Element, F: Fold<T>>(&self, memory: Memory) {
        let input = memory.start::<T>(self.kept.buffer);
        let ((outputs, apart), (terms, stride)) = (self.kept.inner(), self.reduced.inner());
        unsafe {
            let out = memory.start::<T>(self.out.buffer).add(self.out.offset);
            if terms >= 32 && (stride == 1 || outputs < 4) {
                // The lanes share one output.
                for (place, first) in self.kept.offsets().enumerate() {
                    let mut lanes = Lanes::new::<F>();
                    for run in self.reduced.runs(0, self.reduced.count()) {
                        for done in (0..run.len).step_by(WIDTH) {
                            let from = input.add(first + run.offset + done * stride);
                            lanes.take::<F>(from, stride, WIDTH.min(run.len - done));
                        }
                    }
                    let mut results = lanes.results::<F>();
                    for half in [32, 16, 8, 4, 2, 1] {
                        for i in 0..half {
                            results[i] = F::fold(results[i], results[i + half]);
                        }
                    }
                    *out.add(place) = results[0];
                }
                return;
            }
            // Each lane is one output.
            for run in self.kept.runs(0, self.kept.count()) {
                for done in (0..run.len).step_by(WIDTH) {
                    let (mut lanes, len) = (Lanes::new::<F>(), WIDTH.min(run.len - done));
                    for term in self.reduced.offsets() {
                        lanes.take::<F>(input.add(run.offset + done * apart + term), apart, len);
                    }
                    out.add(run.done + done).copy_from_nonoverlapping(lanes.results::<F>().as_ptr(), len);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn find<T: Element>(&self, memory: Memory, beats: impl Fn(&T, &T) -> bool) {
        let input = memory.start::<T>(self.kept.buffer);
        unsafe {
            let out = memory.start::<i64>(self.out.buffer).add(self.out.offset);
            for (place, first) in self.kept.offsets().enumerate() {
                let (mut best, mut found) = (*input.add(first), 0);
                for (position, offset) in self.reduced.offsets().enumerate() {
                    let value = *input.add(first + offset);
                    if beats(&value, &best) | (value.is_nan() & !best.is_nan()) {
                        (best, found) = (value, position);
                    }
                }
                *out.add(place) = found as i64;
            }
        }
    }
}

pub(crate) struct Scan {
    /// For the output, `a`, `b` and the ends: where each sequence starts, and the stride of time.
    operands: [(Access, usize); 4],
    steps: usize,
    forward: bool,
}

impl Scan {
    pub fn new(views: [&View; 4], forward: bool) -> Self {
        let last = views[0].shape.len() - 1;
        let operands = views.map(|view| (Access::over(view, 0..last), view.strides[last]));
        Self { operands, steps: views[0].shape[last], forward }
    }

    pub unsafe fn run(&self, memory: Memory) {
        unsafe {
            match self.operands[0].0.dtype {
                DType::Int64 => self.run_as::<i64, i64>(memory, |value| value),
                // In single precision, a long cumulative sum would drift by whole percents.
                _ => self.run_as::<f32, f64>(memory, |value| value as f32),
            }
        }
    }

    unsafe fn run_as<T: Copy, Wide: Element + From<T>>(&self, memory: Memory, narrow: impl Fn(Wide) -> T) {
        let [out, a, b, ends] = &self.operands;
        let starts = out.0.offsets().zip(a.0.offsets()).zip(b.0.offsets()).zip(ends.0.offsets());
        for (((out_start, a_start), b_start), ends_start) in starts {
            let mut later = Wide::default();
            for step in 0..self.steps {
                let t = if self.forward { step } else { self.steps - 1 - step };
                unsafe {
                    let at = |(access, stride): &(Access, usize), start: usize| {
                        memory.start::<T>(access.buffer).add(start + t * stride)
                    };
                    let ended =
                        step == 0 || *memory.start::<u8>(ends.0.buffer).add(ends_start + t * ends.1) != 0;
                    let now = Wide::from(*at(a, a_start));
                    later = if ended { now } else { now.plus(Wide::from(*at(b, b_start)).times(later)) };
                    *at(out, out_start) = narrow(later);
                }
            }
        }
    }
}
