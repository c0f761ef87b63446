//! Noticing that a row does not go on where its stream stopped, though its ids say so.
//!
//! Two collectors both number their episodes from zero, and a rollout has no id at all. But an environment's
//! step starts from the `next` observation of the step before. So among rows that have mostly kept to this
//! rule, one that breaks it does not follow the row before.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::row::Flat;
use crate::row::skeleton::Skeleton;
use crate::table::inference::Evidence;

/// A row of the write in hand.
#[derive(Clone, Copy)]
pub(super) struct Row<'a>(pub &'a Skeleton, pub &'a Flat<'a>, pub usize);

impl<'a> Row<'a> {
    /// Each pair's name, its two values, and whether they could hardly recur by chance.
    fn values(self) -> impl Iterator<Item = (u64, [&'a [u8]; 2], bool)> {
        self.0.next_pairs().iter().map(move |pair| {
            let values = pair.leaves.map(|leaf| self.1.cell(leaf, self.2));
            (pair.name, values, pair.is_float || values[0].len() >= 64)
        })
    }

    fn own(self, name: u64) -> Option<&'a [u8]> {
        let pair = self.0.next_pairs().iter().find(|pair| pair.name == name)?;
        Some(self.1.cell(pair.leaves[0], self.2))
    }

    /// None if the two rows have no pair in common.
    pub fn compare(self, later: Row) -> Option<Evidence> {
        let each = |(name, values, sure)| Some(Evidence::of(values, later.own(name)?, sure));
        self.values().filter_map(each).max()
    }
}

/// What is kept of a row for the next write: its pairs, with a hash of each `next` value.
#[derive(Default)]
pub(super) struct Fingerprint(Vec<(u64, u64, Evidence)>);

impl Fingerprint {
    pub fn of(row: Row) -> Self {
        let each = |(name, values, sure): (u64, [&[u8]; 2], bool)| {
            (name, xxh3_64(values[1]), Evidence::of(values, values[1], sure))
        };
        Self(row.values().map(each).collect())
    }

    pub fn compare(&self, later: Row) -> Option<Evidence> {
        let each = |&(name, next, if_equal): &(u64, u64, Evidence)| {
            Some(if xxh3_64(later.own(name)?) == next { if_equal } else { Evidence::Differs })
        };
        self.0.iter().filter_map(each).max()
    }
}

/// How well one handle's rows have kept to the rule lately. Above zero it is believed.
pub(super) struct Trust(i32);

impl Default for Trust {
    fn default() -> Self {
        Self(-7)
    }
}

impl Trust {
    /// Whether a link may be made, given what is said of it.
    pub fn allows(&mut self, evidence: Option<Evidence>) -> bool {
        let is_denied = evidence == Some(Evidence::Differs) && self.0 > 0;
        match is_denied {
            // Rows that stop keeping to the rule are not cut apart for ever.
            true => self.0 -= 1,
            false => self.add(evidence),
        }
        !is_denied
    }

    /// Notes what is said of a link that is made in any case.
    pub fn add(&mut self, evidence: Option<Evidence>) {
        let change = match evidence {
            Some(Evidence::Differs) => -8,
            Some(Evidence::Follows) => 2,
            Some(Evidence::SurelyFollows) => 8,
            _ => 0,
        };
        self.0 = (self.0 + change).clamp(-16, 64);
    }
}

/// What unnamed streams have left without an end flag, by source: ids, and the hashes of `next` observations. One
/// that comes back shows that what was taken for one environment is several.
#[derive(Default)]
pub(super) struct Leftovers(HashSet<(u64, i64)>);

impl Leftovers {
    const MOST: usize = 1 << 16;

    pub fn add(&mut self, source: u64, id: Option<i64>) {
        self.0.extend(id.map(|id| (source, id)));
    }

    /// Notes that `row` does not start from the row before it, and refuses one that starts from an earlier row.
    pub fn note_break(&mut self, older: &Self, source: u64, before: &Fingerprint, row: Row) -> Result<()> {
        for (name, [own, _], _) in row.values() {
            let hash = Some((name ^ xxh3_64(own)) as i64);
            older.check(source, hash).and_then(|()| self.check(source, hash))?;
        }
        let unlikely = before.0.iter().filter(|pair| pair.2 == Evidence::SurelyFollows);
        self.0.extend(unlikely.map(|&(name, next, _)| (source, (name ^ next) as i64)));
        Ok(())
    }

    pub fn extend(&mut self, more: Self) {
        if self.0.len() > Self::MOST {
            self.0.clear();
        }
        self.0.extend(more.0);
    }

    pub fn forget(&mut self, is_meant: impl Fn(u64) -> bool) {
        self.0.retain(|&(source, _)| !is_meant(source));
    }

    pub fn check(&self, source: u64, id: Option<i64>) -> Result<()> {
        match id.is_some_and(|id| self.0.contains(&(source, id))) {
            true => Err(unsaid("an episode goes on after the rows of another")),
            false => Ok(()),
        }
    }
}

pub(super) fn unsaid(what: &str) -> Error {
    Error::Refused(format!(
        "across_episodes needs to know which environment goes on after a reset, and these rows do not say: \
         {what}. Pass stream=, with a number for each row's environment; or write [envs, time] batches, each \
         from the same environments, to a storage with ndim=2; or write a collector's batches without copying \
         them first. Nothing was written."
    ))
}
