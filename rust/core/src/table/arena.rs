//! The arena: blobs of any size, appended to chains of equal segments at the end of the file.
//!
//! A segment's stamp is empty while it is free, held while a writer appends to it, and ready once that
//! writer has published every row in it. Nothing counts what is in use, since a kill would spoil the count.
//! A writer that runs out sweeps instead: it frees each segment that no live writer holds and no live row
//! points into, and then grows the file so that a sixteenth is free. So a sweep's cost is spread over a
//! sixteenth of the rows, and no kill can leak anything.
//!
//! So a row may be given a blob only by a writer that holds the blob's segments until the row is published. For
//! one that an earlier write stored, `Log::hold` takes them again.

use std::sync::atomic::Ordering::*;

use xxhash_rust::xxh3::Xxh3Default;

use super::links::Next;
pub(crate) use super::local::Blob;
use super::local::{Cursor, Pin, SEGMENT};
use super::ring::{Pick, Ring};
use super::stamp::{Holder, Stamp};
use crate::buffer::afford;
use crate::error::{Error, Result};
use crate::fork::lock;
use crate::memory::Mapping;

/// A segment starts with its stamp, the number of the segment that continues it, and how full it is.
const NEXT: usize = 8;
const FILL: usize = 16;
/// In a table that compresses: the stamp with which it was taken to be filled, which holding it again leaves as it is.
const BIRTH: usize = 24;
const DATA: usize = 64;
const ROOM: usize = SEGMENT - DATA;

/// Appends blobs for one write. Drop it after their rows are published.
pub(crate) struct Log<'a> {
    ring: Ring<'a>,
    holder: Holder,
    /// Blobs that usually die young are kept apart, so that the others do not pin their room.
    lasting: bool,
    cursor: Option<Cursor>,
    full: Vec<Cursor>,
    /// The bytes still to come.
    expected: usize,
}

impl<'a> Ring<'a> {
    fn arena_start(&self) -> usize {
        self.body.start + self.layout.arena
    }

    pub fn segments(&self) -> usize {
        self.header.segments.load(Acquire) as usize
    }

    pub(super) fn segments_in_file(&self) -> Result<usize> {
        Ok(self.table.file_len()?.saturating_sub(self.arena_start()) / SEGMENT)
    }

    pub(super) fn check_arena_length(&self) -> Result<()> {
        self.arena(self.segments()).map(drop)
    }

