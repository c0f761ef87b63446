//! [`Lanes`] for AVX2 with FMA.

use std::arch::x86_64::__m256i;

use pulp::Simd;
use pulp::bytemuck::{cast, pod_read_unaligned};
pub use pulp::x86::V3 as Native;

use super::Lanes;

/// Moves each half of `value` down by `BYTES`, and fills its top from `fill`.
#[inline(always)]
fn down_within_halves<const BYTES: i32>(simd: Native, value: __m256i, fill: __m256i) -> __m256i {
    simd.avx2._mm256_alignr_epi8::<BYTES>(fill, value)
}

/// The upper half of `value` in the lower half, and `fill` above it.
#[inline(always)]
fn down_a_half(simd: Native, value: __m256i, fill: __m256i) -> __m256i {
    simd.avx2._mm256_permute2x128_si256::<0x31>(value, fill)
}

impl Lanes<f32> for Native {
    arithmetic!(f32, f32s, splat_f32s, add_f32s, sub_f32s, mul_f32s, mul_add_f32s);

    #[inline(always)]
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask {
        let bytes: u64 = pod_read_unaligned(&flags[at..at + 8]);
        let wide = self.avx2._mm256_cvtepu8_epi32(cast([bytes, 0]));
        cast(self.avx2._mm256_cmpeq_epi32(wide, cast([0u32; 8])))
    }

    #[inline(always)]
    fn first(self, value: Self::Vector) -> Self::Vector {
        self.splat_f32s(value.0)
    }

    // Shuffles across the halves of a register are slow, so each half is composed by itself first.
    #[inline(always)]
    fn compose(self, mut a: Self::Vector, mut b: Self::Vector) -> (Self::Vector, Self::Vector) {
        let (zero, one) = (cast([0.0f32; 8]), cast([1.0f32; 8]));
        a = self.mul_add_f32s(b, cast(down_within_halves::<4>(self, cast(a), zero)), a);
        b = self.mul_f32s(b, cast(down_within_halves::<4>(self, cast(b), one)));
        a = self.mul_add_f32s(b, cast(down_within_halves::<8>(self, cast(a), zero)), a);
        b = self.mul_f32s(b, cast(down_within_halves::<8>(self, cast(b), one)));
        let upper_a = down_a_half(self, self.avx2._mm256_shuffle_epi32::<0>(cast(a)), zero);
        let upper_b = down_a_half(self, self.avx2._mm256_shuffle_epi32::<0>(cast(b)), one);
        (self.mul_add_f32s(b, cast(upper_a), a), self.mul_f32s(b, cast(upper_b)))
    }
}

impl Lanes<f64> for Native {
    arithmetic!(f64, f64s, splat_f64s, add_f64s, sub_f64s, mul_f64s, mul_add_f64s);

    #[inline(always)]
    fn unset(self, flags: &[u8], at: usize) -> Self::Mask {
        let bytes: u32 = pod_read_unaligned(&flags[at..at + 4]);
        let wide = self.avx2._mm256_cvtepu8_epi64(cast([bytes, 0, 0, 0]));
        cast(self.avx2._mm256_cmpeq_epi64(wide, cast([0u64; 4])))
    }

    #[inline(always)]
    fn first(self, value: Self::Vector) -> Self::Vector {
        self.splat_f64s(value.0)
    }

    #[inline(always)]
    fn compose(self, mut a: Self::Vector, mut b: Self::Vector) -> (Self::Vector, Self::Vector) {
        let (zero, one) = (cast([0.0f64; 4]), cast([1.0f64; 4]));
        a = self.mul_add_f64s(b, cast(down_within_halves::<8>(self, cast(a), zero)), a);
        b = self.mul_f64s(b, cast(down_within_halves::<8>(self, cast(b), one)));
        let upper_a = down_a_half(self, self.avx2._mm256_unpacklo_epi64(cast(a), cast(a)), zero);
        let upper_b = down_a_half(self, self.avx2._mm256_unpacklo_epi64(cast(b), cast(b)), one);
        (self.mul_add_f64s(b, cast(upper_a), a), self.mul_f64s(b, cast(upper_b)))
    }
}
