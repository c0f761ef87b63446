//! The vector instructions of the scan: AVX2 where the processor has it, NEON on ARM, else one lane.

use std::ops::{Add, Mul, Sub};

use pulp::bytemuck::{self, Pod};

use super::Shape;
use super::equations::{Equation, Outputs, Steps};
use super::scan;

/// `f32` or `f64`.
pub trait Real:
    Pod + Send + Sync + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    fn from_f64(value: f64) -> Self;
    fn exp(self) -> Self;
    fn is_finite(self) -> bool;
    /// Runs the scan with the widest instructions that this processor has.
    #[doc(hidden)]
    fn solve<E: Equation>(shape: Shape, steps: Steps<'_, Self>, outputs: Outputs<'_, Self>);
}

macro_rules! real {
    ($real:ty) => {
        impl Real for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn exp(self) -> Self {
                self.exp()
            }
            #[inline(always)]
            fn is_finite(self) -> bool {
                self.is_finite()
            }
            fn solve<E: Equation>(shape: Shape, steps: Steps<'_, Self>, outputs: Outputs<'_, Self>) {
                #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
                if let Some(lanes) = native::Native::try_new() {
                    return lanes.vectorize(
                        #[inline(always)]
                        || scan::solve::<Self, E, _>(lanes, shape, steps, outputs),
                    );
                }
                scan::solve::<Self, E, _>(OneLane, shape, steps, outputs)
            }
        }
    };
}
real!(f32);
real!(f64);

/// An instruction set. Holding a value of the type proves that the processor has it.
pub trait Lanes<T: Real>: Copy {
    type Vector: Pod;
    type Mask: Copy;
    const COUNT: usize = size_of::<Self::Vector>() / size_of::<T>();

    fn splat(self, value: T) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The lanes whose flag, from `flags[at]` on, is zero.
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask;
    /// `value` in the lanes of `mask` and zero in the others, whatever stood there.
    fn keep(self, mask: Self::Mask, value: Self::Vector) -> Self::Vector;
    /// The first lane, in every lane.
    fn first(self, value: Self::Vector) -> Self::Vector;
    /// Lane `i` holds the map `x -> a + b * x`. Composes each lane's map with those of all later lanes.
    fn compose(self, a: Self::Vector, b: Self::Vector) -> (Self::Vector, Self::Vector);

    #[inline(always)]
    fn load(self, values: &[T], at: usize) -> Self::Vector {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[at..at + Self::COUNT]))
    }

    #[inline(always)]
    fn store(self, values: &mut [T], at: usize, vector: Self::Vector) {
        values[at..at + Self::COUNT].copy_from_slice(bytemuck::cast_slice(&[vector]));
    }
}

/// Plain arithmetic: for what is left over after the last whole vector, and for any other processor.
#[derive(Clone, Copy)]
pub struct OneLane;

impl<T: Real> Lanes<T> for OneLane {
    type Vector = T;
    type Mask = bool;

    #[inline(always)]
    fn splat(self, value: T) -> T {
        value
    }
    #[inline(always)]
    fn add(self, a: T, b: T) -> T {
        a + b
    }
    #[inline(always)]
    fn sub(self, a: T, b: T) -> T {
        a - b
    }
    #[inline(always)]
    fn mul(self, a: T, b: T) -> T {
        a * b
    }
    #[inline(always)]
    fn mul_add(self, a: T, b: T, c: T) -> T {
        a * b + c
    }
    #[inline(always)]
    fn unset(self, flags: &[u8], at: usize) -> bool {
        flags[at] == 0
    }
    #[inline(always)]
    fn keep(self, mask: bool, value: T) -> T {
        std::hint::select_unpredictable(mask, value, T::ZERO)
    }
    #[inline(always)]
    fn first(self, value: T) -> T {
        value
    }
    #[inline(always)]
    fn compose(self, a: T, b: T) -> (T, T) {
        (a, b)
    }
}

/// The methods of [`Lanes`] that `pulp` has for every instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! arithmetic {
    ($real:ty, $vector:ident, $splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident) => {
        type Vector = <Self as Simd>::$vector;
        type Mask = <Self as Simd>::u32s;

        #[inline(always)]
        fn splat(self, value: $real) -> Self::Vector {
            self.$splat(value)
        }
        #[inline(always)]
        fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            self.$add(a, b)
        }
        #[inline(always)]
        fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            self.$sub(a, b)
        }
        #[inline(always)]
        fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            self.$mul(a, b)
        }
        #[inline(always)]
        fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            self.$mul_add(a, b, c)
        }
        #[inline(always)]
        fn keep(self, mask: Self::Mask, value: Self::Vector) -> Self::Vector {
            cast(self.and_u32s(mask, cast(value)))
        }
    };
}

#[cfg(target_arch = "x86_64")]
#[path = "avx2.rs"]
mod native;
#[cfg(target_arch = "aarch64")]
#[path = "neon.rs"]
mod native;
