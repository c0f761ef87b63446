//! Looking at a table without changing it: a summary, and a check of every row.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::atomic::Ordering::*;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::arena::Blob;
use super::file::Table;
use super::guarded::{MAX_TICKET, is_guarded};
use super::local::SEGMENT;
use super::priority::Priorities;
use super::ring::{Pick, Ring, Ticket};
use super::schema::{Field, Settings};
use super::stamp::Stamp;
use crate::error::Result;
use crate::row::Path;

const FAULTS_LISTED: usize = 20;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub format: u32,
    pub capacity: u64,
    pub rows: u64,
    pub written: u64,
    pub sampled: u64,
    /// Rows dropped by recovery from a power loss, over the table's life.
    pub dropped: u64,
    /// The bytes of the stored rows themselves.
    pub row_bytes: u64,
    pub arena_bytes: u64,
    pub file_bytes: u64,
    /// The memory or disk that the file really takes.
    pub allocated_bytes: u64,
    pub live_writers: usize,
    pub pickles: bool,
    pub priorities: Option<Priorities>,
    pub fields: Vec<Field>,
    pub settings: Settings,
}

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    /// Rows found whole.
    pub rows: u64,
    pub dropped: u64,
    pub fault_count: u64,
    /// The first few faults.
    pub faults: Vec<String>,
}

impl Verdict {
    fn fault(&mut self, fault: String) {
        self.fault_count += 1;
        if self.faults.len() < FAULTS_LISTED {
            self.faults.push(fault);
        }
    }
}

impl Ring<'_> {
    pub(super) fn blob_is_whole(&self, blob: Blob, scratch: &mut Vec<u8>) -> bool {
        blob.position != 0
            && self.copy_blob(blob, scratch).is_ok()
            && (!self.table.identity.checksums || xxh3_64(scratch) as u32 == blob.hash)
    }

    /// What is wrong with a row, if anything. Believe it only if the row is intact afterwards.
    pub(super) fn fault(&self, row: Pick, with_blob: bool, scratch: &mut Vec<u8>) -> Option<&'static str> {
        if row.ticket.0 >= MAX_TICKET || self.slot_of(row.ticket) != row.slot {
            return Some("has an impossible ticket");
        }
        if self.table.identity.checksums
            && self.digest(row, None, scratch) != self.checksum(row.slot).load(Relaxed)
        {
            return Some("fails its checksum");
        }
        if self.layout.next != 0 && !is_guarded(self.next_word(row.slot).load(Relaxed)) {
            return Some("has a damaged link");
        }
        if with_blob && !self.packs_are_whole(row.slot, scratch) {
            return Some("has a compressed value that fails its checksum");
        }
        let torn =
            self.needed_blob(row.slot).is_some_and(|blob| with_blob && !self.blob_is_whole(blob, scratch));
        Stamp::end_reads();
        (torn && self.needed_blob(row.slot).is_some()).then_some("fails its checksum in the arena")
    }

    /// Whether a count that covers every live row stops short of this one.
    fn is_uncounted(&self, row: Pick) -> bool {
        let window = self.window();
        let arrival = || self.word(row.slot, self.layout.group + 8).load(Relaxed);
        row.ticket.0 >= window.start
            && (row.ticket.0 >= window.end.max(self.header.highest.get())
                || self.ticket_in_lap(row.slot, window.start) >= window.end
                || (self.layout.group != 0 && arrival() >= self.header.consumers.arrivals.load(SeqCst)))
    }

    fn verify(&self, verdict: &mut Verdict) -> Result<()> {
        self.check_arena_length()?;
        let (passes, window) = (self.header.passes.load(SeqCst), self.window());
        let quiet = self.table.repair()?.is_none();
        let (mut scratch, mut missing, mut leafless) = (Vec::new(), Vec::new(), 0);
        // A slot beyond the head is looked at too, in case the head is what changed.
        let slots = if self.table.identity.checksums { self.capacity as usize } else { self.touched() };
        for slot in 0..slots {
            let stamp = Stamp::load(self.stamp(slot));
            if !(stamp.is_ready() || stamp.is_empty() || stamp.holder().is_some()) {
                verdict.fault(format!("slot {slot} has a damaged stamp"));
            }
            let Some(row) = self.observe(slot, 0) else { continue };
            let live = row.ticket.0 >= window.start;
            let fault = self
                .is_uncounted(row)
                .then_some("is newer than the header's counts")
                .or_else(|| self.fault(row, live, &mut scratch));
            Stamp::end_reads();
            let unchanged =
                if live { self.is_intact(&[row]) } else { row.stamp.is_current(self.stamp(slot)) };
            match fault {
                Some(fault) if unchanged => verdict.fault(format!("the row in slot {slot} {fault}")),
                None if live => {
                    verdict.rows += 1;
                    leafless += self.tree().map_or(0, |tree| {
                        u64::from(
                            tree.load(slot).belongs_to(self.generation(row.ticket)) == self.is_spent(row),
                        )
                    });
                }
                _ => {}
            }
        }
        let is_changing = || !self.table.repair().is_ok_and(|busy| busy.is_none());
        if let Some(fault) = self.stock().and_then(|stock| stock.fault(slots, is_changing)) {
            verdict.fault(fault);
        }
        missing.extend(window.clone().filter(|&ticket| self.find(Ticket(ticket), 0).is_none()).take(1 << 20));
        let sound = self.tree().is_none_or(|tree| leafless == 0 && tree.is_consistent(self.touched()));
        // Gaps and a stale tree are normal while a write is in flight, or until a killed one is repaired.
        let still = quiet
            && self.table.repair()?.is_none()
            && (passes, &window) == (self.header.passes.load(SeqCst), &self.window());
        if still {
            missing.retain(|&ticket| {
                ticket >= self.header.holes_until.get() && self.find(Ticket(ticket), 0).is_none()
            });
            for ticket in missing {
                verdict.fault(format!("the row in slot {} is missing", self.slot_of(Ticket(ticket))));
            }
            if !sound {
                verdict.fault("the priority tree does not match the rows' priorities".into());
            }
        }
        Ok(())
    }
}

