//! One elementwise operation on one block of values.

use super::element::Element;
use super::math::{self, SINE_RANGE};
use crate::tape::MapOp;

/// Which of an operation's values are integers. The others are floats.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ints {
    pub result: bool,
    /// The last operand, which is like all the others but a condition.
    pub operands: bool,
}

#[inline(always)]
fn flag(holds: bool) -> f32 {
    if holds { 1. } else { 0. }
}

/// By bits: the compiler would choose between the two addresses, one element at a time.
#[inline(always)]
fn select(condition: f32, a: f32, b: f32) -> f32 {
    let mask = u32::from(condition != 0.).wrapping_neg();
    f32::from_bits(a.to_bits() & mask | b.to_bits() & !mask)
}

/// Values are taken this many at a time.
pub(super) const CHUNK: usize = 32;

/// Where an operand's values start, and the distance from each chunk to the next: a chunk, or zero if it
/// repeats.
pub(super) type Input = (*mut u8, usize);

macro_rules! each {
    ($out:ident: $result:ty, $len:ident, $($name:ident: $type:ty),+ => $value:expr) => {{
        let mut out = $out.cast::<$result>();
        $(let mut $name = ($name.0.cast::<$type>(), $name.1);)+
        for _ in 0..$len / CHUNK {
            let mut results = [<$result>::default(); CHUNK];
            for (i, result) in results.iter_mut().enumerate() {
                $(let $name = *$name.0.add(i);)+
                *result = $value;
            }
            out.cast::<[$result; CHUNK]>().write(results);
            out = out.add(CHUNK);
            $($name.0 = $name.0.add($name.1);)+
        }
        for i in 0..$len % CHUNK {
            $(let $name = *$name.0.add(i);)+
            *out.add(i) = $value;
        }
    }};
}

/// # Safety
/// `out` and the operands that `op` takes are `len` values each, and `out` is either one of them or overlaps
/// none.
#[inline(always)]
pub(super) unsafe fn apply<const FUSED: bool>(
    op: MapOp,
    ints: Ints,
    out: *mut u8,
    [a, b, c]: [Input; 3],
    len: usize,
) {
    use MapOp::*;
    unsafe {
        if ints.operands {
            return match op {
                Copy if !ints.result => each!(out: f32, len, a: i64 => a as f32),
                Neg => each!(out: i64, len, a: i64 => a.wrapping_neg()),
                Abs => each!(out: i64, len, a: i64 => a.wrapping_abs()),
                Add => each!(out: i64, len, a: i64, b: i64 => a.wrapping_add(b)),
                Sub => each!(out: i64, len, a: i64, b: i64 => a.wrapping_sub(b)),
                Mul => each!(out: i64, len, a: i64, b: i64 => a.wrapping_mul(b)),
                Remainder => each!(out: i64, len, a: i64, b: i64 => match a.checked_rem(b) {
                    Some(rest) if rest != 0 && (rest < 0) != (b < 0) => rest + b,
                    rest => rest.unwrap_or(0),
                }),
                Max => each!(out: i64, len, a: i64, b: i64 => a.max(b)),
                Min => each!(out: i64, len, a: i64, b: i64 => a.min(b)),
                Eq => each!(out: f32, len, a: i64, b: i64 => flag(a == b)),
                Ne => each!(out: f32, len, a: i64, b: i64 => flag(a != b)),
                Lt => each!(out: f32, len, a: i64, b: i64 => flag(a < b)),
                Le => each!(out: f32, len, a: i64, b: i64 => flag(a <= b)),
                Where => each!(out: i64, len, a: f32, b: i64, c: i64 => c ^ (b ^ c) & -i64::from(a != 0.)),
                // `validate` leaves only `Copy`.
                _ => each!(out: i64, len, a: i64 => a),
            };
        }
        let is_near = || {
            (0..if a.1 == 0 { len.min(CHUNK) } else { len })
                .fold(true, |all, i| all & ((*a.0.cast::<f32>().add(i)).abs() <= SINE_RANGE))
        };
        match op {
            Copy if ints.result => each!(out: i64, len, a: f32 => to_integer(a)),
            Copy => each!(out: f32, len, a: f32 => a),
            Neg => each!(out: f32, len, a: f32 => -a),
            Abs => each!(out: f32, len, a: f32 => a.abs()),
            Sqrt => each!(out: f32, len, a: f32 => a.sqrt()),
            Exp => each!(out: f32, len, a: f32 => math::exp::<FUSED>(a)),
            Expm1 => each!(out: f32, len, a: f32 => math::expm1::<FUSED>(a)),
            Log => each!(out: f32, len, a: f32 => math::log::<FUSED>(a)),
            Log1p => each!(out: f32, len, a: f32 => math::log1p::<FUSED>(a)),
            Tanh => each!(out: f32, len, a: f32 => math::tanh::<FUSED>(a)),
            Erf => each!(out: f32, len, a: f32 => math::erf::<FUSED>(a)),
            Sin if is_near() => each!(out: f32, len, a: f32 => math::sine::<FUSED>(a, 0.)),
            Cos if is_near() => each!(out: f32, len, a: f32 => math::sine::<FUSED>(a, 0.5)),
            Sin => each!(out: f32, len, a: f32 => a.sin()),
            Cos => each!(out: f32, len, a: f32 => a.cos()),
            Floor => each!(out: f32, len, a: f32 => a.floor()),
            Trunc => each!(out: f32, len, a: f32 => a.trunc()),
            Round => each!(out: f32, len, a: f32 => a.round_ties_even()),
            Add => each!(out: f32, len, a: f32, b: f32 => a + b),
            Sub => each!(out: f32, len, a: f32, b: f32 => a - b),
            Mul => each!(out: f32, len, a: f32, b: f32 => a * b),
            Div => each!(out: f32, len, a: f32, b: f32 => a / b),
            Remainder => each!(out: f32, len, a: f32, b: f32 => match a % b {
                rest if rest != 0. && (rest < 0.) != (b < 0.) => rest + b,
                rest => rest,
            }),
            Pow => each!(out: f32, len, a: f32, b: f32 => a.powf(b)),
            Max => each!(out: f32, len, a: f32, b: f32 => a.larger(b)),
            Min => each!(out: f32, len, a: f32, b: f32 => a.smaller(b)),
            Eq => each!(out: f32, len, a: f32, b: f32 => flag(a == b)),
            Ne => each!(out: f32, len, a: f32, b: f32 => flag(a != b)),
            Lt => each!(out: f32, len, a: f32, b: f32 => flag(a < b)),
            Le => each!(out: f32, len, a: f32, b: f32 => flag(a <= b)),
            MulAdd => each!(out: f32, len, a: f32, b: f32, c: f32 => math::mul_add::<FUSED>(a, b, c)),
            Where => each!(out: f32, len, a: f32, b: f32, c: f32 => select(a, b, c)),
        }
    }
}

/// As the processor converts, which is what torch gives: out of range, x86 has the smallest integer.
#[inline(always)]
fn to_integer(x: f32) -> i64 {
    if x.abs() < i64::MAX as f32 || !cfg!(target_arch = "x86_64") { x as i64 } else { i64::MIN }
}
