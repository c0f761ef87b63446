//! Each estimator as the coefficients of `x[t] = a[t] + b[t] * x[t + 1]`.
//!
//! `r` is the reward, `v` the value, and `n` the next value, or zero where the step terminated.

use super::inputs::{Error, Estimator, Factor, Inputs, check_length};
use super::vectors::{Float, Vectors};
use crate::simd::Plain;

/// Inputs of one length. An array that the estimator does not read stands in as `reward`, so that the
/// compiler sees a single length and checks an index once.
#[derive(Clone, Copy)]
pub struct Steps<'a, T> {
    gamma: Factor<'a, T>,
    trace: Factor<'a, T>,
    rho_max: Factor<'a, T>,
    reward: &'a [T],
    pub(super) done: &'a [u8],
    terminated: &'a [u8],
    value: &'a [T],
    next_value: &'a [T],
    log_pi: &'a [T],
    log_mu: &'a [T],
    has_value: bool,
}

/// `target` is empty for an estimator that has none.
pub struct Outputs<'a, T> {
    pub(super) out: &'a mut [T],
    pub(super) target: &'a mut [T],
}

impl<T: Float> Factor<'_, T> {
    #[inline(always)]
    fn load<V: Vectors<T>>(self, simd: V, at: usize) -> V::Vector {
        match self {
            Self::All(value) => simd.splat(value),
            Self::Each(values) => simd.load(values, at),
        }
    }

    #[inline(always)]
    fn window(self, start: usize, len: usize) -> Self {
        match self {
            Self::All(_) => self,
            Self::Each(values) => Self::Each(&values[start..][..len]),
        }
    }
}

impl<'a, T: Float> Steps<'a, T> {
    pub(super) fn checked(estimator: Estimator, inputs: &Inputs<'a, T>, len: usize) -> Result<Self, Error> {
        let &Inputs { gamma, trace, rho_max, reward, done, terminated, .. } = inputs;
        check_length("reward", reward.len(), len)?;
        check_length("done", done.len(), len)?;
        check_length("terminated", terminated.len(), len)?;
        for (name, factor) in [("gamma", gamma), ("trace", trace), ("rho_max", rho_max)] {
            if let Factor::Each(values) = factor {
                check_length(name, values.len(), len)?;
            }
        }
        let array = |name, given: Option<&'a [T]>, needed: bool| match given {
            Some(values) => check_length(name, values.len(), len).map(|()| values),
            None if needed => Err(Error::Missing { estimator, name }),
            None => Ok(reward),
        };
        let value = array("value", inputs.value, estimator.has_target())?;
        let next_value = array("next_value", inputs.next_value, estimator != Estimator::RewardToGo)?;
        let log_pi = array("log_pi", inputs.log_pi, estimator == Estimator::VTrace)?;
        let log_mu = array("log_mu", inputs.log_mu, estimator == Estimator::VTrace)?;
        let has_value = inputs.value.is_some();
        Ok(Self {
            gamma,
            trace,
            rho_max,
            reward,
            done,
            terminated,
            value,
            next_value,
            log_pi,
            log_mu,
            has_value,
        })
    }

    #[inline(always)]
    pub(super) fn window(&self, start: usize, len: usize) -> Self {
        Self {
            gamma: self.gamma.window(start, len),
            trace: self.trace.window(start, len),
            rho_max: self.rho_max.window(start, len),
            reward: &self.reward[start..][..len],
            done: &self.done[start..][..len],
            terminated: &self.terminated[start..][..len],
            value: &self.value[start..][..len],
            next_value: &self.next_value[start..][..len],
            log_pi: &self.log_pi[start..][..len],
            log_mu: &self.log_mu[start..][..len],
            has_value: self.has_value,
        }
    }

    /// The same steps, in a form from which the compiler sees that γ and λ are numbers, if they are.
    #[inline(always)]
    pub(super) fn with_constant_factors(&self) -> Option<Self> {
        let (Factor::All(gamma), Factor::All(trace)) = (self.gamma, self.trace) else { return None };
        Some(Self { gamma: Factor::All(gamma), trace: Factor::All(trace), ..*self })
    }

    /// `n`.
    #[inline(always)]
    fn bootstrap<V: Vectors<T>>(&self, simd: V, at: usize) -> V::Vector {
        simd.keep(simd.unset(self.terminated, at), simd.load(self.next_value, at))
    }

    /// `r + γ n`.
    #[inline(always)]
    fn one_step<V: Vectors<T>>(&self, simd: V, at: usize) -> V::Vector {
        simd.mul_add(self.gamma.load(simd, at), self.bootstrap(simd, at), simd.load(self.reward, at))
    }

    /// `r + γ n - v`.
    #[inline(always)]
    fn td_error<V: Vectors<T>>(&self, simd: V, at: usize) -> V::Vector {
        simd.sub(self.one_step(simd, at), simd.load(self.value, at))
    }
}

impl<T> Outputs<'_, T> {
    #[inline(always)]
    pub(super) fn window<E: Equation>(&mut self, start: usize, len: usize) -> Outputs<'_, T> {
        let target = if E::HAS_TARGET { &mut self.target[start..][..len] } else { &mut [] };
        Outputs { out: &mut self.out[start..][..len], target }
    }
}

