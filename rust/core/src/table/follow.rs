//! Keeping an index in one process's memory up to date with a table, at a cost that follows what has changed.
//!
//! New rows are found by their tickets. Changes to stored rows go through a short log in the header, but only
//! those to entries that some follower has said it watches. One that the log has left behind starts again.

use std::sync::atomic::{Ordering::*, fence};

use xxhash_rust::xxh3::xxh3_64;

use super::header::CHANGES;
use super::ring::{Pick, Ring, Ticket};
use super::stamp::Stamp;
use crate::error::Result;
use crate::row::Path;

/// Some entries of rows, as one bit for each. Two paths may share a bit.
#[derive(Clone, Copy, Default)]
pub(crate) struct Entries(u64);

impl Entries {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(paths.into_iter().fold(0, |bits, path| bits | 1 << (xxh3_64(path.to_string().as_bytes()) % 64)))
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

pub(crate) enum Event {
    /// Forget all: every row will be told again. It is also the first event.
    Reset,
    /// The row in this slot, in place of whatever was known of the slot. New rows come in the order of their
    /// tickets, and those that were in flight at the last look come before them.
    Row(Pick),
    /// This ticket has no row yet. It comes again, as a row or as lost.
    InFlight(Ticket),
    /// This ticket will never be told as a row. If it is before the window, nor will any earlier one.
    Lost(Ticket),
}

/// Rows that leave the window are not told: compare their tickets with its start.
#[derive(Default)]
pub(crate) struct Follower {
    watched: Entries,
    /// The table's origin at the last look. None before the first, and after an error.
    origin: Option<u64>,
    /// The first ticket, and the first change, that it has not seen.
    next: u64,
    next_change: u64,
    pending: Vec<u64>,
}

impl Follower {
    pub fn new(watched: Entries) -> Self {
        Self { watched, ..Self::default() }
    }

    /// Tells what has happened since the last call. For a row, `visit` returns false if it could not be read, to
    /// be told again next time.
    pub fn catch_up(&mut self, ring: Ring, mut visit: impl FnMut(Event) -> Result<bool>) -> Result<()> {
        let header = ring.header;
        if header.watched.load(SeqCst) & self.watched.0 != self.watched.0 && ring.table.writable {
            header.watched.fetch_or(self.watched.0, SeqCst);
            // With the fence in `note_change`: either a change is logged, or its hold on the row is seen.
            fence(SeqCst);
        }
        let (origin, changes, window) = (header.origin.get(), header.changes.load(SeqCst), ring.window());
        if self.origin.take() != Some(origin) || !self.read_log(ring, changes) {
            self.pending.clear();
            self.next = window.start;
            visit(Event::Reset)?;
        }
        self.next_change = changes;
        let (earlier, mut is_quiet) = (std::mem::take(&mut self.pending), None);
        let skipped = (self.next < window.start).then(|| window.start - 1);
        for ticket in earlier.into_iter().chain(skipped).chain(self.next.max(window.start)..window.end) {
            let slot = ring.slot_of(Ticket(ticket));
            let look = || ring.find(Ticket(ticket), 0).filter(|_| ticket >= window.start);
            ring.prefetch(slot + 8);
            let mut row = look();
            // Only if nobody is writing, both before and after a look, has the ticket lost its row.
            let mut is_lost = ticket < ring.window().start;
            if row.is_none() && !is_lost {
                let is_idle = || ring.table.repair().map(|busy| busy.is_none());
                let was_idle = is_quiet.unwrap_or(true) && is_idle()?;
                row = look();
                let holder = Stamp::load(ring.stamp(slot)).holder();
                is_lost = was_idle && holder.is_none_or(|holder| !ring.table.is_alive(holder)) && is_idle()?;
                is_quiet = Some(was_idle);
            }
            let is_told = match row.or_else(look) {
                Some(row) => visit(Event::Row(row))?,
                None if is_lost => visit(Event::Lost(Ticket(ticket))).map(|_| true)?,
                None => visit(Event::InFlight(Ticket(ticket))).map(|_| false)?,
            };
            self.pending.extend((!is_told).then_some(ticket));
        }
        (self.origin, self.next) = (Some(origin), self.next.max(window.end));
        Ok(())
    }

    /// Adds the rows that have been changed to those pending. False if the log no longer has them all.
    fn read_log(&mut self, ring: Ring, changes: u64) -> bool {
        if self.watched.0 == 0 || changes == self.next_change {
            return true;
        }
        let window = ring.window();
        for number in self.next_change..changes {
            let entry = ring.header.changed[number as usize % CHANGES].load(SeqCst);
            let slot = u64::from(entry as u32);
            if (entry >> 32) as u32 != (number + 1) as u32 || slot >= ring.capacity {
                return false;
            }
            let ticket = ring.ticket_in_lap(slot as usize, window.start);
            self.pending.extend((ticket < self.next).then_some(ticket));
        }
        self.pending.sort_unstable();
        self.pending.dedup();
        self.next_change < changes
    }
}

impl Ring<'_> {
    /// Tells followers that these entries of a stored row will change. The caller holds its slot.
    pub fn note_change(&self, slot: usize, entries: Entries) {
        fence(SeqCst);
        if self.header.watched.load(SeqCst) & entries.0 != 0 {
            let number = self.header.changes.fetch_add(1, SeqCst);
            self.header.changed[number as usize % CHANGES]
                .store(number.wrapping_add(1) << 32 | slot as u64, SeqCst);
        }
    }
}
