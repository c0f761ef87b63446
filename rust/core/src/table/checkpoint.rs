//! Checkpoints. One is a table too, with just enough slots for its rows, so saving and restoring are the
//! same copy in two directions.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use super::arena::{Blob, Log};
use super::directory::{FILE_NAME, UNFINISHED, claim, make_directory, sync_directory};
use super::header::Identity;
use super::links::Next;
use super::ring::{Pick, Ring, Ticket};
use super::schema::{Schema, Settings};
use super::stamp::Holder;
use super::tree::Leaf;
use super::{Table, file_id};
use crate::error::{During, Error, Result, refuse};
use crate::os;
use crate::sample::Patience;

/// The tickets that a copy covers, and the one at which their table was last emptied.
#[derive(Clone, Default)]
struct Extent {
    origin: u64,
    window: std::ops::Range<u64>,
}

/// One row, copied out of its table.
#[derive(Default)]
struct Carried {
    fields: Vec<u8>,
    blob: Option<Vec<u8>>,
    back: u32,
    next: Option<Next>,
    priority: Option<f32>,
}

impl Ring<'_> {
    /// Copies the row `ticket`, or the row that has replaced it, and returns that row's ticket.
    fn carry(&self, ticket: Ticket, into: &mut Carried, patience: &mut Patience) -> Result<Option<Ticket>> {
        let slot = self.slot_of(ticket);
        let mut tries = 0;
        while tries < 8 {
            let Some(row) = self.observe(slot, ticket.0.max(self.window().start)) else {
                match patience.waits_for(*self, slot) {
                    true => continue,
                    false => break,
                }
            };
            tries += 1;
            into.next = (self.layout.next != 0).then(|| self.next(row.slot));
            into.back = into.next.map_or(0, |_| self.back(row.slot).load(Relaxed));
            into.priority = self.tree().and_then(|tree| tree.load(row.slot).priority());
            let mut end = 0;
            for field in self.layout.fields.iter().filter(|field| field.follows.is_none()) {
                end += field.width;
                into.fields.resize(into.fields.len().max(end), 0);
                self.map.read(field.at(row.slot), &mut into.fields[end - field.width..end]);
            }
            let copied = match self.needed_blob(row.slot) {
                Some(blob) => self.copy_blob(blob, into.blob.get_or_insert_default()),
                None => {
                    into.blob = None;
                    Ok(())
                }
            };
            if self.is_intact(&[row]) && into.next.is_none_or(|next| next == self.next(row.slot)) {
                return copied.map(|()| Some(row.ticket));
            }
        }
        Ok(None)
    }

    /// Stores a carried row, whose ticket and links move by `shift`.
    fn place(&self, row: &Carried, held: Pick, blob: Blob, shift: u64, scratch: &mut Vec<u8>) {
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
        self.charge(held.slot, blob);
        if let Some(tree) = self.tree() {
            tree.leaf(held.slot)
                .store(Leaf::new(self.generation(held.ticket), row.priority.unwrap_or(1.0)).0, Release);
        }
        if self.table.identity.checksums {
            self.checksum(held.slot).store(self.digest(held, None, scratch), Relaxed);
        }
        held.stamp.publish(self.stamp(held.slot));
    }

    /// Replaces every row by those of `source`, in their slots if they fit there. Returns how many it copied.
    ///
    /// Writers may outrun the copy. Each slot then gives the row that it holds by that time, under the ticket
    /// that it had in `extent`, and only rows that are the same number of laps late stay linked.
    fn copy_from(&self, source: Ring, extent: &Extent, holder: Holder) -> Result<u64> {
        let Extent { origin, window } = extent.clone();
        let same_size = source.capacity == self.capacity;
        let same_slots = same_size || window.end - origin <= self.capacity.min(source.capacity);
        // The first ticket of the lap that holds the oldest row, or that row's own where slots must move.
        let first = if same_slots { window.start / source.capacity * source.capacity } else { window.start };
        let shift = self.empty(if same_size { first } else { 0 }).wrapping_sub(first);
        self.header.evicted.raise(window.start.wrapping_add(shift));

        let mut log: Option<Log> = (self.layout.blob != 0).then(|| self.log(holder, true, 0));
        let (mut row, mut scratch, mut copied) = (Carried::default(), Vec::new(), 0);
        let mut patience = Patience::new(Duration::from_millis(100));
        // Where the lateness changed, and to what.
        let mut lateness = vec![(0, 0)];
        for ticket in window.clone() {
            let moved = Ticket(ticket.wrapping_add(shift));
            let found = source.carry(Ticket(ticket), &mut row, &mut patience)?;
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
            let blob = match (&mut log, &row.blob) {
                (Some(log), Some(bytes)) if found.is_some() => log.append([&bytes[..]].into_iter())?,
                _ => Blob::default(),
            };
            self.header.head.fetch_max(moved.0 + 1, SeqCst);
            match found.and_then(|_| self.take(self.slot_of(moved), moved, holder)) {
                Some(held) => {
                    self.place(&row, held, blob, shift.wrapping_sub(late), &mut scratch);
                    copied += 1;
                }
                None => self.doubt(moved.0 + 1),
            }
            log.iter_mut().for_each(Log::release);
        }
        self.header.head.fetch_max(window.end.wrapping_add(shift), SeqCst);
        self.evict();
        self.rebuild_priorities(self.touched());
        if same_slots {
            self.header
                .lanes
                .iter()
                .zip(&source.header.lanes)
                .for_each(|(lane, saved)| lane.copy_from(saved));
        }
        Ok(copied)
    }
}

