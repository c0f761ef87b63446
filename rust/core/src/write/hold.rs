//! Taking hold of a stored row to change it in place, beside others who do the same.

use std::sync::Mutex;
use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

use crate::error::{Error, NoRow, Result, refuse};
use crate::fork::lock;
use crate::sample::{checked_slots, no_row};
use crate::table::follow::Entries;
use crate::table::patience::Patience;
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::seat::Busy;
use crate::table::stamp::{Holder, Stamp};

/// Longer than a process waits for a core. A hold that outlasts it belongs to one that has been stopped.
const LONGEST_HOLD: Duration = Duration::from_millis(250);
const SPIN: Duration = Duration::from_micros(50);
/// As a generation: whichever row is in the slot.
const ANY_ROW: i64 = i64::MIN;

/// The holds that this process has given up on, so that each costs one wait and not one a call.
#[derive(Default)]
pub(super) struct Stuck(Mutex<Vec<(usize, Stamp)>>);

impl Stuck {
    /// Waits for a slot to lose the `held` stamp. False if its holder is dead or stopped.
    pub fn outwait(&self, ring: Ring, slot: usize, held: Stamp) -> bool {
        let (start, is_over) = (Instant::now(), || !held.is_current(ring.stamp(slot)));
        if lock(&self.0).contains(&(slot, held)) {
            return is_over();
        }
        while !is_over() && held.holder().is_some_and(|holder| ring.table.is_alive(holder)) {
            match start.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited if waited < LONGEST_HOLD => std::thread::sleep(SPIN),
                _ => {
                    let mut known = lock(&self.0);
                    known.retain(|&(slot, stamp)| stamp.is_current(ring.stamp(slot)));
                    known.push((slot, held));
                    break;
                }
            }
        }
        is_over()
    }

    /// The row `ticket`, once nobody else is changing it. None if it has gone, or a stopped process holds it.
    pub fn find(&self, ring: Ring, ticket: Ticket) -> Option<Pick> {
        let slot = ring.slot_of(ticket);
        loop {
            let stamp = Stamp::load(ring.stamp(slot));
            let is_there = ring.ticket(slot).load(Relaxed) == ticket.0;
            if !is_there || ticket.0 < ring.window().start {
                return None;
            } else if stamp.is_ready() {
                return Some(Pick { slot, ticket, stamp });
            } else if !self.outwait(ring, slot, stamp) {
                return None;
            }
        }
    }

    /// The row that each slot and generation name, or None for one that no row can have. Without a generation
    /// it is the row that is there now, and an empty slot is an error.
    pub fn targets(&self, ring: Ring, slots: &[i64], generations: Option<&[i64]>) -> Result<Vec<Target>> {
        if generations.is_some_and(|generations| generations.len() != slots.len()) {
            refuse!("There must be one generation for each of the {} indices.", slots.len());
        }
        let mut patience = Patience::new(Duration::from_millis(20));
        let mut current = |slot: i64| loop {
            let slot = checked_slots(ring.table, &[slot])?[0] as usize;
            let stamp = Stamp::load(ring.stamp(slot));
            match ring.observe(slot, ring.window().start) {
                Some(row) => return Ok(Target::Current(row.ticket)),
                None if self.outwait(ring, slot, stamp) || patience.waits_for(ring, slot) => {}
                None => return Err(no_row(slot)),
            }
        };
        let target = |(position, &slot): (usize, &i64)| match generations.map_or(ANY_ROW, |all| all[position])
        {
            ANY_ROW => current(slot),
            generation if generation < 0 => Ok(Target::Nothing),
            // A batch from before the table was emptied is stale, not wrong.
            generation if (0..ring.capacity as i64).contains(&slot) => {
                let ticket = (generation as u64)
                    .checked_mul(ring.capacity)
                    .and_then(|lap| lap.checked_add(slot as u64));
                Ok(ticket.map_or(Target::Nothing, |ticket| Target::Named(Ticket(ticket))))
            }
            _ => Err(Error::Index(NoRow::Outside { index: slot, slots: ring.capacity as usize })),
        };
        slots.iter().enumerate().map(target).collect()
    }
}

/// The row that a change is meant for.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Nothing,
    /// By its generation.
    Named(Ticket),
    /// By its slot alone, in which it was when the call began.
    Current(Ticket),
}

impl Target {
    pub fn ticket(self) -> Option<Ticket> {
        match self {
            Self::Nothing => None,
            Self::Named(ticket) | Self::Current(ticket) => Some(ticket),
        }
    }

    /// For a row that could not be found. If it has been overwritten, the change counts as having come before
    /// that. Otherwise a caller who named no generation expects no update to be dropped, and is told.
    pub fn excuse(self, ring: Ring) -> Result<()> {
        let Self::Current(ticket) = self else { return Ok(()) };
        let slot = ring.slot_of(ticket);
        let is_replaced = ring.ticket(slot).load(Relaxed) > ticket.0;
        if is_replaced || ticket.0 < ring.window().start { Ok(()) } else { Err(no_row(slot)) }
    }
}

/// One call's changes to stored rows. Dropping it settles what follows from them.
pub(super) struct Change<'a> {
    ring: Ring<'a>,
    holder: Holder,
    entries: Entries,
    slots: Vec<u32>,
    grown: Vec<(Ticket, i64)>,
    _busy: Busy<'a>,
}

impl<'a> Change<'a> {
    pub fn new(ring: Ring<'a>, holder: Holder, entries: Entries) -> Self {
        Self {
            ring,
            holder,
            entries,
            slots: Vec::new(),
            grown: Vec::new(),
            _busy: ring.table.busy(holder, 0),
        }
    }

    fn budgeted(&self, slot: usize) -> Option<i64> {
        (self.ring.layout.bytes_before != 0).then(|| self.ring.budgeted(slot, self.ring.blob(slot)).into())
    }

    /// None if the row has changed since it was seen.
    pub fn hold(&mut self, row: Pick) -> Option<Pick> {
        fail_point!("rewrite.row_seen");
        let stamp = row.stamp.take(self.ring.stamp(row.slot), self.holder)?;
        fail_point!("rewrite.held");
        self.ring.note_change(row.slot, self.entries);
        self.grown.extend(self.budgeted(row.slot).map(|bytes| (row.ticket, -bytes)));
        Some(Pick { stamp, ..row })
    }

    pub fn publish(&mut self, held: Pick) {
        fail_point!("rewrite.checksummed");
        if let Some((bytes, (_, growth))) = self.budgeted(held.slot).zip(self.grown.last_mut()) {
            *growth += bytes;
        }
        held.stamp.publish(self.ring.stamp(held.slot));
        fail_point!("rewrite.published");
        self.slots.push(held.slot as u32);
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let ring = self.ring;
        // Whoever expired these rows, or began to keep priorities, while they were held had to pass them over.
        ring.reconcile(&self.slots);
        ring.recount_bytes(std::mem::take(&mut self.grown));
        ring.evict();
        let ranking = ring.body.schema.settings.ranking.as_ref();
        if ranking.is_some_and(|ranking| self.entries.meets(Entries::of([&ranking.key]))) {
            ring.header.reranked.fetch_add(1, SeqCst);
        }
    }
}
