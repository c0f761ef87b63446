//! The element types, and choosing a loop by one.

/// The element types. A boolean is a byte, and any byte but zero is true.
pub(super) trait Element: Copy + PartialOrd + Default {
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
pub(super) use by_dtype;
