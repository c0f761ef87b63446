//! [`Vectors`] for AVX2 and NEON. `pulp` has the arithmetic for both; the shuffles are each one's own.

use pulp::Simd;
use pulp::bytemuck::cast;

use super::vectors::Vectors;
use crate::simd::Native;

macro_rules! vectors {
    ($real:ty, $vector:ident, $splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident; $unset:ident, $compose:ident) => {
        impl Vectors<$real> for Native {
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
            fn unset(self, flags: &[u8], at: usize) -> Self::Mask {
                shuffles::$unset(self, &flags[at..at + <Self as Vectors<$real>>::COUNT])
            }
            #[inline(always)]
            fn keep(self, mask: Self::Mask, value: Self::Vector) -> Self::Vector {
                cast(self.and_u32s(mask, cast(value)))
            }
            #[inline(always)]
            fn first(self, value: Self::Vector) -> Self::Vector {
                self.$splat(value.0)
            }
            #[inline(always)]
            fn compose(self, a: Self::Vector, b: Self::Vector) -> (Self::Vector, Self::Vector) {
                shuffles::$compose(self, a, b)
            }
        }
    };
}
vectors!(f32, f32s, splat_f32s, add_f32s, sub_f32s, mul_f32s, mul_add_f32s; unset_32, compose_32);
vectors!(f64, f64s, splat_f64s, add_f64s, sub_f64s, mul_f64s, mul_add_f64s; unset_64, compose_64);

/// `unset` and `compose` for AVX2. Shuffles across the halves of a register are slow, so each half is composed by
/// itself first.
#[cfg(target_arch = "x86_64")]
mod shuffles {
    use pulp::bytemuck::{cast, pod_read_unaligned};
    use pulp::{Simd, f32x8, f64x4, u32x8};

    use crate::simd::Native;

    #[inline(always)]
    pub fn unset_32(Native { avx2, .. }: Native, flags: &[u8]) -> u32x8 {
        let wide = avx2._mm256_cvtepu8_epi32(cast([pod_read_unaligned::<u64>(flags), 0]));
        cast(avx2._mm256_cmpeq_epi32(wide, cast([0u32; 8])))
    }

    #[inline(always)]
    pub fn unset_64(Native { avx2, .. }: Native, flags: &[u8]) -> u32x8 {
        let wide = avx2._mm256_cvtepu8_epi64(cast([pod_read_unaligned::<u32>(flags), 0, 0, 0]));
        cast(avx2._mm256_cmpeq_epi64(wide, cast([0u64; 4])))
    }

    #[inline(always)]
    pub fn compose_32(simd: Native, mut a: f32x8, mut b: f32x8) -> (f32x8, f32x8) {
        let (avx2, zero, one) = (simd.avx2, cast([0.0f32; 8]), cast([1.0f32; 8]));
        a = simd.mul_add_f32s(b, cast(avx2._mm256_alignr_epi8::<4>(zero, cast(a))), a);
        b = simd.mul_f32s(b, cast(avx2._mm256_alignr_epi8::<4>(one, cast(b))));
        a = simd.mul_add_f32s(b, cast(avx2._mm256_alignr_epi8::<8>(zero, cast(a))), a);
        b = simd.mul_f32s(b, cast(avx2._mm256_alignr_epi8::<8>(one, cast(b))));
        let upper_a = avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_shuffle_epi32::<0>(cast(a)), zero);
        let upper_b = avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_shuffle_epi32::<0>(cast(b)), one);
        (simd.mul_add_f32s(b, cast(upper_a), a), simd.mul_f32s(b, cast(upper_b)))
    }

    #[inline(always)]
    pub fn compose_64(simd: Native, mut a: f64x4, mut b: f64x4) -> (f64x4, f64x4) {
        let (avx2, zero, one) = (simd.avx2, cast([0.0f64; 4]), cast([1.0f64; 4]));
        a = simd.mul_add_f64s(b, cast(avx2._mm256_alignr_epi8::<8>(zero, cast(a))), a);
        b = simd.mul_f64s(b, cast(avx2._mm256_alignr_epi8::<8>(one, cast(b))));
        let upper_a =
            avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_unpacklo_epi64(cast(a), cast(a)), zero);
        let upper_b =
            avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_unpacklo_epi64(cast(b), cast(b)), one);
        (simd.mul_add_f64s(b, cast(upper_a), a), simd.mul_f64s(b, cast(upper_b)))
    }
}

/// The same for NEON. Elements move by name, and the compiler chooses the instructions.
#[cfg(target_arch = "aarch64")]
mod shuffles {
    use pulp::bytemuck::cast;
    use pulp::{Simd, f32x4, f64x2, u32x4};

    use crate::simd::Native;

    #[inline(always)]
    pub fn unset_32(_: Native, flags: &[u8]) -> u32x4 {
        cast::<[u32; 4], _>(std::array::from_fn(|at| if flags[at] == 0 { u32::MAX } else { 0 }))
    }

    #[inline(always)]
    pub fn unset_64(_: Native, flags: &[u8]) -> u32x4 {
        cast::<[u64; 2], _>(std::array::from_fn(|at| if flags[at] == 0 { u64::MAX } else { 0 }))
    }

    #[inline(always)]
    pub fn compose_32(simd: Native, mut a: f32x4, mut b: f32x4) -> (f32x4, f32x4) {
        a = simd.mul_add_f32s(b, f32x4(a.1, a.2, a.3, 0.0), a);
        b = simd.mul_f32s(b, f32x4(b.1, b.2, b.3, 1.0));
        (simd.mul_add_f32s(b, f32x4(a.2, a.3, 0.0, 0.0), a), simd.mul_f32s(b, f32x4(b.2, b.3, 1.0, 1.0)))
    }

    #[inline(always)]
    pub fn compose_64(simd: Native, a: f64x2, b: f64x2) -> (f64x2, f64x2) {
        (simd.mul_add_f64s(b, f64x2(a.1, 0.0), a), simd.mul_f64s(b, f64x2(b.1, 1.0)))
    }
}
