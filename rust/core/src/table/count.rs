//! How many rows a table has, and emptying it.

use super::file::Table;
use super::local::Holes;
use super::ring::{Ring, Ticket, live_tickets};
use crate::error::Result;
use crate::fork::lock;
use crate::sync::Ordering::*;

impl Ring<'_> {
    /// The live tickets, less those that have no row. No shared count of rows is kept, because a kill
    /// between a stamp and such a count would leave it wrong for ever.
    fn len(&self) -> Result<u64> {
        // In this order, a ticket without a row is seen as pending or as a possible hole, so this never overcounts.
        let window = self.window();
        let pending = self.table.repair()?.unwrap_or(0);
        let hole_reports = self.header.hole_reports.load(SeqCst);
        let suspect = window.start..self.header.holes_until.get().min(window.start + 2 * self.capacity);
        let mut missing = 0;
        if !suspect.is_empty() {
            let mut holes = lock(&self.table.local.get().holes);
            let is_hole = |&ticket: &u64| {
                let row = || self.observe(self.slot_of(Ticket(ticket)), ticket);
                ticket >= window.start && row().is_none_or(|row| self.lacks_next_values(row))
            };
            if holes.hole_reports == Some(hole_reports) {
                holes.tickets.retain(is_hole);
            } else {
                *holes =
                    Holes { hole_reports: Some(hole_reports), tickets: suspect.filter(is_hole).collect() };
            }
            missing = holes.tickets.iter().filter(|&&ticket| ticket < window.end).count() as u64;
        }
        Ok((window.end - window.start).saturating_sub(missing + pending))
    }

    /// Where the table can start afresh: the first ticket of a lap that nobody has begun.
    pub(super) fn next_origin(&self) -> u64 {
        self.header.slots_touched.fetch_max(self.used() as u64, SeqCst);
        self.window().end.max(self.header.highest.get()).next_multiple_of(self.capacity)
    }

    /// Expires every row before `origin` in one atomic step.
    pub(super) fn empty(&self, origin: u64) {
        fail_point!("empty.decided");
        self.header.origin.raise(origin);
        fail_point!("empty.expired");
        self.header.epochs.iter().for_each(|epoch| epoch.abandon());
        for word in [&self.header.largest, &self.header.envs, &self.header.steps] {
            word.store(0, Relaxed);
        }
        self.rebuild_priorities(self.touched());
        fail_point!("empty.tree_rebuilt");
    }
}

impl Table {
    /// How many rows are stored. Exact when no write is in flight, and otherwise not too high.
    pub fn len(&self) -> Result<u64> {
        self.ring()?.map_or(Ok(0), |ring| ring.len())
    }

    /// `len`, if there is nothing to repair and no rows to count. It reads in the order that `len` does.
    pub fn settled_len(&self) -> Option<u64> {
        let window = live_tickets(self.header(), self.capacity());
        let is_quiet = self.seats().iter().all(|seat| seat.busy.load(SeqCst) == 0);
        (is_quiet && self.header().holes_until.get() <= window.start).then_some(window.end - window.start)
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// How many slots have been used since the table was last emptied.
    pub fn used(&self) -> Result<usize> {
        Ok(self.ring()?.map_or(0, |ring| ring.used()))
    }

    /// The slot that the next row gets, unless another writer comes first.
    pub fn cursor(&self) -> Result<usize> {
        Ok(self.ring()?.map_or(0, |ring| ring.slot_of(Ticket(ring.window().end))))
    }

    /// The generation of the row in each slot, or of the one that is on its way there. None if there is neither.
    pub fn generations(&self, slots: &[i64]) -> Result<Vec<Option<u64>>> {
        let ring = self.ring()?;
        let window = ring.map_or(0..0, |ring| ring.window());
        let generation = |&slot: &i64| {
            let slot = u64::try_from(slot).ok().filter(|&slot| slot < self.capacity())?;
            let generation = window.end.checked_sub(slot + 1)? / self.capacity();
            let ranked = ring.filter(Ring::reuses_slots).map(|ring| ring.ticket(slot as usize).load(Relaxed));
            (generation * self.capacity() + slot >= window.start)
                .then(|| generation.max(ranked.unwrap_or(0) / self.capacity()))
        };
        Ok(slots.iter().map(generation).collect())
    }

    /// Forgets every row, and with `counts` how many were written and sampled.
    pub fn clear(&self, counts: bool) -> Result<()> {
        let Some(ring) = self.ring()? else { return Ok(()) };
        let _busy = self.busy(self.holder()?, 0);
        ring.empty(ring.next_origin());
        // A ranked writer raises `highest` before it looks at the origin, so one of the two sees the other.
        while ring.header.highest.get() > ring.header.origin.get() {
            ring.empty(ring.next_origin());
        }
        if counts {
            ring.header.written.store(0, Relaxed);
            ring.header.sampled.store(0, Relaxed);
            ring.header.starved.store(0, Relaxed);
            ring.header.consumers.stale.store(0, Relaxed);
            ring.header.consumers.dropped.store(0, Relaxed);
        }
        Ok(())
    }
}
