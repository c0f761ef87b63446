//! Choosing rows by a weight that depends on their staleness, without replacement while there are enough.
//!
//! The rows within the limit are cut into strata of neighbouring versions. A draw picks a stratum by its rows
//! and their greatest weight, then one of those rows, and keeps that in proportion to its own weight. With the
//! default weight there are a few dozen strata, however many versions. With the caller's, each version is one.

use std::collections::HashSet;
use std::ops::Range;

use rand::RngExt;

use super::index::{Class, Listed, Listing, Pass};
use super::shuffle::{Shuffle, Weights};
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::table::ring::{Pick, Ticket};

/// Rows that are copied together. If one of them changes, they are copied one by one.
const BLOCK: usize = 32;

/// The weight of each of some stalenesses.
pub type Weigh = dyn Fn(Vec<f32>) -> Result<Vec<f64>> + Send + Sync;

/// What is fresh enough at present.
#[derive(Clone, Copy, Debug, Default)]
pub struct Freshness {
    pub consumer_version: i64,
    pub max_staleness: Option<u64>,
}

impl Freshness {
    fn staleness(self, version: i64) -> i64 {
        self.consumer_version.saturating_sub(version)
    }

    /// The oldest version within the limit.
    pub(super) fn oldest(self) -> i64 {
        self.max_staleness.map_or(i64::MIN, |most| self.consumer_version.saturating_sub_unsigned(most))
    }

    /// `1 / (staleness + 1)`, where a version after the consumer's counts as the consumer's.
    fn default_weight(self, version: i64) -> f64 {
        1.0 / (self.staleness(version).max(0) as f64 + 1.0)
    }
}

struct Stratum {
    /// The places, in the shuffle, of its rows that have not been drawn.
    left: Range<u32>,
    /// Its rows' greatest weight, and their least as a share of that.
    most: f64,
    floor: f64,
}

impl Stratum {
    fn mass(&self) -> f64 {
        self.most * f64::from(self.left.end - self.left.start)
    }
}

/// From the newest version back, strata within which the default weight falls by a fifth at most.
fn default_strata(listing: &Listing, freshness: Freshness) -> Vec<Stratum> {
    let (first, mut end) = (listing.start(Class::of_version(freshness.oldest())), listing.rows.len());
    let mut strata = Vec::with_capacity(32);
    while end > first {
        let newest = listing.rows.at(end - 1).0.class.version().min(freshness.consumer_version);
        let oldest = newest.saturating_sub(freshness.staleness(newest) / 4).max(freshness.oldest());
        let (start, most) = (listing.start(Class::of_version(oldest)), freshness.default_weight(newest));
        strata.push(Stratum { left: start..end, most, floor: freshness.default_weight(oldest) / most });
        end = start;
    }
    strata
}

fn weighed_strata(listing: &Listing, freshness: Freshness, weigh: &Weigh) -> Result<Vec<Stratum>> {
    let oldest = Class::of_version(freshness.oldest());
    let (mut strata, mut stalenesses, mut end) = (Vec::new(), Vec::new(), listing.start(oldest));
    listing.classes.visit_from(listing.classes.rank(&oldest), |&(class, rows)| {
        strata.push(Stratum { left: end..end + rows, most: 0.0, floor: 1.0 });
        stalenesses.push(freshness.staleness(class.version()) as f32);
        end += rows;
    });
    if strata.is_empty() {
        return Ok(strata);
    }
    let weights = weigh(stalenesses.clone())?;
    if weights.len() != strata.len() {
        refuse!(
            "staleness_weight_fn must give one weight for each staleness, but gave {} for {}.",
            weights.len(),
            strata.len()
        );
    }
    if let Some(bad) = weights.iter().position(|weight| !(0.0..f64::INFINITY).contains(weight)) {
        refuse!(
            "staleness_weight_fn gave {} for a staleness of {}, with consumer_version at {}. A weight must be \
             finite and not negative.",
            weights[bad],
            stalenesses[bad],
            freshness.consumer_version
        );
    }
    // So that no sum overflows.
    let greatest = weights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    strata.iter_mut().zip(weights).for_each(|(stratum, weight)| stratum.most = weight / greatest);
    Ok(strata)
}

#[derive(Clone, Copy)]
struct Candidate {
    row: Pick,
    version: i64,
    weight: f64,
}

/// The rows within the limit that a pass has not drawn yet.
struct Pool {
    freshness: Freshness,
    is_default: bool,
    strata: Vec<Stratum>,
    masses: Weights,
    shuffle: Shuffle,
}