    /// A mapping in which the first `count` segments are backed by the file.
    #[inline]
    pub(super) fn arena(&self, count: usize) -> Result<&'a Mapping> {
        let mapped = &self.body.arena;
        if count > mapped.known.load(Acquire) || mapped.longest.load(Acquire) == 0 {
            self.remap(count)?;
        }
        let longest = mapped.maps[mapped.longest.load(Acquire) - 1].get();
        longest.ok_or_else(|| Error::damaged("its arena is not mapped"))
    }

    #[cold]
    fn remap(&self, count: usize) -> Result<()> {
        let (mapped, found) = (&self.body.arena, self.segments_in_file()?);
        let len = |index: usize| (64 * SEGMENT) << (2 * index);
        let index =
            (0..mapped.maps.len()).find(|&index| len(index) >= found * SEGMENT).filter(|_| count <= found);
        let index = index.ok_or_else(|| Error::damaged("the file is truncated within its arena"))?;
        let (file, writable) = (&self.table.file, self.table.writable);
        mapped.maps[index]
            .get_or_try_init(|| Mapping::new(file, self.arena_start(), len(index), writable).map(Box::new))?;
        mapped.longest.fetch_max(index + 1, AcqRel);
        mapped.known.fetch_max(found, AcqRel);
        Ok(())
    }

    #[inline]
    pub fn blob(&self, slot: usize) -> Blob {
        self.blob_at(slot, self.layout.blob)
    }

    pub fn set_blob(&self, slot: usize, blob: Blob) {
        self.set_blob_at(slot, self.layout.blob, blob);
    }

    #[inline]
    pub fn blob_at(&self, slot: usize, offset: usize) -> Blob {
        let sizes = self.word(slot, offset + 8).load(Relaxed);
        Blob {
            position: self.word(slot, offset).load(Relaxed),
            len: sizes as u32,
            hash: (sizes >> 32) as u32,
        }
    }

    pub fn set_blob_at(&self, slot: usize, offset: usize, blob: Blob) {
        self.word(slot, offset).store(blob.position, Relaxed);
        self.word(slot, offset + 8).store(blob.sizes(), Relaxed);
    }

    /// The blobs of the slot's compressed values, and of their key frames.
    pub fn packed_blobs(&self, slot: usize) -> impl Iterator<Item = Blob> {
        let each = move |number| self.blob_at(slot, self.layout.packed + 16 * number);
        (0..2 * self.layout.packs).map(each).filter(|blob| blob.position != 0)
    }

    /// The slot's blob, unless it has none or the following row has made it garbage.
    pub fn needed_blob(&self, slot: usize) -> Option<Blob> {
        let replaced = self.layout.next != 0 && matches!(self.next(slot), Next::Row { same: true, .. });
        (self.layout.blob != 0 && !replaced).then(|| self.blob(slot)).filter(|blob| blob.position != 0)
    }

    /// Whether the row's `next` values are stored once, and the write that was to bring them has not.
    pub fn lacks_next_values(&self, row: Pick) -> bool {
        self.layout.blob != 0
            && self.layout.next != 0
            && self.needed_blob(row.slot).is_none()
            && self.successor(row, 0).is_none()
    }

    /// Calls `visit` with each piece of the first `len` bytes at `position`. Garbage in gives an error or
    /// garbage out, within the file either way.
    #[inline]
    fn pieces(
        &self,
        position: u64,
        mut len: usize,
        mut visit: impl FnMut(&Mapping, usize, usize),
    ) -> Result<()> {
        let (mut segment, mut offset) = (position as usize / SEGMENT, position as usize % SEGMENT);
        loop {
            let map = self.arena(segment.saturating_add(1))?;
            let piece = len.min(SEGMENT - offset);
            visit(map, segment * SEGMENT + offset, piece);
            len -= piece;
            if len == 0 {
                return Ok(());
            }
            (segment, offset) = (map.word(segment * SEGMENT + NEXT).load(Relaxed) as usize, DATA);
        }
    }

    /// An optimistic copy of part of a blob. Trust it, or its error, only if the row is intact afterwards.
    #[inline]
    pub fn read_blob(&self, blob: Blob, mut skip: usize, mut into: &mut [u8]) -> Result<()> {
        if skip + into.len() > blob.len as usize {
            return Err(Error::damaged("a row is shorter than its description"));
        }
        self.pieces(blob.position, skip + into.len(), |map, offset, len| {
            let skipped = skip.min(len);
            skip -= skipped;
            let (now, later) = std::mem::take(&mut into).split_at_mut(len - skipped);
            map.read(offset + skipped, now);
            into = later;
        })
    }

    /// `read_blob` of the whole of it.
    pub fn copy_blob(&self, blob: Blob, into: &mut Vec<u8>) -> Result<()> {
        self.arena((blob.len as usize).div_ceil(SEGMENT))?;
        afford((blob.len as usize).saturating_sub(into.capacity()), 1)?;
        into.resize(blob.len as usize, 0);
        self.read_blob(blob, 0, into)
    }

    pub fn prefetch_blob(&self, blob: Blob) {
        let _ = self.pieces(blob.position, 128, |map, offset, len| map.prefetch(offset, len));
    }

    /// Whether to keep apart these `bytes`, which will soon be garbage. That takes a segment of its own, so a
    /// process does it only once it has written as much.
    pub fn keeps_apart(&self, bytes: usize) -> bool {
        self.table.local.get().short_lived.fetch_add(bytes, Relaxed) >= ROOM
    }

    /// A log for about `expected` bytes.
    pub fn log(&self, holder: Holder, lasting: bool, expected: usize) -> Log<'a> {
        let mut cursors = lock(&self.table.local.get().cursors);
        let own =
            cursors.iter().position(|cursor| cursor.lasting == lasting).map(|at| cursors.swap_remove(at));
        let cursor = own.or_else(|| lasting.then(|| self.inherit(holder)).flatten());
        Log { ring: *self, holder, lasting, cursor, full: Vec::new(), expected }
    }

    /// A log of lasting blobs, which goes on from `cursor` if there is one.
    pub(super) fn log_from(&self, cursor: Option<Cursor>, holder: Holder) -> Log<'a> {
        match cursor {
            Some(_) => Log { ring: *self, holder, lasting: true, cursor, full: Vec::new(), expected: 0 },
            None => self.log(holder, true, 0),
        }
    }

    /// Voids every pin on a segment that has just been taken to be filled.
    fn mark_birth(&self, map: &Mapping, segment: usize) {
        if self.layout.packs > 0 {
            map.word(segment * SEGMENT + BIRTH).store(map.word(segment * SEGMENT).load(Relaxed), Relaxed);
        }
    }

    /// The segment that the seat's last holder left unfinished. Without this, each short-lived writer
    /// would pin a whole segment.
    fn inherit(&self, holder: Holder) -> Option<Cursor> {
        let count = self.header.seats[holder.seat].segment.load(Acquire) as usize;
        let (segment, map) = (count.checked_sub(1)?, self.arena(count).ok()?);
        let word = map.word(segment * SEGMENT);
        let seen = Stamp::load(word);
        seen.holder().filter(|last| last.seat == holder.seat && *last != holder)?;
        let fill = Some(map.word(segment * SEGMENT + FILL).load(Relaxed) as usize)
            .filter(|fill| (DATA..SEGMENT).contains(fill))?;
        fail_point!("arena.inheriting");
        let held = seen.take(word, holder)?;
        self.mark_birth(map, segment);
        Some(Cursor { segment, held, fill, lasting: true })
    }

    /// Takes a free segment, making room for `wanted` more bytes if there is none.
    fn acquire(&self, holder: Holder, wanted: usize) -> Result<(usize, Stamp)> {
        loop {
            let count = self.segments();
            let map = self.arena(count)?;
            for segment in self.header.search_from.load(Relaxed) as usize..count {
                let word = map.word(segment * SEGMENT);
                let seen = Stamp::load(word);
                if let Some(held) = seen.is_empty().then(|| seen.take(word, holder)).flatten() {
                    fail_point!("arena.segment_taken");
                    self.mark_birth(map, segment);
                    self.header.search_from.store(segment as u64 + 1, Relaxed);
                    return Ok((segment, held));
                }
            }
            self.make_room(wanted)?;
        }
    }

    /// Sweeps, and grows the file until `wanted` bytes and some slack are free.
    pub fn make_room(&self, wanted: usize) -> Result<()> {
        let in_use = self.sweep()?;
        // With `store_once` the arena is small beside the slots that a sweep must look at.
        let for_slots = if self.body.schema.settings.heterogeneous { 0 } else { self.used() * 8 / SEGMENT };
        let needed = in_use + wanted.div_ceil(ROOM).max(1);
        let grow = |count: usize| {
            let known = self.segments();
            if count > known {
                self.table
                    .grow(self.arena_start() + known * SEGMENT, self.arena_start() + count * SEGMENT)?;
                fail_point!("arena.file_grown");
                self.header.segments.fetch_max(count as u64, AcqRel);
            }
            Ok(())
        };
        grow(needed.max(in_use + (in_use / 16).max(for_slots))).or_else(|_: Error| grow(needed))?;
        fail_point!("arena.room_made");
        self.header.search_from.store(0, Relaxed);
        Ok(())
    }

    /// Frees the garbage, and returns how many segments are in use.
    fn sweep(&self) -> Result<usize> {
        let count = self.segments();
        let map = self.arena(count)?;
        // Stamps first, then rows: no new row can point into a segment that nobody held at this point,
        // unless it is taken again, which changes its stamp.
        let (mut in_use, mut last) = (0, None);
        let mut candidates: Vec<Option<Stamp>> = Vec::with_capacity(count);
        for segment in 0..count {
            let stamp = Stamp::load(map.word(segment * SEGMENT));
            let held = stamp.holder().is_some_and(|holder| {
                last = last
                    .filter(|&(known, _)| known == holder)
                    .or_else(|| Some((holder, self.table.is_alive(holder))));
                last.is_some_and(|(_, alive)| alive)
            });
            in_use += usize::from(held);
            candidates.push((!held && !stamp.is_empty()).then_some(stamp));
        }
        fail_point!("sweep.stamps_read");
        let oldest = self.window().start;
        let mut keep_segments = |slot: usize| {
            // A held slot counts too: a rewrite may keep its blob.
            let live = !Stamp::load(self.stamp(slot)).is_empty() && self.ticket(slot).load(Relaxed) >= oldest;
            let keep = |blob: Blob| {
                let _ = self.pieces(blob.position, blob.len as usize, |_, offset, _| {
                    in_use += candidates.get_mut(offset / SEGMENT).and_then(Option::take).map_or(0, |_| 1);
                });
            };
            if live {
                self.needed_blob(slot).into_iter().chain(self.packed_blobs(slot)).for_each(keep);
            }
        };
        let (first, rows) =
            ((oldest % self.capacity) as usize, (self.window().end - oldest).min(self.capacity) as usize);
        let before_wrap = rows.min(self.capacity as usize - first);
        (first..first + before_wrap).chain(0..rows - before_wrap).for_each(&mut keep_segments);
        fail_point!("sweep.rows_read");
        for (segment, stamp) in candidates.into_iter().enumerate() {
            let Some(stamp) = stamp else { continue };
            stamp.free(map.word(segment * SEGMENT));
            fail_point!("sweep.segment_freed");
        }
        Ok(in_use)
    }
}

