//! Copying the rows of one table into another, while writers may go on in the first.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use super::arena::Blob;
use super::cohorts::Cut;
use super::contents::Contents;
use super::links::{Back, Next};
use super::patience::Patience;
use super::ring::{Pick, Ring, Ticket};
use super::stamp::Holder;
use super::stock::Carried;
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
        // A ranked table's rows all get one generation, which none of them has had.
        let unused = header.highest.get().div_ceil(ring.capacity);
        let (home_first, generation) =
            (window.start - origin, ring.generation(Ticket(window.start)).max(unused));
        Self { window, home_capacity: ring.capacity, home_first, generation }
    }

    /// Whether each row can have its own slot in a table of this capacity.
    pub fn keeps_slots(&self, capacity: u64) -> bool {
        let end = self.home_first + (self.window.end - self.window.start);
        capacity == self.home_capacity || end <= capacity.min(self.home_capacity)
    }
}

/// One row, copied out of its table.
struct RowCopy<'a> {
    contents: Contents<'a>,
    back: Back,
    position: u64,
    uses: Carried,
    next: Option<Next>,
    /// The word that `next` was read from. At an episode's end it may lead to the next one.
    next_bits: u64,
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
            if self.has_links() {
                (into.next_bits, into.back) = (self.next_bits(row.slot), self.back_of(row.slot));
                into.next = Some(Next::decode(into.next_bits));
            }
            if self.layout.position != 0 {
                into.position = self.word(row.slot, self.layout.position).load(Relaxed);
            }
            into.uses = self.carried(row);
            into.priority = self.tree().and_then(|tree| tree.load(row.slot).priority());
            let copied = into.contents.read(row);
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

    /// Stores a copied row, whose ticket and links move by `shift`.
    fn place(&self, row: &RowCopy, held: Pick, blob: Blob, shift: u64, scratch: &mut Vec<u8>) {
        row.contents.place(held.slot, blob);
        if self.layout.position != 0 {
            self.word(held.slot, self.layout.position).store(row.position, Relaxed);
        }
        self.set_carried(held, row.uses);
        if let Some(next) = row.next.filter(|_| self.layout.next != 0) {
            let next = match next {
                Next::End => row.next_bits,
                Next::Open(_) => Next::Open(held.ticket).encode(),
                Next::Row { ticket, same } => {
                    Next::Row { ticket: Ticket(ticket.0.wrapping_add(shift)), same }.encode()
                }
            };
            self.next_word(held.slot).store(next, Relaxed);
            self.back(held.slot).store(row.back.0, Relaxed);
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

    /// Grows the arena for the rows of `source`, so that a full disk is found while the old rows are still there.
    pub(super) fn make_room_for(&self, source: Ring, extent: &Extent) -> Result<()> {
        if !self.layout.has_arena() {
            return Ok(());
        }
        let (mut contents, mut bytes) = (Contents::new(source, *self), 0);
        let rows = extent.window.clone().filter_map(|ticket| source.find(Ticket(ticket), 0));
        if contents.are_alike() {
            let blobs = rows.filter_map(|row| source.needed_blob(row.slot)).map(|blob| blob.len as usize);
            bytes = blobs.sum::<usize>() + source.packed_bytes() as usize;
        } else if self.table.is_on_disk() {
            for row in rows {
                let is_last =
                    source.layout.next == 0 || !matches!(source.next(row.slot), Next::Row { same: true, .. });
                if contents.read(row)? {
                    bytes += contents.room(is_last)?;
                }
            }
        }
        self.make_room(bytes)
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
        let mut row = RowCopy {
            contents: Contents::new(source, *self),
            back: Back::default(),
            next: None,
            next_bits: 0,
            position: 0,
            uses: Carried::default(),
            priority: None,
        };
        let (mut packer, mut scratch, mut copied) = (self.packer(holder), Vec::new(), 0);
        // For rows that are yet to come and to be compressed, the first ticket of their episode.
        let mut episodes = HashMap::new();
        let mut patience = Patience::new(Duration::from_millis(100));
        // Where the lateness changed, and to what.
        let mut lateness = vec![(0, 0)];
        // The rows whose `next` values are in a row that is yet to come, if it ever does, and those values.
        let mut waiting = BTreeMap::new();
        // A plain queue gives its rows by ticket. One that has come since the copy began would be given before
        // older ones, so the copy has it as read, like the row that it replaced.
        let is_ordered =
            source.stock().is_some_and(|own| own.rules.queue.is_some() && !own.rules.reuses_slots);
        let mut cut = Cut::new(source, *self);
        for ticket in window {
            let moved = Ticket(ticket.wrapping_add(shift));
            let found = source.copy_out(Ticket(ticket), &mut row, &mut patience)?;
            let late = found.map_or(0, |found| found.0 - ticket);
            if late != 0 && is_ordered {
                row.uses.spend();
            }
            if lateness.last().is_some_and(|&(_, last)| last != late) {
                lateness.push((ticket, late));
            }
            let previous = ticket.saturating_sub(row.back.distance());
            if previous != ticket
                && lateness[lateness.partition_point(|&(from, _)| from <= previous) - 1].1 != late
            {
                row.back = row.back.broken();
            }
            let waits = self.layout.blob != 0 && matches!(row.next, Some(Next::Row { same: true, .. }));
            let mut stream = 0;
            if self.layout.packs > 0 && source.has_links() {
                stream = episodes.remove(&ticket).unwrap_or(ticket);
                if let Some(Next::Row { ticket: next, .. }) =
                    row.next.filter(|_| found.is_some() && late == 0)
                {
                    episodes.insert(next.0, stream);
                }
            }
            let blob = match found {
                Some(_) => row.contents.store(&mut packer, stream, !waits)?,
                None => Blob::default(),
            };
            fail_point!("copy.row_read");
            match found.and_then(|_| self.take(self.slot_of(moved), moved, holder)) {
                Some(held) => {
                    self.place(&row, held, blob, shift.wrapping_sub(late), &mut scratch);
                    copied += 1;
                    cut.iter_mut().for_each(|cut| cut.note(ticket + late, *self, held));
                    let before = Ticket(moved.0.wrapping_sub(row.back.distance()));
                    if waiting.contains_key(&before)
                        && self.find(before, 0).is_some_and(|row| self.successor(row, 0).is_some())
                    {
                        waiting.remove(&before);
                    }
                    waiting.extend(waits.then(|| (moved, std::mem::take(&mut row.contents.blob))));
                }
                None => self.note_holes(moved.0 + 1),
            }
            packer.log.release();
        }
        fail_point!("copy.rows_done");
        for (ticket, values) in waiting {
            self.reopen(ticket, packer.log.append([&values[..]].into_iter())?, holder, &mut scratch);
        }
        cut.into_iter().for_each(|cut| cut.trim(*self));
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
