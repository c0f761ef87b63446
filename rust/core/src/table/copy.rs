//! Copying the rows of one table into another, while writers may go on in the first.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use super::arena::{Blob, Log};
use super::links::Next;
use super::patience::Patience;
use super::ring::{Pick, Ring, Ticket};
use super::stamp::Holder;
use super::tree::Leaf;
use crate::error::Result;
use crate::update::update;

/// The tickets that a copy covers, and where their rows belong.
#[derive(Clone, Default)]
pub(super) struct Extent {
    pub window: Range<u64>,
    /// The capacity of the table that they were written to, and how many tickets after its origin they start.
    pub home_capacity: u64,
    pub home_first: u64,
    /// The generation of the first row, where it is known.
    generation: u64,
}

impl Extent {
    pub fn of(ring: Ring) -> Self {
        let (header, origin, window) = (ring.header, ring.header.origin.get(), ring.window());
        // A checkpoint that has been written to is its rows' home.
        if window.start == 0 && header.home_capacity.get() >= ring.capacity {
            let (home_capacity, home_first) = (header.home_capacity.get(), header.home_first.get());
            return Self { window, home_capacity, home_first, generation: home_first / home_capacity };
        }
        let (home_first, generation) = (window.start - origin, ring.generation(Ticket(window.start)));
        Self { window, home_capacity: ring.capacity, home_first, generation }
    }

    /// Whether each row can have its own slot in a table of this capacity.
    pub fn keeps_slots(&self, capacity: u64) -> bool {
        let end = self.home_first + (self.window.end - self.window.start);
        capacity == self.home_capacity || end <= capacity.min(self.home_capacity)
    }
}

/// One row, copied out of its table.
#[derive(Default)]
struct RowCopy {
    fields: Vec<u8>,
    /// A heterogeneous row, or the `next` values that are stored once, wherever they were.
    blob: Vec<u8>,
    back: u32,
    next: Option<Next>,
    priority: Option<f32>,
}

