//! Value estimators as one backward recurrence, `x[t] = a[t] + b[t] * x[t + 1]`.
//!
//! `equations` gives each estimator's `a` and `b`, `scan` solves the recurrence for any of them, and `vectors`
//! holds the vector instructions. Coefficients live in registers: no intermediate array is made.

mod equations;
mod inputs;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod native;
mod scan;
#[cfg(test)]
mod tests;
mod vectors;

use std::sync::Mutex;

use equations::{Equation, Gae, Outputs, RewardToGo, Steps, Td0, TdLambda, VTrace};
use inputs::check_length;
pub use inputs::{Error, Estimator, Factor, Inputs, Shape};
pub use scan::Real;

/// Starting a thread costs as much as scanning tens of thousands of elements.
const ELEMENTS_PER_THREAD: usize = 1 << 18;

/// Fills `out`, and `target` if the estimator has one (it is empty otherwise), on at most `threads` threads.
///
/// The result does not depend on the number of threads.
pub fn estimate<T: Real>(
    estimator: Estimator,
    shape: Shape,
    inputs: &Inputs<'_, T>,
    out: &mut [T],
    target: &mut [T],
    threads: usize,
) -> Result<(), Error> {
    let len = shape.rows.saturating_mul(shape.steps).saturating_mul(shape.width);
    let steps = Steps::checked(estimator, inputs, len)?;
    check_length("out", out.len(), len)?;
    check_length("target", target.len(), if estimator.has_target() { len } else { 0 })?;
    if len == 0 {
        return Ok(());
    }
    let outputs = Outputs { out, target };
    let threads = threads.min(useful_threads(len));
    match estimator {
        Estimator::Gae => share::<T, Gae>(shape, steps, outputs, threads),
        Estimator::Td0 => share::<T, Td0>(Shape { rows: len, steps: 1, width: 1 }, steps, outputs, threads),
        Estimator::TdLambda => share::<T, TdLambda>(shape, steps, outputs, threads),
        Estimator::VTrace => share::<T, VTrace>(shape, steps, outputs, threads),
        Estimator::RewardToGo => share::<T, RewardToGo>(shape, steps, outputs, threads),
    }
    Ok(())
}

/// The most threads that arrays of `len` elements pay for.
pub fn useful_threads(len: usize) -> usize {
    (len / ELEMENTS_PER_THREAD).max(1)
}

/// Shares the rows among threads. They end with the call, so there is no pool for a fork to leave behind.
fn share<T: Real, E: Equation>(shape: Shape, steps: Steps<'_, T>, outputs: Outputs<'_, T>, threads: usize) {
    let threads = threads.min(shape.rows);
    if threads <= 1 {
        return T::solve::<E>(shape, steps, outputs);
    }
    let row = shape.steps * shape.width;
    // Whole vectors, so that TD(0) rounds each element as it does on one thread.
    let size = shape.rows.div_ceil(threads).next_multiple_of(if E::RECURRENT { 1 } else { 8 }) * row;
    let mut targets = outputs.target.chunks_mut(size);
    let parts =
        outputs.out.chunks_mut(size).map(|out| Outputs { out, target: targets.next().unwrap_or_default() });
    let queue = Mutex::new(parts.enumerate());
    let next = || queue.lock().ok()?.next();
    let work = || {
        while let Some((index, part)) = next() {
            let len = part.out.len();
            T::solve::<E>(Shape { rows: len / row, ..shape }, steps.window(index * size, len), part);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If the system refuses a thread, its part stays in the queue for the others.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
