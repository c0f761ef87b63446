//! Solves `x[t] = a[t] + b[t] * x[t + 1]`, or `x[t] = a[t]` where step `t` is done.
//!
//! Everything here is inlined into the function that enables the instruction set.

use super::equations::{Equation, Outputs, Steps};
use super::inputs::Shape;
use super::vectors::{Float, Vectors};
use crate::simd::{Plain, dispatch};

/// `f32` or `f64`.
pub trait Real: Float {
    /// Runs the scan with the widest instructions that this processor has.
    #[doc(hidden)]
    fn solve<E: Equation>(shape: Shape, steps: Steps<'_, Self>, outputs: Outputs<'_, Self>);
}

macro_rules! real {
    ($($real:ty),*) => {$(
        impl Real for $real {
            fn solve<E: Equation>(shape: Shape, steps: Steps<'_, Self>, outputs: Outputs<'_, Self>) {
                dispatch!(|simd| solve::<Self, E, _>(simd, shape, steps, outputs))
            }
        }
    )*};
}
real!(f32, f64);

#[inline(always)]
fn solve<T: Float, E: Equation, V: Vectors<T>>(simd: V, shape: Shape, steps: Steps<T>, outputs: Outputs<T>) {
    // The usual case gets its own copy of the loops, with no test of the factors inside them.
    match steps.with_constant_factors() {
        Some(steps) => solve_rows::<T, E, V>(simd, shape, steps, outputs),
        None => solve_rows::<T, E, V>(simd, shape, steps, outputs),
    }
}

#[inline(always)]
fn solve_rows<T: Float, E: Equation, V: Vectors<T>>(
    simd: V,
    shape: Shape,
    steps: Steps<T>,
    mut outputs: Outputs<T>,
) {
    let len = shape.steps * shape.width;
    if !E::RECURRENT {
        let len = shape.rows * len;
        return elementwise::<T, E, V>(simd, &steps.window(0, len), &mut outputs.window::<E>(0, len));
    }
    let mut later = vec![T::ZERO; if shape.width > 1 { shape.width } else { 0 }];
    // Last row first: memory is then read in one direction, which the hardware prefetches.
    for row in (0..shape.rows).rev() {
        let (s, o) = (&steps.window(row * len, len), &mut outputs.window::<E>(row * len, len));
        E::prepare(s, o);
        if shape.width > 1 {
            across_columns::<T, E, V>(simd, s, o, &mut later);
        } else if !along_time::<T, E, V>(simd, s, o).is_finite() {
            E::prepare(s, o);
            one_by_one::<T, E>(s, o, 0);
        }
        E::finish(s, o, shape.width);
    }
}

#[inline(always)]
fn elementwise<T: Float, E: Equation, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &mut Outputs<T>) {
    let len = o.out.len();
    for at in (0..len / V::COUNT).map(|vector| vector * V::COUNT) {
        E::emit(simd, s, o, at, E::terms(simd, s, o, at).0);
    }
    for at in len - len % V::COUNT..len {
        E::emit(Plain, s, o, at, E::terms(Plain, s, o, at).0);
    }
}

/// One step of the recurrence in every element. Nothing crosses the end of an episode, not even NaN.
#[inline(always)]
fn step<T: Float, E: Equation, V: Vectors<T>>(
    simd: V,
    s: &Steps<T>,
    o: &mut Outputs<T>,
    at: usize,
    later: V::Vector,
) -> V::Vector {
    let (a, b) = E::terms(simd, s, o, at);
    let x = simd.add(a, simd.keep(simd.unset(s.done, at), simd.mul(b, later)));
    E::emit(simd, s, o, at, x);
    x
}

/// Solves a row of width 1 from its end back to `start`, and returns `x[start]`.
#[inline(always)]
fn one_by_one<T: Float, E: Equation>(s: &Steps<T>, o: &mut Outputs<T>, start: usize) -> T {
    let len = o.out.len();
    let mut x = E::beyond(s, len - 1);
    for at in (start..len).rev() {
        x = step::<T, E, _>(Plain, s, o, at, x);
    }
    x
}

/// Solves a row of width 1 with consecutive steps in a vector, and returns `x[0]`.
///
/// The end of an episode is `b = 0` here, which stops finite numbers only. A NaN or an infinity anywhere
/// therefore reaches `x[0]`, and tells the caller to solve the row again one step at a time.
#[inline(always)]
fn along_time<T: Float, E: Equation, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &mut Outputs<T>) -> T {
    let vectors = o.out.len() / V::COUNT;
    let mut later = simd.splat(one_by_one::<T, E>(s, o, vectors * V::COUNT));
    for at in (0..vectors).rev().map(|vector| vector * V::COUNT) {
        let (a, b) = E::terms(simd, s, o, at);
        let (a, b) = simd.compose(a, simd.keep(simd.unset(s.done, at), b));
        let x = simd.mul_add(b, later, a);
        E::emit(simd, s, o, at, x);
        later = simd.first(x);
    }
    pulp::bytemuck::cast_slice(&[later])[0]
}

/// Solves a wider row with neighbouring columns in a vector. `later` has room for one `x` a column.
#[inline(always)]
fn across_columns<T: Float, E: Equation, V: Vectors<T>>(
    simd: V,
    s: &Steps<T>,
    o: &mut Outputs<T>,
    later: &mut [T],
) {
    let (len, width) = (o.out.len(), later.len());
    for (column, x) in later.iter_mut().enumerate() {
        *x = E::beyond(s, len - width + column);
    }
    for start in (0..len / width).rev().map(|time| time * width) {
        for column in (0..width / V::COUNT).map(|vector| vector * V::COUNT) {
            let x = step::<T, E, V>(simd, s, o, start + column, simd.load(later, column));
            simd.store(later, column, x);
        }
        for (column, x) in later.iter_mut().enumerate().skip(width - width % V::COUNT) {
            *x = step::<T, E, _>(Plain, s, o, start + column, *x);
        }
    }
}
