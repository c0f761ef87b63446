//! The arithmetic on one block of the priority tree, in plain Rust and in AVX2. Both give the same totals.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128, __m256, __m256i, _CMP_LE_OQ};

#[cfg(target_arch = "x86_64")]
use pulp::bytemuck::cast;

use crate::simd::Plain;

/// In a leaf's low half: the slot has a row.
pub(super) const PRESENT: u32 = 1 << 31;
/// A minimum is kept as this less its bits, so that zero is neutral for it too and the largest value wins.
pub(super) const INFINITY: u32 = 0x7F80_0000;

pub(super) trait Blocks: Copy {
    /// Picks one of sixteen floats in proportion to its weight, by `fraction` in `0..1`. They are laid end to
    /// end in the order 0, 4, 8, 12, 1, 5 and so on, which lets vectors add them up.
    #[inline(always)]
    fn choose(self, weights: [u32; 16], fraction: f64) -> usize {
        let wide = |i: usize| f64::from(f32::from_bits(weights[i]));
        let pick = |[a, b, c, _]: [f64; 4], point: f64| {
            let below = [0.0, a, a + b, a + b + c];
            let index = usize::from(below[1] <= point)
                + usize::from(below[2] <= point)
                + usize::from(below[3] <= point);
            (index, point - below[index])
        };
        let columns: [f64; 4] =
            std::array::from_fn(|i| (wide(i) + wide(i + 4)) + (wide(i + 8) + wide(i + 12)));
        let (column, point) = pick(columns, fraction * (columns[0] + columns[1] + columns[2] + columns[3]));
        index_of((4 * column + pick(std::array::from_fn(|i| wide(column + 4 * i)), point).0) as u32)
    }

    /// The bits of a block's sum, minimum and maximum. In the lowest level `rest` is sixteen leaves, of which
    /// one that can never be drawn has no say in the minimum. Floats that are not negative compare as their bits.
    #[inline(always)]
    fn totals(self, masses: [u32; 16], rest: [u32; 32], lowest: bool) -> [u32; 3] {
        let pair = |i: usize| f32::from_bits(masses[i]) + f32::from_bits(masses[i + 8]);
        let four = |i: usize| pair(i) + pair(i + 4);
        let (mut least, mut greatest) = (0, 0);
        for i in 0..16 {
            let (leaf, priority) = (rest[2 * i], rest[2 * i] & !PRESENT);
            let drawn =
                if masses[i] != 0 && leaf & PRESENT != 0 { INFINITY.wrapping_sub(priority) } else { 0 };
            least = least.max(if lowest { drawn } else { rest[i] });
            greatest = greatest.max(if lowest { priority } else { rest[16 + i] });
        }
        [((four(0) + four(2)) + (four(1) + four(3))).to_bits(), least, greatest]
    }
}

/// From a place in the order of `choose` to the index there.
#[inline(always)]
fn index_of(rank: u32) -> usize {
    let rank = rank.min(15) as usize;
    rank / 4 + rank % 4 * 4
}

impl Blocks for Plain {}

#[cfg(target_arch = "aarch64")]
impl Blocks for crate::simd::Native {}

#[cfg(target_arch = "x86_64")]
impl Blocks for crate::simd::Native {
    #[inline(always)]
    fn choose(self, weights: [u32; 16], fraction: f64) -> usize {
        let Self { avx, avx2, .. } = self;
        let [a, b, c, d] = cast::<_, [__m128; 4]>(weights);
        let first = avx._mm256_cvtps_pd(a);
        let second = avx._mm256_add_pd(first, avx._mm256_cvtps_pd(b));
        let third = avx._mm256_add_pd(second, avx._mm256_cvtps_pd(c));
        let columns = avx._mm256_add_pd(third, avx._mm256_cvtps_pd(d));
        // Running sums across the columns.
        let zero = avx._mm256_setzero_pd();
        let pairs = avx._mm256_add_pd(columns, avx._mm256_unpacklo_pd(zero, columns));
        let carry = avx._mm256_permute_pd::<0b1111>(avx._mm256_permute2f128_pd::<0x08>(pairs, pairs));
        let through = avx._mm256_add_pd(pairs, carry);
        let before = avx._mm256_blend_pd::<1>(avx2._mm256_permute4x64_pd::<0b1001_0000>(through), zero);
        let point =
            avx._mm256_mul_pd(avx._mm256_set1_pd(fraction), avx2._mm256_permute4x64_pd::<0xFF>(through));
        let mut passed = 0;
        for end in [
            avx._mm256_add_pd(before, first),
            avx._mm256_add_pd(before, second),
            avx._mm256_add_pd(before, third),
            through,
        ] {
            passed = passed << 4 | avx._mm256_movemask_pd(avx._mm256_cmp_pd::<_CMP_LE_OQ>(end, point));
        }
        index_of(passed.count_ones())
    }

