//! The ring of slots: which tickets are live, and how one slot is read.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::file::{Body, Table};
use super::header::Header;
use super::overlay::Overlay;
use super::schema::{Field, Layout, Schema, Settings};
use super::stamp::{Holder, Stamp};
use crate::error::Result;
use crate::memory::Mapping;
use crate::sync::{AtomicU64, Ordering::*};
use crate::update::update;

/// A row's place in the order of all writes. Tickets never repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub u64);

/// A row as it was seen, to be checked with [`Ring::is_intact`] after its bytes are copied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pick {
    pub slot: usize,
    pub ticket: Ticket,
    pub stamp: Stamp,
}

/// The window. A row that is a lap behind the head has expired, even if its slot was skipped.
#[inline]
pub(super) fn live_tickets(header: &Header, capacity: u64) -> Range<u64> {
    let floor = header.origin.get().max(header.evicted.get());
    let head = header.head.load(SeqCst).max(floor);
    floor.max(head.saturating_sub(capacity))..head
}

#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    pub table: &'a Table,
    pub header: &'a Header,
    pub body: &'a Body,
    pub map: &'a Mapping,
    pub layout: &'a Layout,
    pub capacity: u64,
    /// Its links, if its slots have none and they have been asked for.
    pub(super) overlay: Option<&'a Overlay>,
    stride: usize,
}

impl<'a> Ring<'a> {
    pub(super) fn new(table: &'a Table, body: &'a Body) -> Self {
        let (layout, capacity) = (&body.schema.layout, table.capacity());
        Self {
            table,
            header: table.header(),
            body,
            map: &body.map,
            layout,
            capacity,
            overlay: None,
            stride: layout.stride,
        }
    }

    /// The same rows, with their fields listed in another order.
    pub(super) fn with_layout(self, layout: &'a Layout) -> Self {
        Self { layout, ..self }
    }

    pub(super) fn with_overlay(self, overlay: &'a Overlay) -> Self {
        Self { overlay: Some(overlay), ..self }
    }

    #[inline]
    pub fn window(&self) -> Range<u64> {
        live_tickets(self.header, self.capacity)
    }

    /// How many slots have been used since the table was last emptied.
    pub fn used(&self) -> usize {
        let origin = self.header.origin.get();
        self.header.head.load(Acquire).saturating_sub(origin).min(self.capacity) as usize
    }

    /// How many slots have ever been used.
    pub fn touched(&self) -> usize {
        self.used().max(self.header.slots_touched.load(SeqCst).min(self.capacity) as usize)
    }

    #[inline(always)]
    pub fn slot_of(&self, ticket: Ticket) -> usize {
        (ticket.0 % self.capacity) as usize
    }

    /// The ticket that `slot` has in the lap that begins at `start`.
    pub fn ticket_in_lap(&self, slot: usize, start: u64) -> u64 {
        start + (slot as u64 + self.capacity - start % self.capacity) % self.capacity
    }

    /// Where slots are reused: the ticket of the row that `slot` has had since the window began at `start`, if any.
    /// `seen` is its stamp.
    pub fn last_ticket(&self, slot: usize, seen: Stamp, start: u64) -> Option<u64> {
        let (last, end) = (self.ticket(slot).load(Relaxed), self.window().end.max(self.header.highest.get()));
        (!seen.is_empty() && (start..end).contains(&last) && self.slot_of(Ticket(last)) == slot)
            .then_some(last)
    }

    /// How many rows had this row's slot before it.
    #[inline(always)]
    pub fn generation(&self, ticket: Ticket) -> u64 {
        ticket.0 / self.capacity
    }

    /// Where `offset` within a slot is in the body.
    #[inline(always)]
    pub fn at(&self, slot: usize, offset: usize) -> usize {
        slot * self.stride + offset
    }

