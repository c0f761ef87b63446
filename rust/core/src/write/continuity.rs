//! Noticing that a write does not go on where its stream stopped, though its ids say so.
//!
//! Two collectors both number their episodes from zero, and a rollout has no id at all. But an environment's
//! step starts from the `next` values of the step before. So an entry that has kept to this rule in all the
//! links seen so far, and breaks it between two writes, shows that those rows are not consecutive.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{DType, Flat, Path};

/// How many links within writes are looked at, and how many entries are followed.
const LINKS: usize = 64;
const ENTRIES: usize = 64;
/// Agreements between writes that count as much as one within a write, where the link is certain.
const CONVINCING: u32 = 4;

/// For each entry that a row has both at its root and under `next`: its name, and hashes of the two values.
#[derive(Default)]
pub(super) struct Fingerprint(Vec<(u64, [u64; 2])>);

impl Fingerprint {
    /// Only the `sides` that are asked for are read: the root's, and the `next` one.
    pub fn of(skeleton: &Skeleton, part: &Flat, row: usize, sides: [bool; 2]) -> Self {
        let hash = |leaves: [usize; 2], side: usize| {
            if sides[side] { xxh3_64(part.cell(leaves[side], row)) } else { 0 }
        };
        Self(
            skeleton
                .twins()
                .iter()
                .map(|&(name, leaves)| (name, [hash(leaves, 0), hash(leaves, 1)]))
                .collect(),
        )
    }

    /// Each entry that `later` has too: its name, whether it changed in this step, and whether `later` starts
    /// from its `next` value.
    fn compare(&self, later: &Self) -> impl Iterator<Item = (u64, bool, bool)> {
        self.0.iter().filter_map(move |&(name, [own, next])| {
            let &(_, [start, _]) = later.0.iter().find(|(other, _)| *other == name)?;
            Some((name, own != next, start == next))
        })
    }
}

impl Skeleton {
    /// A name for each of the first few entries that are also under `next`, and their two leaves.
    pub(super) fn twins(&self) -> &[(u64, [usize; 2])] {
        self.twins.get_or_init(|| {
            // Flags say nothing, and values are estimated again for each batch.
            let twin = |(own, (path, _)): (&Leaf, &(Path, bool))| {
                let computed =
                    ["reward", "state_value", "state_action_value"].iter().any(|name| path.has(name));
                let next = self.find(&path.next()).filter(|next| next.dtype == own.dtype)?;
                let name = xxh3_64_with_seed(path.to_string().as_bytes(), own.dtype as u64);
                (!computed && own.dtype != DType::Bool).then_some((name, [own.index, next.index]))
            };
            self.leaves.iter().zip(self.paths()).filter_map(twin).take(16).collect()
        })
    }
}

#[derive(Default)]
struct Record {
    name: u64,
    agreements: u32,
    /// It has changed in a step, so its agreements are more than a placeholder's.
    moves: bool,
    broken: bool,
}

impl Record {
    fn is_trusted(&self) -> bool {
        !self.broken && self.agreements >= CONVINCING
    }
}

/// What one handle has seen of its rows' entries.
#[derive(Default)]
pub(super) struct Evidence {
    records: Vec<Record>,
    links: usize,
}

impl Evidence {
    /// Whether to show it another link within a write.
    pub fn is_learning(&self) -> bool {
        self.links < LINKS
    }

    /// Whether it could ever deny a link.
    pub fn is_watching(&self) -> bool {
        self.records.is_empty() || self.records.iter().any(|record| !record.broken)
    }

    pub fn note_link_within(&mut self, earlier: &Fingerprint, later: &Fingerprint) {
        self.links += 1;
        self.note(earlier, later, CONVINCING);
    }

    /// Whether the first row of a write can follow the last of an earlier one.
    pub fn allows(&mut self, earlier: &Fingerprint, later: &Fingerprint) -> bool {
        let trusted = |name| self.records.iter().any(|record| record.name == name && record.is_trusted());
        if self.has_moved() && earlier.compare(later).any(|(name, _, agrees)| !agrees && trusted(name)) {
            return false;
        }
        self.note(earlier, later, 1);
        true
    }

    /// Whether fingerprints of earlier rows can do without their root values.
    pub fn has_moved(&self) -> bool {
        self.records.iter().any(|record| record.moves && record.is_trusted())
    }

    fn note(&mut self, earlier: &Fingerprint, later: &Fingerprint, weight: u32) {
        let known = self.has_moved();
        for (name, moves, agrees) in earlier.compare(later) {
            if self.records.len() < ENTRIES && self.records.iter().all(|record| record.name != name) {
                self.records.push(Record { name, ..Record::default() });
            }
            if let Some(record) = self.records.iter_mut().find(|record| record.name == name) {
                record.agreements = record.agreements.saturating_add(weight);
                record.moves |= moves && !known;
                record.broken |= !agrees;
            }
        }
    }
}
