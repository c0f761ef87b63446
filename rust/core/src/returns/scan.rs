//! Solves `x[t] = a[t] + b[t] * x[t + 1]`, or `x[t] = a[t]` where step `t` is done.
//!
//! Everything here is inlined into the function that enables the instruction set.

use super::Shape;
use super::equations::{Equation, Outputs, Steps};
use super::lanes::{Lanes, OneLane, Real};

#[inline(always)]
pub fn solve<T: Real, E: Equation, L: Lanes<T>>(
    lanes: L,
    shape: Shape,
    steps: Steps<T>,
    outputs: Outputs<T>,
) {
    // The usual case gets its own copy of the loops, with no test of the factors inside them.
    match steps.with_constant_factors() {
        Some(steps) => solve_rows::<T, E, L>(lanes, shape, steps, outputs),
        None => solve_rows::<T, E, L>(lanes, shape, steps, outputs),
    }
}

#[inline(always)]
fn solve_rows<T: Real, E: Equation, L: Lanes<T>>(
    lanes: L,
    shape: Shape,
    steps: Steps<T>,
    mut outputs: Outputs<T>,
) {
    let len = shape.steps * shape.width;
    if !E::RECURRENT {
        let len = shape.rows * len;
        return elementwise::<T, E, L>(lanes, &steps.window(0, len), &mut outputs.window::<E>(0, len));
    }
    let mut later = vec![T::ZERO; if shape.width > 1 { shape.width } else { 0 }];
    // Last row first: memory is then read in one direction, which the hardware prefetches.
    for row in (0..shape.rows).rev() {
        let (s, o) = (&steps.window(row * len, len), &mut outputs.window::<E>(row * len, len));
        E::prepare(s, o);
        if shape.width > 1 {
            across_columns::<T, E, L>(lanes, s, o, &mut later);
        } else if !along_time::<T, E, L>(lanes, s, o).is_finite() {
            E::prepare(s, o);
            one_by_one::<T, E>(s, o, 0);
        }
        E::finish(s, o, shape.width);
    }
}

#[inline(always)]
fn elementwise<T: Real, E: Equation, L: Lanes<T>>(lanes: L, s: &Steps<T>, o: &mut Outputs<T>) {
    let len = o.out.len();
    for at in (0..len / L::COUNT).map(|vector| vector * L::COUNT) {
        E::emit(lanes, s, o, at, E::terms(lanes, s, o, at).0);
    }
    for at in len - len % L::COUNT..len {
        E::emit(OneLane, s, o, at, E::terms(OneLane, s, o, at).0);
    }
}

/// One step of the recurrence in every lane. Nothing crosses the end of an episode, not even NaN.
#[inline(always)]
fn step<T: Real, E: Equation, L: Lanes<T>>(
    lanes: L,
    s: &Steps<T>,
    o: &mut Outputs<T>,
    at: usize,
    later: L::Vector,
) -> L::Vector {
    let (a, b) = E::terms(lanes, s, o, at);
    let x = lanes.add(a, lanes.keep(lanes.unset(s.done, at), lanes.mul(b, later)));
    E::emit(lanes, s, o, at, x);
    x
}

/// Solves a row of width 1 from its end back to `start`, and returns `x[start]`.
#[inline(always)]
fn one_by_one<T: Real, E: Equation>(s: &Steps<T>, o: &mut Outputs<T>, start: usize) -> T {
    let len = o.out.len();
    let mut x = E::beyond(s, len - 1);
    for at in (start..len).rev() {
        x = step::<T, E, _>(OneLane, s, o, at, x);
    }
    x
}

/// Solves a row of width 1 with consecutive steps in the lanes, and returns `x[0]`.
///
/// The end of an episode is `b = 0` here, which stops finite numbers only. A NaN or an infinity anywhere
/// therefore reaches `x[0]`, and tells the caller to solve the row again one step at a time.
#[inline(always)]
fn along_time<T: Real, E: Equation, L: Lanes<T>>(lanes: L, s: &Steps<T>, o: &mut Outputs<T>) -> T {
    let vectors = o.out.len() / L::COUNT;
    let mut later = lanes.splat(one_by_one::<T, E>(s, o, vectors * L::COUNT));
    for at in (0..vectors).rev().map(|vector| vector * L::COUNT) {
        let (a, b) = E::terms(lanes, s, o, at);
        let (a, b) = lanes.compose(a, lanes.keep(lanes.unset(s.done, at), b));
        let x = lanes.mul_add(b, later, a);
        E::emit(lanes, s, o, at, x);
        later = lanes.first(x);
    }
    pulp::bytemuck::cast_slice(&[later])[0]
}

/// Solves a wider row with neighbouring columns in the lanes. `later` has room for one `x` a column.
#[inline(always)]
fn across_columns<T: Real, E: Equation, L: Lanes<T>>(
    lanes: L,
    s: &Steps<T>,
    o: &mut Outputs<T>,
    later: &mut [T],
) {
    let (len, width) = (o.out.len(), later.len());
    for (column, x) in later.iter_mut().enumerate() {
        *x = E::beyond(s, len - width + column);
    }
    for start in (0..len / width).rev().map(|time| time * width) {
        for column in (0..width / L::COUNT).map(|vector| vector * L::COUNT) {
            let x = step::<T, E, L>(lanes, s, o, start + column, lanes.load(later, column));
            lanes.store(later, column, x);
        }
        for (column, x) in later.iter_mut().enumerate().skip(width - width % L::COUNT) {
            *x = step::<T, E, _>(OneLane, s, o, start + column, *x);
        }
    }
}