impl Table {
    /// Checks every row. Writers may run meanwhile.
    pub fn verify(&self) -> Result<Verdict> {
        let mut verdict = Verdict { dropped: self.header().dropped.load(Relaxed), ..Verdict::default() };
        if let Some(ring) = self.ring()? {
            ring.verify(&mut verdict)?;
        }
        Ok(verdict)
    }

    /// The memory or disk that the file really takes.
    pub fn allocated_bytes(&self) -> Result<u64> {
        Ok(self.metadata()?.blocks() * 512)
    }

    /// Where any heterogeneous row has a leaf, in order of first appearance. It reads every row's description.
    pub fn leaf_paths(&self) -> Result<Vec<Path>> {
        let (mut paths, mut known, mut last) = (Vec::new(), HashSet::new(), None);
        let Some(ring) = self.ring()?.filter(|ring| ring.body.schema.settings.heterogeneous) else {
            return Ok(paths);
        };
        for row in ring.window().filter_map(|ticket| ring.find(Ticket(ticket), 0)) {
            let head = ring.read_head(ring.blob(row.slot));
            let Some(head) = ring.is_intact(&[row]).then_some(head).transpose()? else { continue };
            if last.replace(head.skeleton.clone()).is_none_or(|last| !Rc::ptr_eq(&last, &head.skeleton)) {
                let own = head.skeleton.paths().iter().map(|(path, _)| path);
                paths.extend(own.filter(|&path| known.insert(path.clone())).cloned());
            }
        }
        Ok(paths)
    }

    pub fn summary(&self) -> Result<Summary> {
        let (metadata, ring) = (self.metadata()?, self.ring()?);
        let (mut rows, mut row_bytes) = (0, 0);
        let fields = ring.map(|ring| ring.layout.fields.clone()).unwrap_or_default();
        if let Some(ring) = ring {
            let (window, fixed) = (ring.window(), fields.iter().filter(|field| field.is_plain()));
            let width = fixed.map(|field| field.width as u64).sum::<u64>();
            row_bytes += ring.packed_bytes();
            for row in
                window.clone().filter_map(|ticket| ring.observe(ring.slot_of(Ticket(ticket)), window.start))
            {
                rows += u64::from(!ring.lacks_next_values(row));
                row_bytes += width + ring.needed_blob(row.slot).map_or(0, |blob| u64::from(blob.len));
            }
        }
        Ok(Summary {
            format: self.identity.version,
            capacity: self.capacity(),
            rows,
            written: self.written(),
            sampled: self.sampled(),
            dropped: self.header().dropped.load(Relaxed),
            row_bytes,
            arena_bytes: ring.map_or(0, |ring| ring.segments().saturating_mul(SEGMENT) as u64),
            file_bytes: metadata.len(),
            allocated_bytes: self.allocated_bytes()?,
            live_writers: self.live_writers(),
            pickles: self.holds_pickles(),
            priorities: self.priorities()?,
            fields,
            settings: self.settings()?,
        })
    }
}