impl Table {
    fn extent(&self) -> Result<Extent> {
        let extent = |ring: Ring| Extent { origin: ring.header.origin.get(), window: ring.window() };
        Ok(self.ring()?.map(extent).unwrap_or_default())
    }

    /// Replaces this table's rows, counts and epochs by those of `source`. Returns how many rows it copied.
    fn copy_from(&self, source: &Table, extent: &Extent) -> Result<u64> {
        let (header, saved) = (self.header(), source.header());
        let Some(from) = source.ring()? else { return self.clear(true).map(|()| 0) };
        let form = &from.body.schema.form;
        let ring = self.sealed_ring(|settings| Schema::new(self.identity, settings, form.clone()))?;
        let describe = |ring: Ring| {
            let mut fields: Vec<_> = ring
                .layout
                .fields
                .iter()
                .map(|f| format!("{} {} {:?}", f.path, f.dtype.name(), f.shape))
                .collect();
            let blanks = ring.body.schema.blanks.iter();
            fields.extend(blanks.map(|b| format!("{} {}", b.path, if b.is_none { "None" } else { "empty" })));
            fields.sort();
            fields
        };
        if describe(ring) != describe(from) {
            refuse!(
                "The checkpoint's rows have {}, but this buffer's have {}. Nothing was changed.",
                describe(from).join(", "),
                describe(ring).join(", ")
            );
        }
        // The same fields may have been written in another order.
        let mut layout = from.layout.clone();
        layout.fields.sort_by_key(|field| ring.layout.fields.iter().position(|own| own.path == field.path));
        let holder = self.holder()?;
        if ring.layout.blob != 0 {
            // Before anything is lost: a full disk must leave the old rows.
            let live =
                extent.window.clone().filter_map(|ticket| from.needed_blob(from.slot_of(Ticket(ticket))));
            ring.make_room(live.map(|blob| blob.len as usize).sum())?;
        }
        let _busy = self.busy(holder, 0);
        header.pickled.fetch_or(saved.pickled.load(Acquire), SeqCst);
        let copied = ring.copy_from(from.with_layout(&layout), extent, holder)?;
        header.pickled.fetch_or(saved.pickled.load(Acquire), SeqCst);
        for (own, saved) in [
            (&header.written, &saved.written),
            (&header.sampled, &saved.sampled),
            (&header.largest, &saved.largest),
        ] {
            own.store(saved.load(Relaxed), Relaxed);
        }
        Ok(copied)
    }

    /// Makes `blank` a copy of this table, with other `notes` if given.
    fn fill(&self, blank: &Table, extent: &Extent, notes: Option<serde_json::Value>) -> Result<()> {
        let settings = self.settings()?;
        blank.configure(Settings { notes: notes.unwrap_or(settings.notes), ..settings })?;
        if let Some(priorities) = self.priorities()? {
            blank.prioritize(priorities.alpha, priorities.eps)?;
        }
        // A row that is evicted, unlike one that is overwritten, leaves none in its place.
        let stored = self.len()?.min(extent.window.end - extent.window.start);
        let copied = blank.copy_from(self, extent)?;
        if copied < stored / 2 && stored >= 16 {
            return Err(Error::Busy(format!(
                "Only {copied} of {stored} rows could be copied before writers evicted them, so nothing was \
                 saved. Slow the writers, or raise max_bytes."
            )));
        }
        Ok(())
    }

