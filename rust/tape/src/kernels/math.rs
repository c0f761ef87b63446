//! Elementary functions without branches or tables, so that a loop over one becomes vector instructions.
//! Each is within three units in the last place, and right at zeros, infinities and NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// ln 2 in two parts. The first has few bits, so that its multiples are exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// `a * b + c`: in one instruction if `FUSED`, and otherwise in two.
#[inline(always)]
pub(super) fn mul_add<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// The coefficients start with the constant term.
#[inline(always)]
fn polynomial<const FUSED: bool, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for i in (0..N - 1).rev() {
        sum = mul_add::<FUSED>(sum, x, coefficients[i]);
    }
    sum
}

/// NaN stays.
#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if low > x { low } else { x };
    if high < x { high } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// `n` and `p` such that `exp(x) = 2ⁿ (1 + p)`.
#[inline(always)]
fn exp_parts<const FUSED: bool>(x: f32) -> (i32, f32) {
    // Adding this leaves the nearest integer in the last bits.
    const SHIFT: f32 = (3 << 22) as f32;
    let shifted = mul_add::<FUSED>(x, LOG2_E, SHIFT);
    let n = shifted - SHIFT;
    let r = mul_add::<FUSED>(n, -LN_2[1], mul_add::<FUSED>(n, -LN_2[0], x));
    let tail = polynomial::<FUSED, 6>(r, [1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.]);
    (shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i32, mul_add::<FUSED>(r * r, tail, r))
}

#[inline(always)]
pub(super) fn exp<const FUSED: bool>(x: f32) -> f32 {
    let (n, p) = exp_parts::<FUSED>(clamp(x, -104.5, 89.));
    // In two steps, since 2ⁿ itself may be out of range.
    (1. + p) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

#[inline(always)]
pub(super) fn expm1<const FUSED: bool>(x: f32) -> f32 {
    let (n, p) = exp_parts::<FUSED>(clamp(x, -30., 89.));
    let half = power_of_two(n.wrapping_sub(1));
    if n == 0 { p } else { mul_add::<FUSED>(half, p, half - 0.5) * 2. }
}

#[inline(always)]
pub(super) fn tanh<const FUSED: bool>(x: f32) -> f32 {
    let doubled = 2. * x.abs();
    let (n, p) = exp_parts::<FUSED>(if 20. < doubled { 20. } else { doubled });
    let scale = power_of_two(n);
    let grown = mul_add::<FUSED>(scale, p, scale - 1.);
    (grown / (grown + 2.)).copysign(x)
}

#[inline(always)]
pub(super) fn log<const FUSED: bool>(x: f32) -> f32 {
    let (normal, lift) = if x < f32::MIN_POSITIVE { (x * (1 << 23) as f32, 23.) } else { (x, 0.) };
    // x = 2ⁿ m, with m between √½ and √2; and log m = 2 artanh s.
    let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub((n as u32) << 23)) - 1.;
    let (s, n) = (f / (2. + f), n as f32 - lift);
    let tail = s * s * polynomial::<FUSED, 4>(s * s, [2. / 3., 2. / 5., 2. / 7., 2. / 9.]);
    let small = mul_add::<FUSED>(n, LN_2[1], mul_add::<FUSED>(s, tail - f, f));
    let special = if x == 0. { f32::NEG_INFINITY } else { f32::NAN };
    let result = if x > 0. { mul_add::<FUSED>(n, LN_2[0], small) } else { special };
    if x == f32::INFINITY { x } else { result }
}

#[inline(always)]
pub(super) fn log1p<const FUSED: bool>(x: f32) -> f32 {
    let sum = 1. + x;
    let lost = (x - (sum - 1.)) / sum;
    log::<FUSED>(sum) + if lost.is_nan() { 0. } else { lost }
}

/// Least-squares fits of `erf(x) / x` in `x²` up to 1, and of `log erfc(x)` in `x - 1` from there to 4.
#[inline(always)]
pub(super) fn erf<const FUSED: bool>(x: f32) -> f32 {
    let near = [
        FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_835_97,
        -0.026_854_329,
        0.005_189_312,
        -8.018_855e-4,
        7.882_497e-5,
    ];
    let far = [
        -1.849_605_6,
        -2.638_965_4,
        -0.843_136_7,
        -0.041_419_223,
        0.009_741_133,
        -0.001_708_572_6,
        1.532_782_8e-4,
    ];
    let rest = exp::<FUSED>(polynomial::<FUSED, 7>(clamp(x.abs(), 1., 4.) - 1., far));
    if x.abs() < 1. { x * polynomial::<FUSED, 7>(x * x, near) } else { (1. - rest).copysign(x) }
}

/// The largest argument that [`sine`] reduces accurately.
pub(super) const SINE_RANGE: f32 = 1e4;

/// `sin(x + turns * π)`.
#[inline(always)]
pub(super) fn sine<const FUSED: bool>(x: f32, turns: f64) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    const SHIFT: f64 = (3u64 << 51) as f64;
    let shifted = (f64::from(x) * FRAC_1_PI + turns) + SHIFT;
    let r = (f64::from(x) - (shifted - SHIFT - turns) * PI) as f32;
    let terms = [-1. / 6., 1. / 120., -1. / 5040., 1. / 362_880., -1. / 39_916_800., 1. / 6_227_020_800.];
    let value = mul_add::<FUSED>(r * r * r, polynomial::<FUSED, 6>(r * r, terms), r);
    f32::from_bits(value.to_bits() ^ (shifted.to_bits() as u32) << 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(name: &str, ours: [fn(f32) -> f32; 2], exact: fn(f64) -> f64, range: f32) {
        let special = [0., -0., 1., -1., 88.7, 88.8, -103., f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        let all = (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special);
        for x in all.filter(|x| x.is_nan() || x.abs() <= range) {
            let wanted = exact(x.into());
            let unit = f64::from((wanted as f32).abs().next_up() - (wanted as f32).abs());
            for got in ours.map(|function| function(x)) {
                let same = got == wanted as f32 || (got.is_nan() && wanted.is_nan());
                assert!(
                    same || (f64::from(got) - wanted).abs() <= 3. * unit,
                    "{name}({x:e}) = {got:e}, not {wanted:e}"
                );
            }
        }
    }

    /// Its series, which converges everywhere.
    fn exact_erf(x: f64) -> f64 {
        if x.abs() > 5. {
            return x.signum();
        }
        let terms = std::iter::successors(Some((x, 1.)), |&(term, odd)| {
            Some((term * 2. * x * x / (odd + 2.), odd + 2.))
        });
        terms.take(120).map(|(term, _)| term).sum::<f64>() * (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI
    }

    #[test]
    fn every_function_is_within_three_units_of_double_precision() {
        let all = f32::INFINITY;
        compare("exp", [exp::<true>, exp::<false>], f64::exp, all);
        compare("expm1", [expm1::<true>, expm1::<false>], f64::exp_m1, all);
        compare("tanh", [tanh::<true>, tanh::<false>], f64::tanh, all);
        compare("log", [log::<true>, log::<false>], f64::ln, all);
        compare("log1p", [log1p::<true>, log1p::<false>], f64::ln_1p, all);
        compare("erf", [erf::<true>, erf::<false>], exact_erf, all);
        compare("sin", [|x| sine::<true>(x, 0.), |x| sine::<false>(x, 0.)], f64::sin, SINE_RANGE);
        compare("cos", [|x| sine::<true>(x, 0.5), |x| sine::<false>(x, 0.5)], f64::cos, SINE_RANGE);
    }
}