impl Log<'_> {
    /// The cursor, moved to a new segment if it has no room.
    fn open(&mut self) -> Result<&mut Cursor> {
        match self.cursor.take() {
            Some(cursor) if cursor.fill < SEGMENT => Ok(self.cursor.insert(cursor)),
            full => {
                let previous = full.as_ref().map(|cursor| cursor.segment);
                self.full.extend(full);
                let (segment, held) = self.ring.acquire(self.holder, self.expected)?;
                if let Some(previous) = previous {
                    self.ring
                        .arena(previous + 1)?
                        .word(previous * SEGMENT + NEXT)
                        .store(segment as u64, Relaxed);
                }
                fail_point!("arena.segment_chained");
                Ok(self.cursor.insert(Cursor { segment, held, fill: DATA, lasting: self.lasting }))
            }
        }
    }

    /// Appends the parts as one blob.
    pub fn append<'b>(&mut self, parts: impl Iterator<Item = &'b [u8]>) -> Result<Blob> {
        let ring = self.ring;
        let mut hasher = ring.table.identity.checksums.then(Xxh3Default::new);
        let cursor = self.open()?;
        let (position, mut len) = ((cursor.segment * SEGMENT + cursor.fill) as u64, 0);
        for mut part in parts {
            len += part.len();
            hasher.iter_mut().for_each(|hasher| hasher.update(part));
            while !part.is_empty() {
                let cursor = self.open()?;
                let (start, map) = (cursor.segment * SEGMENT, ring.arena(cursor.segment + 1)?);
                let (now, later) = part.split_at(part.len().min(SEGMENT - cursor.fill));
                map.write(start + cursor.fill, now);
                fail_point!("arena.piece_written");
                cursor.fill += now.len();
                map.word(start + FILL).store(cursor.fill as u64, Relaxed);
                self.expected = self.expected.saturating_sub(now.len());
                part = later;
            }
        }
        if let Some(cursor) = self.cursor.as_ref().filter(|_| self.lasting) {
            ring.header.seats[self.holder.seat].segment.store(cursor.segment as u64 + 1, Release);
        }
        fail_point!("arena.blob_written");
        Ok(Blob { position, len: len as u32, hash: hasher.map_or(0, |hasher| hasher.digest() as u32) })
    }

    /// Notes where a blob is that this log has appended and not yet released.
    pub fn pin(&self, blob: Blob, into: &mut Pin) -> Result<()> {
        into.0.clear();
        self.ring.pieces(blob.position, blob.len as usize, |map, offset, _| {
            let segment = offset / SEGMENT;
            into.0.push((segment, map.word(segment * SEGMENT + BIRTH).load(Relaxed)));
        })
    }

    /// Holds the segments of a blob until the next release, so that new rows may name it. False if it has gone.
    ///
    /// A sweep that read a segment's stamp before this can no longer free it. One that reads it after the release
    /// sees the new rows.
    pub fn hold(&mut self, pin: &Pin) -> bool {
        pin.0.iter().all(|&(segment, birth)| {
            let Ok(map) = self.ring.arena(segment + 1) else { return false };
            let word = map.word(segment * SEGMENT);
            // The stamp first: if it is ready, and still the same below, the birth is that of what it holds.
            let seen = Stamp::load(word);
            if map.word(segment * SEGMENT + BIRTH).load(Relaxed) != birth {
                return false;
            }
            if !seen.is_ready() {
                return self.cursor.iter().chain(self.full.iter().rev()).any(|own| own.segment == segment);
            }
            fail_point!("arena.holding_again");
            let Some(held) = seen.take(word, self.holder) else { return false };
            fail_point!("arena.held_again");
            self.full.push(Cursor { segment, held, fill: SEGMENT, lasting: self.lasting });
            true
        })
    }

    pub(super) fn take_cursor(&mut self) -> Option<Cursor> {
        self.cursor.take()
    }

    /// Lets go of the full segments. Every row in them must be published, or never will be.
    pub fn release(&mut self) {
        for cursor in self.full.drain(..) {
            if let Ok(map) = self.ring.arena(cursor.segment + 1) {
                fail_point!("arena.releasing");
                cursor.held.publish(map.word(cursor.segment * SEGMENT));
            }
        }
    }
}

impl Drop for Log<'_> {
    fn drop(&mut self) {
        self.release();
        lock(&self.ring.table.local.get().cursors).extend(self.cursor.take());
    }
}