    #[inline(always)]
    fn totals(self, masses: [u32; 16], rest: [u32; 32], lowest: bool) -> [u32; 3] {
        let Self { sse, sse3, avx, avx2, .. } = self;
        let masses = cast::<_, [__m256i; 2]>(masses);
        let mut rest = cast::<_, [__m256i; 4]>(rest);
        if lowest {
            let leaves = cast::<_, [__m256; 4]>(rest);
            for half in 0..2 {
                let lows = avx._mm256_shuffle_ps::<0x88>(leaves[2 * half], leaves[2 * half + 1]);
                let lows = avx2._mm256_permute4x64_epi64::<0xD8>(avx._mm256_castps_si256(lows));
                let priorities = avx2._mm256_and_si256(lows, avx._mm256_set1_epi32(!PRESENT as i32));
                let massless = avx2._mm256_cmpeq_epi32(masses[half], avx._mm256_setzero_si256());
                let drawn = avx2._mm256_andnot_si256(massless, avx2._mm256_srai_epi32::<31>(lows));
                rest[half] = avx2._mm256_and_si256(
                    drawn,
                    avx2._mm256_sub_epi32(avx._mm256_set1_epi32(INFINITY as i32), priorities),
                );
                rest[2 + half] = priorities;
            }
        }
        let eight = avx._mm256_add_ps(avx._mm256_castsi256_ps(masses[0]), avx._mm256_castsi256_ps(masses[1]));
        let four = sse._mm_add_ps(avx._mm256_castps256_ps128(eight), avx._mm256_extractf128_ps::<1>(eight));
        let two = sse._mm_add_ps(four, sse._mm_movehl_ps(four, four));
        let sum = sse._mm_cvtss_f32(sse._mm_add_ss(two, sse3._mm_movehdup_ps(two)));
        // The minima in the low half of one vector, and the maxima in its high half.
        let (least, greatest) =
            (avx2._mm256_max_epu32(rest[0], rest[1]), avx2._mm256_max_epu32(rest[2], rest[3]));
        let both = avx2._mm256_max_epu32(
            avx2._mm256_permute2x128_si256::<0x20>(least, greatest),
            avx2._mm256_permute2x128_si256::<0x31>(least, greatest),
        );
        let both = avx2._mm256_max_epu32(both, avx2._mm256_shuffle_epi32::<0x4E>(both));
        let both: [u32; 8] = cast(avx2._mm256_max_epu32(both, avx2._mm256_shuffle_epi32::<0xB1>(both)));
        [sum.to_bits(), both[0], both[4]]
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn compare(simd: impl Blocks) {
        let mut random = crate::random::Random::seed_from_u64(0);
        for _ in 0..2000 {
            let weights = [(); 16].map(|()| random.random_range(-50..100).max(0) as f32);
            let (bits, rest, fraction) =
                (weights.map(f32::to_bits), random.random::<[u32; 32]>(), random.random::<f64>());
            let mut left = fraction * f64::from(weights.iter().sum::<f32>());
            let expected = (0..16).map(index_of).find(|&index| {
                left -= f64::from(weights[index]);
                left < 0.0
            });
            assert_eq!([simd.choose(bits, fraction), Plain.choose(bits, fraction)].map(Some), [expected; 2]);
            let masses = weights.map(|weight| (weight * 0.37).to_bits());
            for lowest in [false, true] {
                assert_eq!(simd.totals(masses, rest, lowest), Plain.totals(masses, rest, lowest));
            }
        }
    }

    #[test]
    fn the_vector_and_plain_forms_agree_with_a_loop() {
        crate::simd::dispatch!(|simd| compare(simd));
    }
}