/// `a` and `b`.
type Terms<T, V> = (<V as Vectors<T>>::Vector, <V as Vectors<T>>::Vector);

/// One estimator. An index `at` counts from the start of a row, and covers one vector.
pub trait Equation {
    const HAS_TARGET: bool = false;
    /// False if `b` is always zero.
    const RECURRENT: bool = true;

    /// The scan itself drops the second term where a step is done.
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &Outputs<T>, at: usize) -> Terms<T, V>;

    /// Turns `x` into the outputs.
    #[inline(always)]
    fn emit<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &mut Outputs<T>, at: usize, x: V::Vector) {
        simd.store(o.out, at, if s.has_value { simd.sub(x, simd.load(s.value, at)) } else { x });
    }

    /// `x[t + 1]` for the row's last step, which is at `at`.
    #[inline(always)]
    fn beyond<T: Float>(_: &Steps<T>, _at: usize) -> T {
        T::ZERO
    }

    /// Runs on a row before its scan.
    #[inline(always)]
    fn prepare<T: Float>(_: &Steps<T>, _: &mut Outputs<T>) {}

    /// Runs on a row after its scan.
    #[inline(always)]
    fn finish<T: Float>(_: &Steps<T>, _: &mut Outputs<T>, _width: usize) {}
}

/// `A[t] = r + γ n - v + γ λ A[t + 1]`, with the target `A + v`.
pub struct Gae;

impl Equation for Gae {
    const HAS_TARGET: bool = true;

    #[inline(always)]
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, _: &Outputs<T>, at: usize) -> Terms<T, V> {
        (s.td_error(simd, at), simd.mul(s.gamma.load(simd, at), s.trace.load(simd, at)))
    }

    #[inline(always)]
    fn emit<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &mut Outputs<T>, at: usize, x: V::Vector) {
        simd.store(o.target, at, simd.add(x, simd.load(s.value, at)));
        simd.store(o.out, at, x);
    }
}

/// `G[t] = r + γ n`.
pub struct Td0;

impl Equation for Td0 {
    const RECURRENT: bool = false;

    #[inline(always)]
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, _: &Outputs<T>, at: usize) -> Terms<T, V> {
        (s.one_step(simd, at), simd.splat(T::ZERO))
    }
}

/// `G[t] = r + γ ((1 - λ) n + λ G[t + 1])`, with `n` in place of `G[t + 1]` where the trace ends.
pub struct TdLambda;

impl Equation for TdLambda {
    #[inline(always)]
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, _: &Outputs<T>, at: usize) -> Terms<T, V> {
        let gamma = s.gamma.load(simd, at);
        let b = simd.keep(simd.unset(s.done, at), simd.mul(gamma, s.trace.load(simd, at)));
        (simd.mul_add(simd.sub(gamma, b), s.bootstrap(simd, at), simd.load(s.reward, at)), b)
    }

    #[inline(always)]
    fn beyond<T: Float>(s: &Steps<T>, at: usize) -> T {
        s.bootstrap(Plain, at)
    }
}

/// `G[t] = r + γ G[t + 1]`.
pub struct RewardToGo;

impl Equation for RewardToGo {
    #[inline(always)]
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, _: &Outputs<T>, at: usize) -> Terms<T, V> {
        (simd.load(s.reward, at), s.gamma.load(simd, at))
    }
}

/// `x[t] = ρ (r + γ n - v) + γ c x[t + 1]`, with the target `vs = x + v` and the advantage
/// `ρ (r + γ vs[t + 1] - v)`. Until they are overwritten, the two outputs hold `ρ` and `c`.
pub struct VTrace;

impl Equation for VTrace {
    const HAS_TARGET: bool = true;

    #[inline(always)]
    fn prepare<T: Float>(s: &Steps<T>, o: &mut Outputs<T>) {
        for at in 0..o.out.len() {
            let ratio = (s.log_pi[at] - s.log_mu[at]).exp();
            // Written so that a NaN ratio stays NaN.
            let clip = |ceiling: T| if ratio > ceiling { ceiling } else { ratio };
            o.out[at] = clip(s.rho_max.load(Plain, at));
            o.target[at] = clip(s.trace.load(Plain, at));
        }
    }

    #[inline(always)]
    fn terms<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &Outputs<T>, at: usize) -> Terms<T, V> {
        (
            simd.mul(simd.load(o.out, at), s.td_error(simd, at)),
            simd.mul(s.gamma.load(simd, at), simd.load(o.target, at)),
        )
    }

    #[inline(always)]
    fn emit<T: Float, V: Vectors<T>>(simd: V, s: &Steps<T>, o: &mut Outputs<T>, at: usize, x: V::Vector) {
        simd.store(o.target, at, simd.add(x, simd.load(s.value, at)));
    }

    #[inline(always)]
    fn finish<T: Float>(s: &Steps<T>, o: &mut Outputs<T>, width: usize) {
        for at in 0..o.out.len() {
            let later = o.target.get(at + width).filter(|_| s.done[at] == 0).unwrap_or(&s.next_value[at]);
            let later = Plain.keep(s.terminated[at] == 0, *later);
            o.out[at] = o.out[at] * (s.reward[at] + s.gamma.load(Plain, at) * later - s.value[at]);
        }
    }
}
