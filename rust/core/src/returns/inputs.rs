//! What a call asks for, and why it may be refused.

/// What to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Estimator {
    /// The advantage, then the value target.
    Gae,
    /// The one-step return, less `value` if that is given.
    Td0,
    /// The λ-return, less `value` if that is given.
    TdLambda,
    /// The advantage, then the value target.
    VTrace,
    /// The discounted sum of the episode's remaining rewards.
    RewardToGo,
}

impl Estimator {
    /// Whether the estimator fills the second output of `estimate` too.
    pub fn has_target(self) -> bool {
        matches!(self, Self::Gae | Self::VTrace)
    }
}

/// A number that holds for all steps, or one for each.
#[derive(Clone, Copy, Debug)]
pub enum Factor<'a, T> {
    All(T),
    Each(&'a [T]),
}

/// Row-major `[rows, steps, width]`. The recurrence runs along `steps`.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub rows: usize,
    pub steps: usize,
    pub width: usize,
}

/// The arrays of one call, all of one [`Shape`]. A flag is any byte but zero.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a, T> {
    pub gamma: Factor<'a, T>,
    /// λ, or V-trace's ceiling on `c`.
    pub trace: Factor<'a, T>,
    /// V-trace's ceiling on `ρ`.
    pub rho_max: Factor<'a, T>,
    pub reward: &'a [T],
    pub done: &'a [u8],
    pub terminated: &'a [u8],
    pub value: Option<&'a [T]>,
    pub next_value: Option<&'a [T]>,
    pub log_pi: Option<&'a [T]>,
    pub log_mu: Option<&'a [T]>,
}

/// Why `estimate` refused a call.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{estimator:?} needs {name}")]
    Missing { estimator: Estimator, name: &'static str },
    #[error("{name} has {got} elements, but the shape has {expected}")]
    Length { name: &'static str, got: usize, expected: usize },
}

pub(super) fn check_length(name: &'static str, got: usize, expected: usize) -> Result<(), Error> {
    if got == expected { Ok(()) } else { Err(Error::Length { name, got, expected }) }
}
