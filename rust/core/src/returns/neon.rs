//! [`Lanes`] for NEON. Lanes move by name, and the compiler chooses the shuffles.

use pulp::aarch64::Neon;
use pulp::bytemuck::cast;
use pulp::{Simd, f32x4, f64x2};

use super::Lanes;

pub type Native = Neon;

impl Lanes<f32> for Native {
    arithmetic!(f32, f32s, splat_f32s, add_f32s, sub_f32s, mul_f32s, mul_add_f32s);

    #[inline(always)]
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask {
        let flags = &flags[at..at + 4];
        cast::<[u32; 4], _>(std::array::from_fn(|lane| if flags[lane] == 0 { u32::MAX } else { 0 }))
    }

    #[inline(always)]
    fn first(self, value: Self::Vector) -> Self::Vector {
        self.splat_f32s(value.0)
    }

    #[inline(always)]
    fn compose(self, mut a: Self::Vector, mut b: Self::Vector) -> (Self::Vector, Self::Vector) {
        a = self.mul_add_f32s(b, f32x4(a.1, a.2, a.3, 0.0), a);
        b = self.mul_f32s(b, f32x4(b.1, b.2, b.3, 1.0));
        (self.mul_add_f32s(b, f32x4(a.2, a.3, 0.0, 0.0), a), self.mul_f32s(b, f32x4(b.2, b.3, 1.0, 1.0)))
    }
}

impl Lanes<f64> for Native {
    arithmetic!(f64, f64s, splat_f64s, add_f64s, sub_f64s, mul_f64s, mul_add_f64s);

    #[inline(always)]
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask {
        let flags = &flags[at..at + 2];
        cast::<[u64; 2], _>(std::array::from_fn(|lane| if flags[lane] == 0 { u64::MAX } else { 0 }))
    }

    #[inline(always)]
    fn first(self, value: Self::Vector) -> Self::Vector {
        self.splat_f64s(value.0)
    }

    #[inline(always)]
    fn compose(self, a: Self::Vector, b: Self::Vector) -> (Self::Vector, Self::Vector) {
        (self.mul_add_f64s(b, f64x2(a.1, 0.0), a), self.mul_f64s(b, f64x2(b.1, 1.0)))
    }
}
