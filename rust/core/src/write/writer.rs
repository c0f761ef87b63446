//! One write from start to end: checking its rows, planning their links, and appending them.

use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Mutex};

use super::hold::{Stuck, Target};
use super::options::WriteOptions;
use super::ranked::Ranks;
use super::staged::Staged;
use super::streams::{Origin, Streams};
use super::{append, enqueue, fit, likeness};
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::fork::{PerProcess, lock};
use crate::row::skeleton::Skeleton;
use crate::row::{Flat, MAX_ROW_BYTES};
use crate::sample::checked_slots;
use crate::table::ring::Ring;
use crate::table::schema::{Form, Schema};
use crate::table::tree::Shaping;
use crate::table::{Settings, Table};

/// One handle's way into a table. Its episodes are its own, and a forked child starts with none.
pub struct Writer {
    pub(super) table: Arc<Table>,
    pub options: WriteOptions,
    pub(super) streams: Arc<PerProcess<Mutex<Streams>>>,
    pub(super) stuck: PerProcess<Stuck>,
    ranks: PerProcess<Mutex<Ranks>>,
}

impl Writer {
    pub fn new(table: Arc<Table>, options: WriteOptions) -> Self {
        Self {
            table,
            options,
            streams: Arc::default(),
            stuck: PerProcess::default(),
            ranks: PerProcess::default(),
        }
    }

    /// A writer with other options, which goes on with this one's episodes.
    pub fn with(&self, options: WriteOptions) -> Self {
        Self { streams: self.streams.clone(), ..Self::new(self.table.clone(), options) }
    }

