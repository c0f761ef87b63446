//! The scan's arithmetic: on one number, and on a vector of them.

use std::ops::{Add, Mul, Sub};

use pulp::bytemuck::{self, Pod};

use crate::simd::Plain;

/// What the equations need of a number.
pub trait Float:
    Pod + Send + Sync + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    fn from_f64(value: f64) -> Self;
    fn exp(self) -> Self;
    fn is_finite(self) -> bool;
}

macro_rules! float {
    ($real:ty) => {
        impl Float for $real {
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
        }
    };
}
float!(f32);
float!(f64);

/// An instruction set. Holding a value of the type proves that the processor has it.
pub trait Vectors<T: Float>: Copy {
    type Vector: Pod;
    type Mask: Copy;
    const COUNT: usize = size_of::<Self::Vector>() / size_of::<T>();

    fn splat(self, value: T) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The elements whose flag, from `flags[at]` on, is zero.
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask;
    /// `value` in the elements of `mask` and zero in the others, whatever stood there.
    fn keep(self, mask: Self::Mask, value: Self::Vector) -> Self::Vector;
    /// The first element, in every element.
    fn first(self, value: Self::Vector) -> Self::Vector;
    /// Element `i` holds the map `x -> a + b * x`. Composes each element's map with those of all later elements.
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

impl<T: Float> Vectors<T> for Plain {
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
