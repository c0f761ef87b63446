//! Checkpoints. One is a table too, with just enough slots for its rows, so saving and restoring are the
//! same copy in two directions.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use super::copy::Extent;
use super::directory::{FILE_NAME, make_directory, require_closed, sync_directory};
use super::file::{Table, file_id};
use super::header::{Identity, LANES, Lane};
use super::ring::Ring;
use super::schema::{Layout, Schema, Settings};
use crate::error::{Contention, During, Error, Result, refuse};
use crate::os;

fn require_same_fields(ring: Ring, from: Ring) -> Result<()> {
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
    Ok(())
}

impl Table {
    fn extent(&self) -> Result<Extent> {
        Ok(self.ring()?.map(Extent::of).unwrap_or_default())
    }

    /// Replaces this table's rows, counts and epochs by those of `source`. Returns how many rows it copied.
    /// The two `lanes` change places.
    fn copy_from(&self, source: &Table, extent: &Extent, lanes: [Lane; 2]) -> Result<u64> {
        let Some(from) = source.ring()? else { return self.clear(true).map(|()| 0) };
        let form = &from.body.schema.form;
        let ring = self.sealed_ring(|settings| Schema::new(self.identity, settings, form.clone()))?;
        require_same_fields(ring, from)?;
        // Rows without links get those that their ids and flags decide.
        let keys = ring.body.schema.settings.episodes.as_ref().filter(|_| !extent.window.is_empty());
        let from = keys.map_or(Ok(from), |keys| from.linked_by(keys))?;
        // The same fields may have been written in another order.
        let (mut layout, positions) = (from.layout.clone(), &ring.body.schema.positions);
        for field in &mut layout.fields {
            field.follows =
                field.follows.and_then(|own| positions.get(&from.layout.fields[own].path.0).copied());
        }
        layout.fields.sort_by_cached_key(|field| positions.get(&field.path.0));
        self.copy_ring(ring, from.with_layout(&layout), extent, lanes)
    }