    /// The priority that the next row would get if it came without one.
    pub fn default_priority(&self) -> Result<f32> {
        Ok(self.table.ring()?.map_or(1.0, |ring| self.options.default_priority(ring, 1)))
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Appends the rows of `parts`, and returns their slots. In a ranked table some may be `LEFT_OUT`.
    pub fn write(&self, parts: &[Flat], priorities: Option<Vec<f64>>, origin: Origin) -> Result<Vec<u64>> {
        let rows = parts.iter().map(Flat::rows).sum();
        let Some(first) = parts.iter().find(|part| part.rows() > 0) else { return Ok(Vec::new()) };
        // Their slots twice over, priorities, blobs and links.
        afford(rows, 128)?;
        let priorities = self.priorities(parts, priorities, rows)?;
        origin.check(rows)?;
        let ring = self.table.sealed_ring(|settings| self.propose(settings, first, parts))?;
        let mut staged = Staged { priorities, ..self.check(&ring.body.schema, parts)? };
        if ring.body.schema.settings.ranking.is_some() {
            return lock(self.ranks.get()).write(ring, staged, parts, &self.options, self.stuck.get());
        }
        let queued = enqueue::admit(ring, parts, rows)?;
        let episodes = ring.body.schema.settings.episodes.as_ref();
        let mut streams = episodes.map(|_| lock(self.streams.get()));
        let plan = (episodes.zip(streams.as_deref_mut()))
            .map(|(episodes, streams)| streams.plan(episodes, ring, parts, &staged.columns, origin))
            .transpose()?;

        let holder = self.table.holder()?;
        staged.streams = likeness::streams(ring, parts, origin)?;
        staged.positions = ring.new_positions(rows, origin.steps);
        staged.store_blobs(ring, holder, parts)?;
        if let Some(plan) = &plan {
            plan.store_blobs(ring, holder, &mut staged)?;
        }
        fail_point!("write.staged");
        let written = match queued {
            None => append::append(ring, holder, &staged, plan.as_ref(), &self.options),
            Some(queued) => Ok(queued.write(holder, &staged, plan.as_ref(), &self.options)?),
        };
        fail_point!("write.appended");
        if let Some((plan, streams)) = plan.zip(streams.as_deref_mut()) {
            streams.commit(
                ring,
                plan,
                &staged.columns,
                written.as_ref().ok().map(|(_, tickets)| &tickets[..]),
            );
        }
        Ok(written?.0)
    }

    /// Fixes the table's fields as a first write of `parts` would, and stores nothing.
    pub fn seal(&self, parts: &[Flat]) -> Result<()> {
        let Some(first) = parts.first() else { return Ok(()) };
        self.table.sealed_ring(|settings| self.propose(settings, first, parts)).map(drop)
    }

    /// Ends the open episodes of these streams, or of all, as if they were truncated. Source zero means
    /// every source.
    pub fn end_episodes(&self, ids: Option<&[i64]>, source: u64) -> Result<()> {
        if let Some(ring) = self.table.ring()? {
            lock(self.streams.get()).end(ring, ids, source);
        }
        Ok(())
    }

    /// The rows that a change of `slots` to `parts` is meant for. None if there is nothing to change.
    pub(super) fn targets(
        &self,
        slots: &[i64],
        generations: Option<&[i64]>,
        parts: &[Flat],
    ) -> Result<Option<(Ring<'_>, Vec<Target>)>> {
        let rows: usize = parts.iter().map(Flat::rows).sum();
        if rows != slots.len() {
            refuse!("Got {rows} rows for {} indices. Nothing was written.", slots.len());
        }
        afford(rows, 160)?;
        match self.table.ring()? {
            _ if rows == 0 => Ok(None),
            Some(ring) => Ok(Some((ring, self.stuck.get().targets(ring, slots, generations)?))),
            None => checked_slots(&self.table, slots).map(|_| None),
        }
    }

    /// The schema that a first write would fix. A batch that it would refuse fixes nothing.
    fn propose(&self, settings: Settings, first: &Flat, parts: &[Flat]) -> Result<Schema> {
        let form = if settings.heterogeneous { Form::default() } else { Form::of(first) };
        let schema = Schema::new(self.table.identity(), settings, form)?;
        self.check(&schema, parts)?;
        enqueue::check(&schema.settings, self.table.capacity(), parts)?;
        Ok(schema)
    }

    pub(super) fn check<'a>(&self, schema: &Schema, parts: &'a [Flat]) -> Result<Staged<'a>> {
        let rows = parts.iter().map(Flat::rows).sum();
        if let Some(ranking) = &schema.settings.ranking {
            ranking.ranks(parts)?;
        }
        if !schema.settings.heterogeneous {
            let columns = fit::columns(schema, parts, self.options.priority_key.as_ref())?;
            return Ok(Staged { rows, columns, ..Staged::default() });
        }
        let budget = schema.settings.max_bytes.unwrap_or(u64::MAX);
        for len in parts.iter().filter(|part| part.rows() > 0).map(Flat::row_bytes) {
            if len > MAX_ROW_BYTES {
                refuse!("A row of {len} bytes is over the limit of {MAX_ROW_BYTES}. Nothing was written.");
            } else if len as u64 > budget {
                refuse!("A row of {len} bytes cannot fit max_bytes={budget}. Nothing was written.");
            }
        }
        Ok(Staged { rows, ..Staged::default() })
    }

    /// Each row's priority, NaN where it has none. Empty if no row has one.
    fn priorities(&self, parts: &[Flat], given: Option<Vec<f64>>, rows: usize) -> Result<Vec<f32>> {
        let header = self.table.header();
        let (reduction, mut priorities) = (self.options.reduction, Vec::new());
        match (given, &self.options.priority_key) {
            (Some(_), _) if header.prioritized.load(Acquire) == 0 => {
                refuse!("Got priorities, but this buffer has no prioritized sampler. Nothing was written.")
            }
            (Some(values), _) => priorities = reduction.apply(values, rows)?,
            (None, Some(key)) if header.prioritized.load(Acquire) != 0 => {
                let mut done = 0;
                for part in parts.iter().filter(|part| part.rows() > 0) {
                    if let Some(leaf) = Skeleton::cached(&part.skeleton)?.find(key) {
                        afford(part.leaves[leaf.index].len(), 16)?;
                        let values =
                            leaf.dtype.reals(&part.leaves[leaf.index]).filter(|_| leaf.kind.is_numeric());
                        let Some(values) = values else {
                            refuse!("{key} must hold real numbers. Nothing was written.")
                        };
                        priorities.resize(rows, f32::NAN);
                        priorities[done..done + part.rows()]
                            .copy_from_slice(&reduction.apply(values, part.rows())?);
                    }
                    done += part.rows();
                }
            }
            (None, _) => {}
        }
        if !priorities.is_empty() {
            Shaping::of(header).admit(&priorities)?;
        }
        Ok(priorities)
    }
}
