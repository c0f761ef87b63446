//! The one way to vector instructions: `pulp`'s proof that the processor has them, and its safe wrappers.

#[cfg(target_arch = "aarch64")]
pub use pulp::aarch64::Neon as Native;
/// AVX2 with FMA.
#[cfg(target_arch = "x86_64")]
pub use pulp::x86::V3 as Native;

/// No vector instructions: for what is left over after the last whole vector, and for any other processor.
#[derive(Clone, Copy)]
pub struct Plain;

/// Evaluates `$work` with `$simd` as `Native` if the processor has that, and else as `Plain`. Whatever it
/// calls must be `#[inline(always)]`, or it is compiled without those instructions.
macro_rules! dispatch {
    (|$simd:ident| $work:expr) => {
        'done: {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            if let Some($simd) = $crate::simd::Native::try_new() {
                break 'done $simd.vectorize(
                    #[inline(always)]
                    || $work,
                );
            }
            let $simd = $crate::simd::Plain;
            $work
        }
    };
}
pub(crate) use dispatch;