    /// The rest of `copy_from`, between rings that list the same fields in the same order.
    fn copy_ring(&self, ring: Ring, from: Ring, extent: &Extent, lanes: [Lane; 2]) -> Result<u64> {
        let (header, saved, holder) = (self.header(), from.header, self.holder()?);
        ring.make_room_for(from, extent)?;
        fail_point!("copy.room_made");
        header.pickled.fetch_or(saved.pickled.load(Acquire), SeqCst);
        let copied = ring.copy_from(from, extent, holder)?;
        if extent.keeps_slots(self.capacity()) || header.home_capacity.get() != 0 {
            let mut order: [usize; LANES] = std::array::from_fn(|lane| lane);
            order.swap(lanes[0].index(), lanes[1].index());
            header.epochs.iter().zip(order).for_each(|(epoch, from)| epoch.copy_from(&saved.epochs[from]));
        }
        header.pickled.fetch_or(saved.pickled.load(Acquire), SeqCst);
        for (own, saved) in [
            (&header.written, &saved.written),
            (&header.sampled, &saved.sampled),
            (&header.largest, &saved.largest),
            (&header.consumers.cursor, &saved.consumers.cursor),
            (&header.consumers.stale, &saved.consumers.stale),
            (&header.consumers.dropped, &saved.consumers.dropped),
            (&header.envs, &saved.envs),
            (&header.steps, &saved.steps),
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
        if !extent.keeps_slots(blank.capacity()) && !extent.window.is_empty() {
            blank.header().home_capacity.raise(extent.home_capacity);
            blank.header().home_first.raise(extent.home_first);
        }
        let copied = blank.copy_from(self, extent, [Lane::default(); 2])?;
        if copied < stored / 2 && stored >= 16 {
            return Err(Error::Busy(Contention::CopyOutrun { copied, stored }));
        }
        Ok(())
    }

    fn checkpoint_identity(&self, extent: &Extent, on_disk: bool) -> Identity {
        let capacity = (extent.window.end - extent.window.start).clamp(1, self.capacity());
        Identity::new(capacity, true, on_disk)
    }

    /// Saves a checkpoint in `directory`. One that is there stays whole until the new one replaces it.
    pub fn save(&self, directory: &Path, notes: serde_json::Value) -> Result<()> {
        make_directory(directory)?;
        let (path, action) =
            (directory.join(FILE_NAME), || format!("Cannot save a checkpoint in {directory:?}"));
        if fs::metadata(&path).is_ok_and(|found| Some(file_id(&found)) == self.id().ok()) {
            return self.flush_in(directory);
        }
        require_closed(&path)?;
        let extent = self.extent()?;
        let (copy, name) = Self::unfinished(directory, self.checkpoint_identity(&extent, true))?;
        fail_point!("save.created");
        self.fill(&copy, &extent, Some(notes))?;
        fail_point!("save.filled");
        copy.flush()?;
        copy.withdraw()?;
        fail_point!("save.flushed");
        name.persist(&path).map_err(|failed| failed.error).during(action)?;
        fail_point!("save.renamed");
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

    /// Takes all that `source` knows of its rows but their values: slots, generations, links, priorities, epochs and
    /// counts. This table keeps its own fields, which may be others, and the caller must rewrite those that it reads.
    pub fn outline(&self, source: &Table) -> Result<()> {
        let Some(from) = source.ring()? else { return self.clear(true) };
        let is_alike = |ring: &Ring| {
            let is_plain = !(self.identity.checksums || ring.layout.has_arena() || from.layout.has_arena());
            is_plain && ring.capacity == from.capacity && ring.has_links() == from.has_links()
        };
        let Some(ring) = self.ring()?.filter(is_alike) else {
            refuse!(
                "An outline needs two tables of plain fields in memory, with one capacity and the same links."
            )
        };
        let bare = |ring: Ring| Layout { fields: Vec::new(), ..ring.layout.clone() };
        let (own, theirs) = (bare(ring), bare(from));
        self.copy_ring(
            ring.with_layout(&own),
            from.with_layout(&theirs),
            &source.extent()?,
            [Lane::default(); 2],
        )?;
        source.priorities()?.map_or(Ok(()), |known| self.prioritize(known.alpha, known.eps))
    }

    /// Makes all the checks of `restore`, and changes nothing.
    pub fn check_restore(&self, checkpoint: &Table) -> Result<()> {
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
        if let Some(keys) = own.episodes.as_ref().filter(|_| span > 0) {
            checkpoint.require_links(keys)?;
        }
        let kind = |settings: &Settings| if settings.heterogeneous { "heterogeneous" } else { "fixed" };
        if own.heterogeneous != saved.heterogeneous {
            refuse!("The checkpoint has {} rows, but this storage is for {} ones.", kind(&saved), kind(&own));
        } else if span > self.capacity() {
            refuse!("The checkpoint has {span} rows, but this storage holds only {}.", self.capacity());
        } else if let Some(ranking) =
            own.ranking.as_ref().filter(|_| own.ranking != saved.ranking && span > 0)
        {
            refuse!(
                "This buffer keeps its best rows by {}, but the checkpoint's were not ranked so. \
                 Load it into a plain buffer, and extend this one with those rows.",
                ranking.key
            );
        } else if own.consumption.as_ref().is_some_and(|own| !own.can_hold(&saved.consumption)) && span > 0 {
            refuse!(
                "This buffer is a queue, and the checkpoint's rows were not kept in its order or its groups. Load it \
                 into a buffer like the one that saved it, and extend this one with that one's batches."
            );
        } else if once(&own) != once(&saved) {
            refuse!("This buffer's store_once differs from the checkpoint's.");
        }
        self.holder()?;
        if self.live_writers() > 1 {
            return Err(Error::Busy(Contention::OtherWriter));
        }
        match (self.ring()?, checkpoint.ring()?) {
            (Some(own), Some(saved)) => require_same_fields(own, saved),
            _ => Ok(()),
        }
    }

    /// Replaces the rows by those of `checkpoint`, after checking all of it. `lanes` are those of the restoring
    /// sampler and of the saved one, whose epoch it gets.
    pub fn restore(&self, checkpoint: &Table, lanes: [Lane; 2]) -> Result<()> {
        if self.id()? == checkpoint.id()? {
            return Ok(());
        }
        self.check_restore(checkpoint)?;
        fail_point!("restore.checked");
        self.copy_from(checkpoint, &checkpoint.extent()?, lanes)?;
        fail_point!("restore.copied");
        match (self.priorities()?, checkpoint.priorities()?) {
            (Some(own), Some(saved)) if (own.alpha, own.eps) != (saved.alpha, saved.eps) => {
                self.prioritize(saved.alpha, saved.eps)
            }
            _ => Ok(()),
        }
    }
}
