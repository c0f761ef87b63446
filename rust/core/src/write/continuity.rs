//! Noticing that a row does not go on where its stream stopped, though its ids say so.
//!
//! Two collectors both number their episodes from zero, and a rollout has no id at all. But an environment's
//! step starts from the `next` observation of the step before. So among rows that have mostly kept to this
//! rule, one that breaks it does not follow the row before.

use xxhash_rust::xxh3::xxh3_64;

use crate::row::Flat;
use crate::row::skeleton::Skeleton;

/// What the witnesses say of a link. One that agrees is enough.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Testimony {
    Differs,
    /// As a constant would.
    Agrees,
    /// As small integers might by chance.
    Follows,
    SurelyFollows,
}

impl Testimony {
    fn of<T: PartialEq>([own, next]: [T; 2], following: T, is_unlikely: bool) -> Self {
        match (next == following, is_unlikely) {
            (false, _) => Self::Differs,
            _ if own == next => Self::Agrees,
            (_, false) => Self::Follows,
            (_, true) => Self::SurelyFollows,
        }
    }
}

/// A row of the write in hand.
#[derive(Clone, Copy)]
pub(super) struct Row<'a>(pub &'a Skeleton, pub &'a Flat<'a>, pub usize);

impl<'a> Row<'a> {
    /// Each witness's name, its two values, and whether they could hardly recur by chance.
    fn values(self) -> impl Iterator<Item = (u64, [&'a [u8]; 2], bool)> {
        self.0.witnesses().iter().map(move |witness| {
            let values = witness.leaves.map(|leaf| self.1.cell(leaf, self.2));
            (witness.name, values, witness.is_float || values[0].len() >= 64)
        })
    }

    fn own(self, name: u64) -> Option<&'a [u8]> {
        let witness = self.0.witnesses().iter().find(|witness| witness.name == name)?;
        Some(self.1.cell(witness.leaves[0], self.2))
    }

    /// None if the two rows have no witness in common.
    pub fn testify(self, later: Row) -> Option<Testimony> {
        let each = |(name, values, sure)| Some(Testimony::of(values, later.own(name)?, sure));
        self.values().filter_map(each).max()
    }
}

/// What is kept of a row for the next write: its witnesses, with a hash of each `next` value.
#[derive(Default)]
pub(super) struct Fingerprint(Vec<(u64, u64, Testimony)>);

impl Fingerprint {
    pub fn of(row: Row) -> Self {
        let each = |(name, values, sure): (u64, [&[u8]; 2], bool)| {
            (name, xxh3_64(values[1]), Testimony::of(values, values[1], sure))
        };
        Self(row.values().map(each).collect())
    }

    pub fn testify(&self, later: Row) -> Option<Testimony> {
        let each = |&(name, next, if_equal): &(u64, u64, Testimony)| {
            Some(if xxh3_64(later.own(name)?) == next { if_equal } else { Testimony::Differs })
        };
        self.0.iter().filter_map(each).max()
    }
}

/// How well one handle's rows have kept to the rule lately. Above zero it is believed.
pub(super) struct Credit(i32);

impl Default for Credit {
    fn default() -> Self {
        Self(-7)
    }
}

impl Credit {
    /// Whether a link may be made, given what is said of it.
    pub fn allows(&mut self, testimony: Option<Testimony>) -> bool {
        let is_denied = testimony == Some(Testimony::Differs) && self.0 > 0;
        match is_denied {
            // Rows that stop keeping to the rule are not cut apart for ever.
            true => self.0 -= 1,
            false => self.add(testimony),
        }
        !is_denied
    }

    /// Notes what is said of a link that is made in any case.
    pub fn add(&mut self, testimony: Option<Testimony>) {
        let change = match testimony {
            Some(Testimony::Differs) => -8,
            Some(Testimony::Follows) => 2,
            Some(Testimony::SurelyFollows) => 8,
            _ => 0,
        };
        self.0 = (self.0 + change).clamp(-16, 64);
    }
}
