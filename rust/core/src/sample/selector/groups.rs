//! Choosing groups, and rows within each.

use std::collections::HashSet;
use std::ops::Range;

use rand::RngExt;

use super::index::{Class, Pass};
use super::shuffle::Shuffle;
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::table::ring::Pick;

/// How often to choose a group's rows again, when one changes as it is copied.
const TRIES: usize = 4;

/// Which of its rows a group gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Random,
    /// The newest, oldest first.
    Recency,
    /// Those of the highest rewards, highest first.
    Reward,
    /// Those whose rewards have the greatest variance, and then the greatest sum; lowest first.
    Variance,
}

/// One side of a batch's shape. The other follows from its size.
#[derive(Clone, Copy, Debug)]
pub enum Grouping {
    Groups(usize),
    RowsInEach(usize),
}

impl Grouping {
    /// The groups in a batch of about `size` rows, and the rows in each.
    pub(super) fn shape(self, size: usize) -> (usize, usize) {
        let other = |given: usize| (size / given.max(1)).max(1);
        match self {
            Self::Groups(groups) => (groups, other(groups)),
            Self::RowsInEach(rows) => (other(rows), rows),
        }
    }

    pub(super) fn check(self, size: usize) -> Result<()> {
        let (name, given) = match self {
            Self::Groups(groups) => ("num_groups", groups),
            Self::RowsInEach(rows) => ("samples_per_group", rows),
        };
        if !size.is_multiple_of(given) {
            refuse!("The batch size, {size}, must be a multiple of {name}, {given}.");
        }
        Ok(())
    }
}

/// A row with its reward.
type Rewarded = (Pick, f64);

/// A batch of groups that is being filled.
pub(super) struct GroupDraw {
    strategy: Strategy,
    wanted: usize,
    each: usize,
    pub taken: Vec<Class>,
    /// A group, or a row of one, has come twice.
    pub has_repeats: bool,
}

impl GroupDraw {
    pub fn new(strategy: Strategy, (wanted, each): (usize, usize)) -> Self {
        Self { strategy, wanted, each, taken: Vec::new(), has_repeats: false }
    }

    /// The fewest rows with which a group is drawn.
    pub fn least(&self, repeats: bool) -> usize {
        if repeats { 1 } else { self.each }
    }

    pub fn is_full(&self) -> bool {
        self.taken.len() == self.wanted
    }

    pub fn fill(&mut self, pass: &mut Pass, random: &mut Random) -> Result<()> {
        let classes = &pass.listing.classes;
        let earlier: HashSet<Class> = self.taken.iter().copied().collect();
        let (mut shuffle, mut left) = (Shuffle::for_about(self.wanted), 0..classes.len());
        let mut found = Vec::new();
        while !self.is_full()
            && let Some(rank) = shuffle.draw(&mut left, random)
        {
            let group = *classes.at(rank);
            if earlier.contains(&group.0) || self.take(pass, group, random)? {
                found.push(group);
            }
        }
        while !self.is_full() && !found.is_empty() && pass.may_repeat() {
            let again = random.random_range(0..found.len());
            match self.take(pass, found[again], random)? {
                true => self.has_repeats = true,
                false => _ = found.swap_remove(again),
            }
        }
        Ok(())
    }

    fn take(&mut self, pass: &mut Pass, (class, size): (Class, u32), random: &mut Random) -> Result<bool> {
        let least = self.least(pass.repeats);
        let start = pass.listing.start(class);
        for _ in 0..TRIES {
            let mut rows: Vec<Pick> =
                self.choose(pass, start..start + size, random)?.into_iter().map(|(row, _)| row).collect();
            let distinct = rows.len();
            if distinct < least {
                break;
            }
            (distinct..self.each).for_each(|_| rows.push(rows[random.random_range(0..distinct)]));
            if pass.take(&rows)? {
                self.taken.push(class);
                self.has_repeats |= distinct < self.each;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// As many of the rows with these ranks as a group gives, or all that can be sampled.
    fn choose(&self, pass: &mut Pass, mut ranks: Range<u32>, random: &mut Random) -> Result<Vec<Rewarded>> {
        let mut first = |ranks: &mut dyn Iterator<Item = u32>| -> Result<Vec<Rewarded>> {
            let mut rows = Vec::with_capacity(self.each);
            while rows.len() < self.each
                && let Some(listed) = ranks.next().map(|rank| pass.listing.rows.at(rank))
            {
                rows.extend(pass.check(listed)?.map(|row| (row, listed.0.reward())));
            }
            Ok(rows)
        };
        Ok(match self.strategy {
            Strategy::Random => {
                let mut shuffle = Shuffle::for_about(self.each);
                first(&mut std::iter::from_fn(|| shuffle.draw(&mut ranks, random)))?
            }
            Strategy::Recency => first(&mut ranks.rev())?.into_iter().rev().collect(),
            Strategy::Reward => first(&mut ranks.rev())?,
            Strategy::Variance => {
                let mut extremes = first(&mut ranks)?;
                extremes.extend(first(&mut ranks.rev())?.into_iter().rev());
                keep_most_varied(&mut extremes, self.each);
                extremes
            }
        })
    }
}

/// The `count` of the sorted `rows` that vary most are some of the lowest and the rest of the highest.
fn keep_most_varied(rows: &mut Vec<Rewarded>, count: usize) {
    let Some(spare) = rows.len().checked_sub(count).filter(|&spare| spare > 0) else { return };
    // Scaled to lie from 0 to 1, rewards neither overflow nor lose their differences when they are squared.
    let (least, range) = (rows[0].1 / 2.0, rows[rows.len() - 1].1 / 2.0 - rows[0].1 / 2.0);
    let scaled = |at: usize| if range > 0.0 { (rows[at].1 / 2.0 - least) / range } else { 0.0 };
    let (mut sum, mut squares) =
        (spare..rows.len()).map(scaled).fold((0.0, 0.0), |(sum, squares), x| (sum + x, squares + x * x));
    let variance = |sum: f64, squares: f64| squares / count as f64 - (sum / count as f64).powi(2);
    let mut best = (0, variance(sum, squares));
    for lows in 1..=count {
        let (low, high) = (scaled(lows - 1), scaled(lows - 1 + spare));
        (sum, squares) = (sum + low - high, squares + low * low - high * high);
        // Of equal variances, the first has the greatest sum.
        if variance(sum, squares) > best.1 + 1e-12 {
            best = (lows, variance(sum, squares));
        }
    }
    rows.drain(best.0..best.0 + spare);
}
