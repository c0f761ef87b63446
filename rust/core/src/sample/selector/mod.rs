//! Choosing rows by what they hold: in groups, or by the staleness of their policy's version.
//!
//! Each process keeps its own index, and brings it up to date before a draw. A row is taken only with the stamp
//! under which its group or version was read, so one that changes meanwhile is turned down.

mod groups;
mod index;
mod ranked;
mod shuffle;
mod staleness;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use groups::GroupDraw;
pub use groups::{Grouping, Strategy};
pub(super) use index::Taker;
use index::{Index, Keys, Listing, Pass};
use staleness::StalenessDraw;
pub use staleness::{Freshness, Weigh};

use crate::error::{Error, NothingToDraw, Result, refuse};
use crate::fork::{PerProcess, lock, without_forks};
use crate::random::Random;
use crate::row::Path;
use crate::table::cell::Cell;
use crate::table::ring::Ring;

/// How many passes in a row may find nothing, while writers hide the rows, before a draw gives up.
const PASSES: u32 = 40;
/// How many of those come at once, and without repeating rows.
const PATIENT_PASSES: u32 = 4;

/// Tells the user something, once for each selector.
pub type Warn = dyn Fn(String) -> Result<()> + Send + Sync;

enum Rule {
    Groups(Grouping, Strategy),
    Staleness(Mutex<Freshness>, Option<Box<Weigh>>),
}

/// One sampler's way of choosing, and its index of one table.
pub struct Selector {
    rule: Rule,
    keys: Keys,
    index: PerProcess<Mutex<Index>>,
    warn: Box<Warn>,
    has_warned: AtomicBool,
}

impl std::fmt::Debug for Selector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_tuple("Selector").field(&self.keys).finish()
    }
}

fn repeats(ring: Ring) -> bool {
    ring.layout.uses == 0
}

enum Draw<'a> {
    Groups(GroupDraw),
    Staleness(StalenessDraw<'a>),
}

impl Draw<'_> {
    /// How many groups or rows it has, and whether that is all.
    fn progress(&self) -> (usize, bool) {
        match self {
            Self::Groups(draw) => (draw.taken.len(), draw.is_full()),
            Self::Staleness(draw) => (draw.stalenesses.len(), draw.missing() == 0),
        }
    }

    /// Why a listing that is up to date has given nothing.
    fn obstacle(&self, listing: &Listing, repeats: bool) -> NothingToDraw {
        let Some(last) = listing.rows.len().checked_sub(1) else { return NothingToDraw::NothingStored };
        let newest = listing.rows.at(last).0.class.version();
        match self {
            Self::Staleness(draw) if newest < draw.freshness.oldest() => NothingToDraw::Stale {
                newest,
                consumer_version: draw.freshness.consumer_version,
                max_staleness: draw.freshness.max_staleness.unwrap_or(u64::MAX),
            },
            Self::Staleness(draw) if !draw.has_weight => NothingToDraw::Weightless,
            Self::Groups(_) if !repeats => NothingToDraw::ShortGroups,
            _ => NothingToDraw::IncompleteWindows,
        }
    }

    fn warning(&self) -> Option<String> {
        match self {
            Self::Groups(draw) => draw.has_repeats.then(|| {
                "There are too few groups for a batch, or too few rows in one, so the batch was completed with \
                 replacement. Write more rows first, or ask for a smaller batch."
                    .into()
            }),
            Self::Staleness(draw) => draw.stalenesses.iter().any(|&staleness| staleness < 0.0).then(|| {
                format!(
                    "Some rows have a later version than the sampler's consumer_version, {}, so their \
                     staleness is negative. Set consumer_version whenever the policy changes.",
                    draw.freshness.consumer_version
                )
            }),
        }
    }
}