impl Ring<'_> {
    /// Copies the row `ticket`, or the row that has replaced it, and returns that row's ticket.
    fn copy_out(
        &self,
        ticket: Ticket,
        into: &mut RowCopy,
        patience: &mut Patience,
    ) -> Result<Option<Ticket>> {
        let slot = self.slot_of(ticket);
        let mut tries = 0;
        while tries < 8 {
            let Some(row) = self.observe(slot, ticket.0.max(self.window().start)) else {
                match patience.waits_for(*self, slot) {
                    true => continue,
                    false => break,
                }
            };
            into.next = (self.layout.next != 0).then(|| self.next(row.slot));
            into.back = into.next.map_or(0, |_| self.back(row.slot).load(Relaxed));
            into.priority = self.tree().and_then(|tree| tree.load(row.slot).priority());
            let mut end = 0;
            for field in self.layout.fields.iter().filter(|field| field.follows.is_none()) {
                end += field.width;
                into.fields.resize(into.fields.len().max(end), 0);
                self.map.read(field.at(row.slot), &mut into.fields[end - field.width..end]);
            }
            let copied = self.copy_blob_out(row, &mut into.blob);
            if let (Ok(false), Some(Next::Row { ticket, .. })) = (&copied, into.next)
                && patience.waits_for(*self, self.slot_of(ticket))
            {
                continue;
            }
            tries += 1;
            let unchanged =
                self.is_intact(&[row]) && into.next.is_none_or(|next| next == self.next(row.slot));
            if unchanged && copied? {
                return Ok(Some(row.ticket));
            }
        }
        Ok(None)
    }

    /// False if the following row has the values, and cannot be read.
    fn copy_blob_out(&self, row: Pick, into: &mut Vec<u8>) -> Result<bool> {
        let (fields, blob) = (&self.layout.fields, self.needed_blob(row.slot));
        if self.layout.blob == 0 || fields.is_empty() {
            return blob.map_or(Ok(()), |blob| self.copy_blob(blob, into)).map(|()| true);
        }
        let following = blob.map_or_else(|| self.successor(row, 0), |_| None);
        let mut end = 0;
        for (field, own) in fields.iter().filter_map(|field| Some((field, &fields[field.follows?]))) {
            end += field.width;
            into.resize(into.len().max(end), 0);
            let value = &mut into[end - field.width..end];
            match (blob, following) {
                (Some(blob), _) => self.read_blob(blob, field.offset, value)?,
                (None, Some(following)) => self.map.read(own.at(following.slot), value),
                (None, None) => return Ok(false),
            }
        }
        Ok(self.is_intact(following.as_slice()))
    }

    /// Stores a copied row, whose ticket and links move by `shift`.
    fn place(&self, row: &RowCopy, held: Pick, blob: Blob, shift: u64, scratch: &mut Vec<u8>) {
        let mut start = 0;
        for field in self.layout.fields.iter().filter(|field| field.follows.is_none()) {
            self.map.write(field.at(held.slot), &row.fields[start..start + field.width]);
            start += field.width;
        }
        if self.layout.blob != 0 {
            self.set_blob(held.slot, blob);
        }
        if let Some(next) = row.next.filter(|_| self.layout.next != 0) {
            let next = match next {
                Next::End => Next::End,
                Next::Open(_) => Next::Open(held.ticket),
                Next::Row { ticket, same } => {
                    Next::Row { ticket: Ticket(ticket.0.wrapping_add(shift)), same }
                }
            };
            self.next_word(held.slot).store(next.encode(), Relaxed);
            self.back(held.slot).store(row.back, Relaxed);
        }
        self.count_bytes(held.slot, blob);
        if let Some(tree) = self.tree() {
            tree.leaf(held.slot)
                .store(Leaf::new(self.generation(held.ticket), row.priority.unwrap_or(1.0)).0, Release);
        }
        self.checksum_and_publish(held, scratch);
    }

    fn checksum_and_publish(&self, held: Pick, scratch: &mut Vec<u8>) {
        fail_point!("copy.row_placed");
        if self.table.identity.checksums {
            self.checksum(held.slot).store(self.digest(held, None, scratch), Relaxed);
        }
        held.stamp.publish(self.stamp(held.slot));
    }

    /// Replaces every row by those of `source`, in their slots if they fit there. Returns how many it copied.
    pub(super) fn copy_from(&self, source: Ring, extent: &Extent, holder: Holder) -> Result<u64> {
        let count = extent.window.end - extent.window.start;
        let _busy = self.table.busy(holder, count as usize);
        let first = self.start_afresh(extent, count, holder);
        self.copy_rows(source, extent.window.clone(), first, holder)
            .inspect_err(|_| self.note_holes(first + count))
    }

    /// Empties the table, and returns the first of `count` tickets for the rows of `extent`. They are claimed
    /// before anything else, so that a writer that comes during the copy gets none of them.
    fn start_afresh(&self, extent: &Extent, count: u64, holder: Holder) -> u64 {
        let first_slot =
            if extent.keeps_slots(self.capacity) { extent.home_first % extent.home_capacity } else { 0 };
        let lap = if extent.home_capacity == self.capacity { extent.generation * self.capacity } else { 0 };
        // Until they have expired, the tickets that the head jumps over are without rows too.
        let _skipped = self.table.busy(holder, self.capacity as usize);
        let (least, mut origin) = (self.next_origin().max(lap), 0);
        update(&self.header.head, SeqCst, SeqCst, |head| {
            origin = least.max(head.next_multiple_of(self.capacity));
            Some(origin + first_slot + count)
        });
        fail_point!("copy.tickets_claimed");
        self.empty(origin);
        self.header.evicted.raise(origin + first_slot);
        origin + first_slot
    }

    /// Copies the rows in `window` to the tickets from `first` on.
    ///
    /// Writers may outrun the copy. Each slot then gives the row that it holds by that time, under the ticket
    /// that it had in `window`, and only rows that are the same number of laps late stay linked.
    fn copy_rows(&self, source: Ring, window: Range<u64>, first: u64, holder: Holder) -> Result<u64> {
        let shift = first.wrapping_sub(window.start);
        let mut log: Option<Log> = (self.layout.blob != 0).then(|| self.log(holder, true, 0));
        let (mut row, mut scratch, mut copied) = (RowCopy::default(), Vec::new(), 0);
        let mut patience = Patience::new(Duration::from_millis(100));
        // Where the lateness changed, and to what.
        let mut lateness = vec![(0, 0)];
        // The rows whose `next` values are in a row that is yet to come, if it ever does, and those values.
        let mut waiting = BTreeMap::new();
        for ticket in window {
            let moved = Ticket(ticket.wrapping_add(shift));
            let found = source.copy_out(Ticket(ticket), &mut row, &mut patience)?;
            let late = found.map_or(0, |found| found.0 - ticket);
            if lateness.last().is_some_and(|&(_, last)| last != late) {
                lateness.push((ticket, late));
            }
            let previous = ticket.saturating_sub(row.back.into());
            if row.back != 0
                && lateness[lateness.partition_point(|&(from, _)| from <= previous) - 1].1 != late
            {
                row.back = u32::MAX;
            }
            let waits = matches!(row.next, Some(Next::Row { same: true, .. }));
            let blob = match &mut log {
                Some(log) if found.is_some() && !waits => log.append([&row.blob[..]].into_iter())?,
                _ => Blob::default(),
            };
            fail_point!("copy.row_read");
            match found.and_then(|_| self.take(self.slot_of(moved), moved, holder)) {
                Some(held) => {
                    self.place(&row, held, blob, shift.wrapping_sub(late), &mut scratch);
                    copied += 1;
                    let before = Ticket(moved.0.wrapping_sub(row.back.into()));
                    if waiting.contains_key(&before)
                        && self.find(before, 0).is_some_and(|row| self.successor(row, 0).is_some())
                    {
                        waiting.remove(&before);
                    }
                    waiting.extend(waits.then(|| (moved, std::mem::take(&mut row.blob))));
                }
                None => self.note_holes(moved.0 + 1),
            }
            log.iter_mut().for_each(Log::release);
        }
        fail_point!("copy.rows_done");
        if let Some(log) = &mut log {
            for (ticket, values) in waiting {
                self.reopen(ticket, log.append([&values[..]].into_iter())?, holder, &mut scratch);
            }
        }
        self.evict();
        self.rebuild_priorities(self.touched());
        Ok(copied)
    }

    /// Makes a row the last of its open episode, with its `next` values in `blob`.
    fn reopen(&self, ticket: Ticket, blob: Blob, holder: Holder, scratch: &mut Vec<u8>) {
        let Some(row) = self.find(ticket, 0) else { return };
        let Some(stamp) = row.stamp.take(self.stamp(row.slot), holder) else { return };
        fail_point!("copy.reopening");
        self.set_blob(row.slot, blob);
        self.next_word(row.slot).store(Next::Open(ticket).encode(), Relaxed);
        self.checksum_and_publish(Pick { stamp, ..row }, scratch);
    }
}
