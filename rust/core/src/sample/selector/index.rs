//! A process's own list of a table's rows, sorted by their group or their version.
//!
//! Its order follows from the rows alone, and not from how it learnt of them. So a seed gives the same batch
//! in every process, and after a checkpoint.

use std::collections::BTreeMap;

use super::ranked::Ranked;
use crate::buffer::afford;
use crate::error::{Error, Result};
use crate::row::Path;
use crate::table::cell::{Cell, Found};
use crate::table::follow::{Entries, Event, Follower};
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::stamp::Stamp;

/// More than the bytes that a row takes here, even if it has a class to itself.
const ROW_BYTES: usize = 256;

/// What the rows of a group, or of a version, have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Class(i64, u64);

impl Class {
    pub fn of_version(version: i64) -> Self {
        Self(version, 0)
    }

    pub fn version(self) -> i64 {
        self.0
    }
}

/// Where a row is in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub class: Class,
    /// The bits of its reward, turned so that they sort as rewards do.
    score: i64,
    pub ticket: Ticket,
}

/// Where slots are reused a checkpoint numbers the rows anew, so there a row goes by its slot's first ticket.
fn listed_ticket(ring: Ring, row: Pick) -> Ticket {
    if ring.reuses_slots() { Ticket(ring.table.origin() + row.slot as u64) } else { row.ticket }
}

/// It is its own inverse.
fn turned(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

impl Place {
    pub fn reward(&self) -> f64 {
        f64::from_bits(turned(self.score) as u64)
    }
}

/// A row's place, and its stamp when that was read.
pub(super) type Listed = (Place, Stamp);

/// The entries that decide a row's place.
#[derive(Debug)]
pub(super) enum Keys {
    /// With the key of the rewards, if they count.
    Group(Path, Option<Path>),
    Version(Path),
}

/// Why a row has no place.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Unplaced {
    Changed,
    NoClass,
    BadVersion,
    NoReward,
    BadReward,
}

impl Keys {
    fn entries(&self) -> Entries {
        match self {
            Self::Group(key, reward) => Entries::of([key].into_iter().chain(reward)),
            Self::Version(key) => Entries::of([key]),
        }
    }

    fn place(&self, ring: Ring, row: Pick, cell: &mut Cell) -> Result<std::result::Result<Place, Unplaced>> {
        let (Self::Group(key, _) | Self::Version(key)) = self;
        let place = |class, score| Place { class, score, ticket: listed_ticket(ring, row) };
        let (class, reward) = match (ring.read_cell(row, key, cell)?, self) {
            (Found::Changed, _) => return Ok(Err(Unplaced::Changed)),
            (Found::Nothing, _) => return Ok(Err(Unplaced::NoClass)),
            (Found::Entry, Self::Version(_)) => {
                let version = cell.integer().ok_or(Unplaced::BadVersion);
                return Ok(version.map(|version| place(Class::of_version(version), 0)));
            }
            (Found::Entry, Self::Group(_, reward)) => {
                let identity = cell.identity();
                (Class((identity >> 64) as i64, identity as u64), reward)
            }
        };
        Ok(match reward.as_ref().map(|key| ring.read_cell(row, key, cell)).transpose()? {
            None => Ok(place(class, 0)),
            Some(Found::Changed) => Err(Unplaced::Changed),
            Some(Found::Nothing) => Err(Unplaced::NoReward),
            // Adding zero makes one of the two zeros.
            Some(Found::Entry) => (cell.reals().map(|all| all.iter().sum::<f64>() / all.len() as f64 + 0.0))
                .filter(|mean| mean.is_finite())
                .map(|mean| place(class, turned(mean.to_bits() as i64)))
                .ok_or(Unplaced::BadReward),
        })
    }

