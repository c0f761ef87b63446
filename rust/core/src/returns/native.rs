//! [`Vectors`] for AVX2 and NEON. `pulp` has the arithmetic for both; the shuffles are each one's own.

use pulp::Simd;
use pulp::bytemuck::cast;

use super::vectors::Vectors;
use crate::simd::Native;

macro_rules! vectors {
    ($real:ty, $vector:ident, $splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident; $unset:ident, $later:ident) => {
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
            fn compose(self, mut a: Self::Vector, mut b: Self::Vector) -> (Self::Vector, Self::Vector) {
                let (zero, one) = (self.$splat(0.0), self.$splat(1.0));
                for round in 0..<Self as Vectors<$real>>::COUNT.ilog2() {
                    a = self.$mul_add(b, shuffles::$later(self, round, a, zero), a);
                    b = self.$mul(b, shuffles::$later(self, round, b, one));
                }
                (a, b)
            }
        }
    };
}
vectors!(f32, f32s, splat_f32s, add_f32s, sub_f32s, mul_f32s, mul_add_f32s; unset_32, later_32);
vectors!(f64, f64s, splat_f64s, add_f64s, sub_f64s, mul_f64s, mul_add_f64s; unset_64, later_64);

/// `unset_*` widens flags to a mask. `later_*` gives each element the one that it is composed with in a round,
/// or `fill` if there is none. Shuffles across the halves of a register are slow, so those come last.
#[cfg(target_arch = "x86_64")]
mod shuffles {
    use pulp::bytemuck::{cast, pod_read_unaligned};
    use pulp::{f32x8, f64x4, u32x8};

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
    pub fn later_32(Native { avx2, .. }: Native, round: u32, value: f32x8, fill: f32x8) -> f32x8 {
        let (value, fill) = (cast(value), cast(fill));
        cast(match round {
            0 => avx2._mm256_alignr_epi8::<4>(fill, value),
            1 => avx2._mm256_alignr_epi8::<8>(fill, value),
            _ => avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_shuffle_epi32::<0>(value), fill),
        })
    }

    #[inline(always)]
    pub fn later_64(Native { avx2, .. }: Native, round: u32, value: f64x4, fill: f64x4) -> f64x4 {
        let (value, fill) = (cast(value), cast(fill));
        cast(match round {
            0 => avx2._mm256_alignr_epi8::<8>(fill, value),
            _ => avx2._mm256_permute2x128_si256::<0x31>(avx2._mm256_unpacklo_epi64(value, value), fill),
        })
    }
}

/// The same for NEON. Elements move by name, and the compiler chooses the instructions.
#[cfg(target_arch = "aarch64")]
mod shuffles {
    use pulp::bytemuck::cast;
    use pulp::{f32x4, f64x2, u32x4};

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
    pub fn later_32(_: Native, round: u32, value: f32x4, fill: f32x4) -> f32x4 {
        match round {
            0 => f32x4(value.1, value.2, value.3, fill.0),
            _ => f32x4(value.2, value.3, fill.0, fill.0),
        }
    }

    #[inline(always)]
    pub fn later_64(_: Native, _round: u32, value: f64x2, fill: f64x2) -> f64x2 {
        f64x2(value.1, fill.0)
    }
}
