//! The rows around a sampled one that its n-step return, frame stacks and next observation come from.

use std::collections::HashMap;

use crate::error::{Result, refuse};
use crate::row::{Key, Path};
use crate::table::Episodes;
use crate::table::arena::Blob;
use crate::table::links::Next;
use crate::table::ring::{Pick, Ring};

#[derive(Clone, Debug, Default)]
pub struct Steps {
    /// The most steps in a return, and their discount.
    pub n_step: Option<(usize, f64)>,
    pub frame_stack: FrameStacks,
    pub reach: Reach,
    /// What to link rows by that were written without links.
    pub keys: Option<Episodes>,
}

/// How slices meet the ends of an episode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// They go on through resets, so that only the ends of a stream bound them.
    pub across: bool,
    /// By how many steps a slice may hang over the start, and over the end. Those steps are cut off.
    pub span: [usize; 2],
}

impl Reach {
    /// As a span: as far as leaves a slice one step.
    pub const ANY: usize = i64::MAX as usize;

    pub(super) fn check(self, len: usize) -> Result<()> {
        match self.span.iter().find(|&&steps| steps >= len && steps != Self::ANY) {
            Some(steps) => refuse!("span must be less than a slice's {len} steps, but got {steps}."),
            None => Ok(()),
        }
    }
}

/// Keys that come as stacks, and how many frames each has. They are indexed once, and not at every draw.
#[derive(Clone, Debug, Default)]
pub struct FrameStacks {
    /// Each key once.
    listed: Vec<(Path, usize)>,
    positions: HashMap<Vec<Key>, usize>,
    pub(super) most_frames: usize,
}

impl From<Vec<(Path, usize)>> for FrameStacks {
    fn from(given: Vec<(Path, usize)>) -> Self {
        let mut stacks = Self::default();
        for (key, frames) in given {
            stacks.most_frames = stacks.most_frames.max(frames);
            let position = *stacks.positions.entry(key.0.clone()).or_insert(stacks.listed.len());
            match stacks.listed.get_mut(position) {
                Some(known) => known.1 = frames,
                None => stacks.listed.push((key, frames)),
            }
        }
        stacks
    }
}

impl FrameStacks {
    pub(super) fn listed(&self) -> &[(Path, usize)] {
        &self.listed
    }

    /// Where the longest key that `path` starts with is listed.
    pub(super) fn covering(&self, path: &[Key]) -> Option<usize> {
        (1..=path.len()).rev().find_map(|len| self.positions.get(&path[..len]).copied())
    }
}

impl Steps {
    /// The rows, with the links that these steps follow.
    #[inline]
    pub(crate) fn linked<'a>(&self, ring: Ring<'a>) -> Result<Ring<'a>> {
        self.keys.as_ref().map_or(Ok(ring), |keys| ring.linked_by(keys))
    }

    pub(super) fn is_plain(&self) -> bool {
        self.n_step.is_none() && self.frame_stack.listed.is_empty()
    }
}

/// Where the `next` values that are stored once are.
#[derive(Clone, Copy, Default)]
pub(super) enum After {
    #[default]
    Nowhere,
    Row(Pick),
    Blob(Blob),
}

/// One transition's rows.
#[derive(Default)]
pub(super) struct Context {
    /// Oldest first: the earlier frames (the episode's first repeated where it has too few), the sampled row,
    /// and the rest of its n-step window.
    pub rows: Vec<Pick>,
    /// Where the sampled row is among them.
    pub own: usize,
    pub after: After,
}

/// A look along the links, among the rows that were live when it began.
#[derive(Clone, Copy)]
pub(super) struct Walk<'a> {
    pub ring: Ring<'a>,
    pub steps: &'a Steps,
    pub oldest: u64,
}

impl Walk<'_> {
    fn is_needed(&self) -> bool {
        !self.steps.is_plain() || (self.ring.layout.blob != 0 && !self.ring.layout.fields.is_empty())
    }

    /// Finds the rows around `row`. False if some are gone, or not yet written.
    pub fn surround(&self, row: Pick, context: &mut Context) -> bool {
        let (ring, rows) = (self.ring, &mut context.rows);
        rows.clear();
        rows.push(row);
        for _ in 1..self.steps.frame_stack.most_frames {
            let earliest = rows[rows.len() - 1];
            let before = if ring.starts_episode(earliest) {
                Some(earliest)
            } else {
                ring.predecessor(earliest, self.oldest)
            };
            let Some(before) = before else { return false };
            rows.push(before);
        }
        rows.reverse();
        context.own = rows.len() - 1;
        let mut last = row;
        for _ in 1..self.steps.n_step.map_or(1, |(steps, _)| steps) {
            if ring.next(last.slot) == Next::End {
                break;
            }
            let Some(next) = ring.successor(last, self.oldest) else { return false };
            last = next;
            rows.push(last);
        }
        context.after = match ring.layout.blob {
            0 => After::Nowhere,
            _ => match (ring.needed_blob(last.slot), ring.successor(last, self.oldest)) {
                (Some(blob), _) => After::Blob(blob),
                (None, Some(next)) => After::Row(next),
                (None, None) => return false,
            },
        };
        true
    }

    /// Whether all that a sample of `row` needs is stored.
    #[inline]
    pub fn is_usable(&self, row: Pick) -> bool {
        thread_local! {
            static SCRATCH: std::cell::RefCell<Context> = std::cell::RefCell::default();
        }
        !self.is_needed() || SCRATCH.with_borrow_mut(|context| self.surround(row, context))
    }
}