    fn checkpoint_identity(&self, extent: &Extent, on_disk: bool) -> Identity {
        let capacity = (extent.window.end - extent.origin).clamp(1, self.capacity());
        Identity { capacity, checksums: true, on_disk }
    }

    /// Saves a checkpoint in `directory`. One that is there stays whole until the new one replaces it.
    pub fn save(&self, directory: &Path, notes: serde_json::Value) -> Result<()> {
        make_directory(directory)?;
        let (path, action) =
            (directory.join(FILE_NAME), || format!("Cannot save a checkpoint in {directory:?}"));
        if fs::metadata(&path).is_ok_and(|found| Some(file_id(&found)) == self.id().ok()) {
            return self.flush_in(directory);
        }
        drop(claim(&path)?);
        for entry in fs::read_dir(directory).during(action)?.flatten() {
            // What a killed save left. One still being written is open, or too new to have a length.
            let left = entry.file_name().to_string_lossy().starts_with(UNFINISHED);
            if left
                && entry.metadata().is_ok_and(|found| found.len() > 1 << 18)
                && claim(&entry.path()).is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let (file, name) =
            tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(directory).during(action)?.into_parts();
        let extent = self.extent()?;
        let copy = Self::create(file, self.checkpoint_identity(&extent, true))?;
        self.fill(&copy, &extent, Some(notes))?;
        copy.flush()?;
        name.persist(&path).map_err(|failed| failed.error).during(action)?;
        sync_directory(directory)
    }

    /// A checkpoint in memory. The bytes of its `file` are all of it.
    pub fn checkpoint(&self, notes: Option<serde_json::Value>) -> Result<Arc<Self>> {
        let extent = self.extent()?;
        let copy = Self::anonymous(self.checkpoint_identity(&extent, false))?;
        self.fill(&copy, &extent, notes).map(|()| copy)
    }

    /// The checkpoint in `bytes`, open for reading.
    pub fn from_bytes(bytes: &[u8]) -> Result<Arc<Self>> {
        let action = || "Cannot read the checkpoint".to_string();
        let file = os::memory_file().during(action)?;
        file.write_all_at(bytes, 0).during(action)?;
        Self::map(file, false).map(Arc::new)
    }

    /// Makes this new table a copy of `source`, with its settings.
    pub fn imitate(&self, source: &Table) -> Result<()> {
        source.fill(self, &source.extent()?, None)
    }

    /// Replaces the rows by those of `checkpoint`, after checking all of it.
    pub fn restore(&self, checkpoint: &Table) -> Result<()> {
        if self.id()? == checkpoint.id()? {
            return Ok(());
        }
        let verdict = checkpoint.verify()?;
        if let Some(fault) = verdict.faults.first() {
            return Err(Error::Damaged(format!("The checkpoint is damaged: {fault}. Nothing was changed.")));
        }
        let (own, saved) = (self.settings()?, checkpoint.settings()?);
        let span = checkpoint.ring()?.map_or(0, |ring| ring.window().end - ring.window().start);
        let once = |settings: &Settings| {
            settings.episodes.as_ref().map(|episodes| episodes.store_once.clone()).unwrap_or_default()
        };
        let kind = |settings: &Settings| if settings.heterogeneous { "heterogeneous" } else { "fixed" };
        if own.heterogeneous != saved.heterogeneous {
            refuse!("The checkpoint has {} rows, but this storage is for {} ones.", kind(&saved), kind(&own));
        } else if span > self.capacity() {
            refuse!("The checkpoint has {span} rows, but this storage holds only {}.", self.capacity());
        } else if own.episodes.is_some() && saved.episodes.is_none() && span > 0 {
            refuse!(
                "This buffer samples along episodes, but the checkpoint's rows were written without links. \
                 Load it into a plain buffer, and extend this one with those rows, oldest first."
            );
        } else if once(&own) != once(&saved) {
            refuse!("This buffer's store_once differs from the checkpoint's.");
        }
        self.holder()?;
        if self.live_writers() > 1 {
            return Err(Error::Busy(
                "Cannot load while another process writes to this table. Stop it first.".into(),
            ));
        }
        self.copy_from(checkpoint, &checkpoint.extent()?)?;
        match (self.priorities()?, checkpoint.priorities()?) {
            (Some(own), Some(saved)) if (own.alpha, own.eps) != (saved.alpha, saved.eps) => {
                self.prioritize(saved.alpha, saved.eps)
            }
            _ => Ok(()),
        }
    }
}