    fn error(&self, slot: usize, why: Unplaced) -> Error {
        let row = format!("The row in slot {slot}");
        match (self, why) {
            (Self::Version(key), Unplaced::NoClass) => Error::Key(format!(
                "{row} has no {key}. Write each row with its policy's version, as a collector does with \
                 track_policy_version=True, or give the sampler another version_key."
            )),
            (Self::Version(key), _) => Error::Refused(format!(
                "{row} has no whole number at {key}, so its staleness is unknown. Write versions as integers."
            )),
            (Self::Group(_, Some(key)), Unplaced::NoReward) => Error::Key(format!(
                "{row} has no {key}, which this strategy chooses by. Write rows with their rewards, or give \
                 the sampler another reward_key."
            )),
            (Self::Group(_, Some(key)), Unplaced::BadReward) => Error::Refused(format!(
                "{row} has no finite number at {key}, so it cannot be ranked. Give it one with set_at_."
            )),
            (Self::Group(key, _), _) => Error::Key(format!(
                "{row} has no number, tensor or string at {key}. Write each row with the key of its group, or \
                 give the sampler another group_key."
            )),
        }
    }
}

#[derive(Default)]
pub(super) struct Listing {
    pub rows: Ranked<Place, Stamp>,
    /// How many rows each class has. Those with `too_few` or fewer are kept apart, where no draw meets them.
    pub classes: Ranked<Class, u32>,
    short: BTreeMap<Class, u32>,
    too_few: u32,
    by_slot: Vec<Option<Listed>>,
    /// By slot, the rows that lack what decides a place. While there is one, every draw fails.
    faults: BTreeMap<usize, (Ticket, Unplaced)>,
}

impl Listing {
    /// How many rows are in classes before `class`.
    pub fn start(&self, class: Class) -> u32 {
        self.rows.rank(&Place { class, score: i64::MIN, ticket: Ticket(0) })
    }

    fn has(&self, ring: Ring, row: Pick) -> bool {
        let wanted = (listed_ticket(ring, row), row.stamp);
        matches!(self.by_slot.get(row.slot), Some(&Some((place, stamp))) if (place.ticket, stamp) == wanted)
    }

    fn insert(&mut self, row: Pick, place: Place) -> Result<()> {
        if row.slot >= self.by_slot.capacity() {
            afford(row.slot + 1, ROW_BYTES)?;
        }
        self.by_slot.resize(self.by_slot.len().max(row.slot + 1), None);
        self.by_slot[row.slot] = Some((place, row.stamp));
        self.rows.insert(place, row.stamp);
        self.count(place.class, 1);
        Ok(())
    }

    /// Forgets the row in `slot`, if its ticket is before `end`.
    fn remove(&mut self, slot: usize, end: u64) {
        if self.faults.get(&slot).is_some_and(|(ticket, _)| ticket.0 < end) {
            self.faults.remove(&slot);
        }
        let known =
            self.by_slot.get_mut(slot).and_then(|known| known.take_if(|(place, _)| place.ticket.0 < end));
        let Some((place, _)) = known else { return };
        self.rows.remove(&place);
        self.count(place.class, -1);
    }

    fn count(&mut self, class: Class, change: i32) {
        let before = match self.classes.get_mut(&class) {
            Some(size) if size.saturating_add_signed(change) > self.too_few => {
                return *size = size.saturating_add_signed(change);
            }
            Some(_) => self.classes.remove(&class),
            None => self.short.remove(&class),
        };
        match before.unwrap_or(0).saturating_add_signed(change) {
            0 => {}
            size if size > self.too_few => self.classes.insert(class, size),
            size => _ = self.short.insert(class, size),
        }
    }

    /// Keeps apart the classes that have fewer than `least` rows.
    pub fn require(&mut self, least: usize) {
        if std::mem::replace(&mut self.too_few, least as u32 - 1) != self.too_few {
            let mut all: Vec<Class> = self.short.keys().copied().collect();
            self.classes.visit_from(0, |&(class, _)| all.push(class));
            all.into_iter().for_each(|class| self.count(class, 0));
        }
    }

    pub fn forget(&mut self, rows: &[Pick]) {
        rows.iter().for_each(|row| self.remove(row.slot, row.ticket.0 + 1));
    }
}

#[derive(Default)]
pub(super) struct Index {
    pub listing: Listing,
    follower: Option<Follower>,
    /// The table's origin when the listing was begun.
    origin: Option<u64>,
    /// No row before this ticket is listed.
    oldest: u64,
}