impl Pool {
    /// A row, and the greatest weight in its stratum. It seldom needs to read the row.
    #[inline]
    fn next<'a>(&mut self, listing: &'a Listing, random: &mut Random) -> Option<(&'a Listed, f64)> {
        loop {
            let number = self.masses.draw(random)?;
            let stratum = &mut self.strata[number];
            let (place, luck) = (random.random_range(stratum.left.clone()), random.random::<f64>());
            let version = || listing.rows.at(self.shuffle.at(place)).0.class.version();
            if luck < stratum.floor || luck * stratum.most < self.freshness.default_weight(version()) {
                let rank = self.shuffle.remove(&mut stratum.left, place);
                self.masses.set(number, stratum.mass());
                return Some((listing.rows.at(rank), stratum.most));
            }
        }
    }

    /// `count` rows that can be sampled, or all that are left. Each step is done for all of them, so that their
    /// cache misses overlap.
    fn draw(&mut self, pass: &mut Pass, count: usize, random: &mut Random) -> Result<Vec<Candidate>> {
        let (mut found, mut drawn) = (Vec::with_capacity(count), Vec::with_capacity(count));
        loop {
            drawn.extend(std::iter::from_fn(|| self.next(pass.listing, random)).take(count - found.len()));
            if drawn.is_empty() {
                return Ok(found);
            }
            let ring = pass.ring;
            drawn
                .iter()
                .for_each(|(listed, _)| ring.map.prefetch_line(ring.at(ring.slot_of(listed.0.ticket), 0)));
            for (listed, most) in drawn.drain(..) {
                let version = listed.0.class.version();
                let weight = if self.is_default { self.freshness.default_weight(version) } else { most };
                found.extend(pass.check(listed)?.map(|row| Candidate { row, version, weight }));
            }
        }
    }
}

/// A batch that is being filled.
pub(super) struct StalenessDraw<'a> {
    pub freshness: Freshness,
    weigh: Option<&'a Weigh>,
    wanted: usize,
    taken: Vec<Ticket>,
    pub stalenesses: Vec<f32>,
    /// Whether the last pass found a row of any weight.
    pub has_weight: bool,
}

impl<'a> StalenessDraw<'a> {
    pub fn new(freshness: Freshness, weigh: Option<&'a Weigh>, wanted: usize) -> Self {
        let (taken, stalenesses) = (Vec::with_capacity(wanted), Vec::with_capacity(wanted));
        Self { freshness, weigh, wanted, taken, stalenesses, has_weight: false }
    }

    pub fn missing(&self) -> usize {
        self.wanted - self.taken.len()
    }

    pub fn fill(&mut self, pass: &mut Pass, random: &mut Random) -> Result<()> {
        let (freshness, is_default) = (self.freshness, self.weigh.is_none());
        let strata = match self.weigh {
            None => default_strata(pass.listing, freshness),
            Some(weigh) => weighed_strata(pass.listing, freshness, weigh)?,
        };
        self.has_weight = strata.iter().any(|stratum| stratum.most > 0.0);
        let (masses, shuffle) =
            (Weights::new(strata.iter().map(Stratum::mass)), Shuffle::for_about(self.wanted));
        let mut pool = Pool { freshness, is_default, strata, masses, shuffle };
        let mut found = pool.draw(pass, self.wanted, random)?;
        if found.len() < self.wanted && pass.repeats {
            return if pass.may_repeat() { self.fill_with_replacement(pass, &found, random) } else { Ok(()) };
        }
        let earlier: HashSet<u64> = self.taken.iter().map(|ticket| ticket.0).collect();
        while !found.is_empty() {
            found.retain(|each| !earlier.contains(&each.row.ticket.0));
            found.truncate(self.missing());
            self.take(pass, &found, |_| ())?;
            found = pool.draw(pass, self.missing(), random)?;
        }
        Ok(())
    }

    fn fill_with_replacement(
        &mut self,
        pass: &mut Pass,
        all: &[Candidate],
        random: &mut Random,
    ) -> Result<()> {
        let mut weights = Weights::new(all.iter().map(|each| each.weight));
        loop {
            let drawn: Vec<usize> =
                std::iter::from_fn(|| weights.draw(random)).take(self.missing()).collect();
            if drawn.is_empty() {
                return Ok(());
            }
            let rows: Vec<Candidate> = drawn.iter().map(|&number| all[number]).collect();
            self.take(pass, &rows, |position| weights.set(drawn[position], 0.0))?;
        }
    }

    /// Takes those of `all` that are still there, and tells `lost` the positions of the others.
    fn take(&mut self, pass: &mut Pass, all: &[Candidate], mut lost: impl FnMut(usize)) -> Result<()> {
        let rows: Vec<Pick> = all.iter().map(|each| each.row).collect();
        for (number, block) in rows.chunks(BLOCK).enumerate() {
            let is_whole = pass.take(block)?;
            for (position, &row) in (number * BLOCK..).zip(block) {
                if is_whole || pass.take(&[row])? {
                    self.taken.push(row.ticket);
                    self.stalenesses.push(self.freshness.staleness(all[position].version) as f32);
                } else {
                    lost(position);
                }
            }
        }
        Ok(())
    }
}