thread_local! {
    /// This thread has an index locked, and may be in the caller's function.
    static IS_DRAWING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Selector {
    fn new(rule: Rule, keys: Keys, warn: Box<Warn>) -> Self {
        Self { rule, keys, index: PerProcess::default(), warn, has_warned: AtomicBool::new(false) }
    }

    pub fn of_groups(
        key: Path,
        grouping: Grouping,
        strategy: Strategy,
        reward: Path,
        warn: Box<Warn>,
    ) -> Self {
        let reward = matches!(strategy, Strategy::Reward | Strategy::Variance).then_some(reward);
        Self::new(Rule::Groups(grouping, strategy), Keys::Group(key, reward), warn)
    }

    /// Without `weigh`, a row's weight is `1 / (staleness + 1)`.
    pub fn of_staleness(key: Path, weigh: Option<Box<Weigh>>, warn: Box<Warn>) -> Self {
        Self::new(Rule::Staleness(Mutex::default(), weigh), Keys::Version(key), warn)
    }

    pub fn set_freshness(&self, freshness: Freshness) {
        if let Rule::Staleness(own, _) = &self.rule {
            without_forks(|| *lock(own) = freshness);
        }
    }

    /// Drops the index. Call it before a draw from another table.
    pub fn forget(&self) {
        *lock(self.index.get()) = Index::default();
    }

    /// Gives `taker` a batch of `size` rows, and returns their stalenesses if they were chosen by those. A table
    /// that consumes gives no row twice, and so may give fewer.
    pub(super) fn fill(
        &self,
        ring: Ring,
        size: usize,
        taker: &mut dyn Taker,
        random: &mut Random,
    ) -> Result<Option<Vec<f32>>> {
        if let Rule::Groups(grouping, strategy) = self.rule {
            grouping.check(size)?;
            if strategy == Strategy::Recency && ring.reuses_slots() {
                refuse!(
                    "strategy='recency' needs rows in the order of their writing, and this table reuses its \
                     slots out of turn. Build this buffer on a storage of its own."
                );
            }
        }
        let mut draw = self.begin(size, usize::MAX);
        self.complete(&mut draw, ring, taker, random, PASSES)?;
        if !self.has_warned.load(Relaxed)
            && let Some(warning) = draw.warning()
        {
            self.has_warned.store(true, Relaxed);
            (self.warn)(warning)?;
        }
        Ok(match draw {
            Draw::Groups(_) => None,
            Draw::Staleness(draw) => Some(draw.stalenesses),
        })
    }

    /// Whether `fill` would find anything. `taker` gets one row, or one group.
    pub(super) fn can_fill(
        &self,
        ring: Ring,
        size: usize,
        taker: &mut dyn Taker,
        random: &mut Random,
    ) -> Result<bool> {
        match self.complete(&mut self.begin(size, 1), ring, taker, random, PATIENT_PASSES) {
            Err(Error::Empty(_)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// A draw of a batch of `size` rows, cut to `most` rows or groups.
    fn begin(&self, size: usize, most: usize) -> Draw<'_> {
        match &self.rule {
            Rule::Groups(grouping, strategy) => {
                let (groups, each) = grouping.shape(size);
                Draw::Groups(GroupDraw::new(*strategy, (groups.min(most), each)))
            }
            Rule::Staleness(freshness, weigh) => Draw::Staleness(StalenessDraw::new(
                without_forks(|| *lock(freshness)),
                weigh.as_deref(),
                size.min(most),
            )),
        }
    }

    /// Makes passes, each of which keeps what the earlier ones took, until `draw` has all that it can get.
    fn complete(
        &self,
        draw: &mut Draw,
        ring: Ring,
        taker: &mut dyn Taker,
        random: &mut Random,
        passes: u32,
    ) -> Result<()> {
        if IS_DRAWING.get() {
            refuse!("staleness_weight_fn cannot itself sample from a buffer.");
        }
        let mut fruitless = 0;
        loop {
            let before = draw.progress().0;
            IS_DRAWING.set(true);
            let obstacle = self.pass(draw, ring, taker, random, fruitless < PATIENT_PASSES);
            IS_DRAWING.set(false);
            let ((obstacle, may_pass), (taken, is_full)) = (obstacle?, draw.progress());
            fruitless = if taken > before { 0 } else { fruitless + 1 };
            let is_final = !may_pass || fruitless == passes;
            if is_full || (taken > 0 && !repeats(ring) && (is_final || fruitless >= PATIENT_PASSES)) {
                return Ok(());
            } else if is_final {
                return Err(Error::Empty(obstacle));
            } else if fruitless > PATIENT_PASSES {
                std::thread::sleep(Duration::from_micros(100) * fruitless);
            }
        }
    }

    /// Returns what keeps the draw from being full, if anything does, and whether that may pass in a moment.
    fn pass(
        &self,
        draw: &mut Draw,
        ring: Ring,
        taker: &mut dyn Taker,
        random: &mut Random,
        is_patient: bool,
    ) -> Result<(NothingToDraw, bool)> {
        let mut index = lock(self.index.get());
        let in_flight = index.catch_up(ring, &self.keys)?;
        let (listing, repeats) = (&mut index.listing, repeats(ring));
        if let Draw::Groups(draw) = draw {
            listing.require(draw.least(repeats));
        }
        let mut pass = Pass {
            ring,
            keys: &self.keys,
            listing,
            taker,
            is_outdated: false,
            is_patient,
            repeats,
            spent: Vec::new(),
            oldest: ring.window().start,
            cell: Cell::default(),
        };
        match draw {
            Draw::Groups(draw) => draw.fill(&mut pass, random)?,
            Draw::Staleness(draw) => draw.fill(&mut pass, random)?,
        }
        let Pass { is_outdated, spent, .. } = pass;
        listing.forget(&spent);
        Ok(match is_outdated {
            true => (NothingToDraw::Overwritten, true),
            // In a small table, one write can hide every row.
            false => (draw.obstacle(listing, repeats), in_flight && listing.rows.len() == 0),
        })
    }
}