    #[inline(always)]
    pub fn word(&self, slot: usize, offset: usize) -> &'a AtomicU64 {
        self.map.word(self.at(slot, offset))
    }

    #[inline(always)]
    pub fn stamp(&self, slot: usize) -> &'a AtomicU64 {
        self.word(slot, 0)
    }

    #[inline(always)]
    pub fn ticket(&self, slot: usize) -> &'a AtomicU64 {
        self.word(slot, 8)
    }

    pub fn checksum(&self, slot: usize) -> &'a AtomicU32 {
        self.map.at(self.at(slot, self.layout.check))
    }

    #[inline(always)]
    pub fn prefetch(&self, slot: usize) {
        self.map.prefetch(self.at(slot, 0), self.layout.used.min(512));
    }

    /// The row in `slot`, if it is readable and its ticket is `oldest` or later.
    #[inline(always)]
    pub fn observe(&self, slot: usize, oldest: u64) -> Option<Pick> {
        let stamp = Stamp::load(self.stamp(slot));
        let ticket = self.ticket(slot).load(Relaxed);
        (stamp.is_ready() && ticket >= oldest).then_some(Pick { slot, ticket: Ticket(ticket), stamp })
    }

    /// Whether rows are replaced out of turn. The window then stands still, and a slot's row may be laps beyond it.
    pub fn reuses_slots(&self) -> bool {
        self.body.schema.settings.reuses_slots()
    }

    /// The row `ticket`, or where slots are reused the one that has taken its place.
    #[inline(always)]
    pub fn find(&self, ticket: Ticket, oldest: u64) -> Option<Pick> {
        let row = self.observe(self.slot_of(ticket), oldest);
        row.filter(|row| row.ticket == ticket || (row.ticket > ticket && self.reuses_slots()))
    }

    /// Whether everything copied from these rows, and from their blobs, is what their writers put there.
    #[inline]
    pub fn is_intact(&self, picks: &[Pick]) -> bool {
        Stamp::end_reads();
        // The blob of an expired row may be reused while its slot stays as it was.
        let oldest = if self.layout.has_arena() { self.window().start } else { 0 };
        picks.iter().all(|pick| {
            pick.stamp.is_current(self.stamp(pick.slot))
                && self.ticket(pick.slot).load(Relaxed) == pick.ticket.0
                && pick.ticket.0 >= oldest
        })
    }

    /// Claims the next `count` tickets. The caller's seat must be flagged busy with as many.
    #[inline(always)]
    pub fn claim(&self, count: usize) -> Range<u64> {
        let mut first = 0;
        update(&self.header.head, SeqCst, SeqCst, |head| {
            first = head.max(self.header.origin.get()).max(self.header.evicted.get());
            Some(first + count as u64)
        });
        fail_point!("tickets.claimed");
        first..first + count as u64
    }

    /// Takes those slots of claimed `tickets` that are free, and returns whether none was ever used before.
    #[inline(always)]
    pub fn take_all(&self, tickets: Range<u64>, holder: Holder, held: &mut Vec<Pick>) -> bool {
        let (mut slot, count) = (self.slot_of(Ticket(tickets.start)), (tickets.end - tickets.start) as usize);
        // An emptying cannot count these slots itself: they may be claimed just after it has looked.
        let (touched, end) = (&self.header.slots_touched, self.capacity.min((slot + count) as u64));
        let fresh = touched.load(SeqCst) < end && touched.fetch_max(end, SeqCst) <= slot as u64;
        // One slot more, for the next call.
        self.map.prefetch(self.at(slot, 0), (count + 1) * self.stride);
        held.clear();
        for ticket in tickets.clone() {
            if let Some(row) = self.take(slot, Ticket(ticket), holder) {
                held.push(row);
            }
            slot = if slot + 1 == self.capacity as usize { 0 } else { slot + 1 };
        }
        if held.len() < count {
            self.note_holes(tickets.end);
        }
        fresh
    }

    /// Takes the slot of `ticket`, unless a live writer holds it or a later row has it already.
    #[inline(always)]
    pub fn take(&self, slot: usize, ticket: Ticket, holder: Holder) -> Option<Pick> {
        let seen = Stamp::load(self.stamp(slot));
        let found = self.ticket(slot).load(Relaxed);
        let overtaken = found > ticket.0 && found < self.header.head.load(Acquire);
        if overtaken || seen.holder().is_some_and(|other| self.table.is_alive(other)) {
            return None;
        }
        fail_point!("slot.seen_free");
        let stamp = seen.take(self.stamp(slot), holder)?;
        fail_point!("slot.held");
        self.ticket(slot).store(ticket.0, Relaxed);
        Some(Pick { slot, ticket, stamp })
    }

    /// Records that tickets below `until` may have no row.
    pub fn note_holes(&self, until: u64) {
        self.header.holes_until.raise(until);
        fail_point!("holes.noted");
        self.header.hole_reports.fetch_add(1, SeqCst);
    }

    /// The checksum of what `slot` holds now. `columns` stands in for reading its columns.
    pub fn digest(
        &self,
        pick: Pick,
        mut columns: Option<&mut dyn Iterator<Item = &[u8]>>,
        scratch: &mut Vec<u8>,
    ) -> u32 {
        self.hash_row(pick, scratch, |field, seed, scratch| match &mut columns {
            Some(columns) => xxh3_64_with_seed(columns.next().unwrap_or_default(), seed),
            None => self.hash(field.at(pick.slot), field.width, seed, scratch),
        })
    }

    /// As much of the checksum as a change to the slot and to the columns that are `touched` can alter. None if
    /// rows have no checksums.
    pub fn partial_digest(
        &self,
        pick: Pick,
        touched: impl Fn(&Field) -> bool,
        scratch: &mut Vec<u8>,
    ) -> Option<u32> {
        let identity = self.table.identity;
        let column = |field: &Field, seed, scratch: &mut _| match identity.version == 1 || touched(field) {
            true => self.hash(field.at(pick.slot), field.width, seed, scratch),
            false => 0,
        };
        identity.checksums.then(|| self.hash_row(pick, scratch, column))
    }

    /// Format 1 seeds each column's hash with the one before. Later ones keep them apart, and take their XOR.
    fn hash_row(
        &self,
        pick: Pick,
        scratch: &mut Vec<u8>,
        mut column: impl FnMut(&Field, u64, &mut Vec<u8>) -> u64,
    ) -> u32 {
        let covered = self.layout.check + 4;
        let slot = self.hash(self.at(pick.slot, covered), self.layout.used - covered, pick.ticket.0, scratch);
        let columns = self.layout.fields.iter().filter(|field| field.is_column()).zip(1..);
        columns.fold(slot, |all, (field, number)| match self.table.identity.version {
            1 => column(field, all, scratch),
            _ => all ^ column(field, pick.ticket.0.wrapping_add(number), scratch),
        }) as u32
    }

    fn hash(&self, offset: usize, len: usize, seed: u64, scratch: &mut Vec<u8>) -> u64 {
        scratch.resize(scratch.len().max(len), 0);
        self.map.read(offset, &mut scratch[..len]);
        xxh3_64_with_seed(&scratch[..len], seed)
    }
}

impl Table {
    /// The rows, once the first write has fixed their form.
    #[inline]
    pub(crate) fn ring(&self) -> Result<Option<Ring<'_>>> {
        Ok(self.body()?.map(|body| Ring::new(self, body)))
    }

    /// The rows, after fixing their form with `propose` if nobody has yet.
    pub(crate) fn sealed_ring(&self, propose: impl Fn(Settings) -> Result<Schema>) -> Result<Ring<'_>> {
        self.require_writable()?;
        loop {
            match self.ring()? {
                Some(ring) => return Ok(ring),
                None => self.seal(&propose)?,
            }
        }
    }
}