impl Index {
    /// Lists the rows as they are now. Returns whether some are still on their way.
    pub fn catch_up(&mut self, ring: Ring, keys: &Keys) -> Result<bool> {
        let (listing, oldest) = (&mut self.listing, &mut self.oldest);
        if self.origin.replace(ring.table.origin()) != self.origin {
            (*listing, *oldest) = (Listing::default(), ring.window().start);
        }
        let (mut cell, mut in_flight) = (Cell::default(), false);
        self.follower.get_or_insert_with(|| Follower::new(keys.entries())).catch_up(ring, |event| {
            match event {
                // Each row is told again, and only those whose stamps have changed need reading.
                Event::Reset => {}
                Event::Row(row) if listing.has(ring, row) => {}
                Event::Row(row) if ring.is_spent(row) => listing.remove(row.slot, u64::MAX),
                Event::InFlight(ticket) | Event::Lost(ticket) => {
                    in_flight |= matches!(event, Event::InFlight(_));
                    listing.remove(ring.slot_of(ticket), u64::MAX);
                }
                // Only in a damaged table. Listing it would give two rows one place.
                Event::Row(row) if ring.slot_of(row.ticket) != row.slot => {}
                Event::Row(row) => {
                    listing.remove(row.slot, u64::MAX);
                    match keys.place(ring, row, &mut cell)? {
                        Ok(place) => listing.insert(row, place)?,
                        Err(Unplaced::Changed) => {
                            in_flight = true;
                            return Ok(false);
                        }
                        Err(why) => _ = listing.faults.insert(row.slot, (row.ticket, why)),
                    }
                }
            }
            Ok(true)
        })?;
        let start = ring.window().start;
        for ticket in (*oldest).max(start.saturating_sub(ring.capacity))..start {
            listing.remove(ring.slot_of(Ticket(ticket)), start);
        }
        *oldest = start;
        listing
            .faults
            .first_key_value()
            .map_or(Ok(in_flight), |(&slot, &(_, why))| Err(keys.error(slot, why)))
    }
}

/// Where the chosen rows go.
pub(crate) trait Taker {
    /// Whether all that a sample of this row needs is stored.
    fn accepts(&self, row: Pick) -> bool;

    /// Takes all of these rows, just as they were seen, or none.
    fn take(&mut self, rows: &[Pick]) -> Result<bool>;
}

/// One pass over a listing, which the table may have moved on from.
pub(super) struct Pass<'a> {
    pub ring: Ring<'a>,
    pub keys: &'a Keys,
    pub listing: &'a Listing,
    pub taker: &'a mut dyn Taker,
    /// A listed row has changed or gone, so another pass may find more.
    pub is_outdated: bool,
    /// Whether to repeat rows only once it is certain that there are too few.
    pub is_patient: bool,
    /// Whether a batch may have a row more than once. It may not in a table that consumes.
    pub repeats: bool,
    /// Rows that it has found used up, which the listing can forget.
    pub spent: Vec<Pick>,
    pub oldest: u64,
    pub cell: Cell,
}

impl Pass<'_> {
    /// The row, if it is still what was listed and can be sampled.
    #[inline]
    pub fn check(&mut self, &(place, stamp): &Listed) -> Result<Option<Pick>> {
        match self.ring.find(place.ticket, self.oldest) {
            Some(row) if !self.ring.is_unread(row) => {
                self.spent.extend(self.ring.is_spent(row).then_some(row));
                Ok(None)
            }
            // An update of other entries changes the stamp, and the follower does not hear of it.
            Some(row)
                if row.stamp == stamp || self.keys.place(self.ring, row, &mut self.cell)? == Ok(place) =>
            {
                Ok(self.taker.accepts(row).then_some(row))
            }
            _ => {
                self.is_outdated = true;
                Ok(None)
            }
        }
    }

    /// Whether to make up with repeats for what this pass has not found.
    pub fn may_repeat(&self) -> bool {
        self.repeats && !(self.is_outdated && self.is_patient)
    }

    pub fn take(&mut self, rows: &[Pick]) -> Result<bool> {
        let is_taken = self.taker.take(rows)?;
        if !is_taken {
            (self.is_outdated, self.oldest) = (true, self.ring.window().start);
        }
        Ok(is_taken)
    }
}
