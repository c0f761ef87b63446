//! Keeping the best rows: once the table is full, a new row takes the slot of the worst, if it is better.
//!
//! Each process has a heap with a lower bound on every slot's rank. Other writers only raise a slot's rank, so
//! the bounds stay true, and the least one is checked against its row before that is replaced. What lowers a
//! rank, an update or a kill, is counted in the header, and the heap is then built again.
//!
//! The window stands still. A replacement has the ticket of the row before it plus the capacity.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::atomic::Ordering::*;

use super::hold::Stuck;
use super::options::WriteOptions;
use super::staged::Staged;
use crate::buffer::afford;
use crate::error::{Error, Result, refuse};
use crate::row::Flat;
use crate::row::skeleton::Skeleton;
use crate::table::Ranking;
use crate::table::cell::{Cell, Found};
use crate::table::follow::Entries;
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::stamp::{Holder, Stamp};
use crate::table::tree::Leaf;

/// In place of the slot of a row that was not good enough.
pub const LEFT_OUT: u64 = u64::MAX;

/// A number, as bits that compare as it does. Zero is below all, for a slot without a row.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

impl Ranking {
    fn rank(&self, values: &mut [f64]) -> Option<Rank> {
        let is_sound = !values.is_empty() && !values.iter().any(|value| value.is_nan());
        // Adding zero makes the two zeros one.
        let bits = is_sound.then(|| self.reduction.of(values) + 0.0).filter(|rank| !rank.is_nan())?.to_bits();
        Some(Rank(if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }))
    }

    pub(super) fn ranks(&self, parts: &[Flat]) -> Result<Vec<Rank>> {
        let (key, mut ranks) = (&self.key, Vec::new());
        for part in parts.iter().filter(|part| part.rows() > 0) {
            let skeleton = Skeleton::cached(&part.skeleton)?;
            let Some(leaf) = skeleton.find(key) else {
                return Err(Error::Key(format!(
                    "The rows lack {key}, by which they are ranked. Nothing was written."
                )));
            };
            afford(part.leaves[leaf.index].len(), 16)?;
            let values = leaf.dtype.reals(&part.leaves[leaf.index]).filter(|_| leaf.kind.is_numeric());
            let mut values = values.unwrap_or_default();
            let each = values.len() / part.rows();
            for row in 0..part.rows() {
                let Some(rank) = self.rank(&mut values[row * each..][..each]) else {
                    refuse!(
                        "Rows are ranked by {key}, so it must hold real numbers, and no NaN. Nothing was written."
                    )
                };
                ranks.push(rank);
            }
        }
        Ok(ranks)
    }
}

#[derive(Default)]
pub(super) struct Ranks {
    /// The header's counts when the bounds were read.
    counts: Option<[u64; 3]>,
    bounds: BinaryHeap<Reverse<(Rank, u32)>>,
    cell: Cell,
}

impl Ranks {
    /// None if the slot is changing.
    fn stored(&mut self, ring: Ring, ranking: &Ranking, slot: usize, seen: Stamp) -> Result<Option<Rank>> {
        let rank = match ring.observe(slot, ring.window().start) {
            Some(row) if ring.read_cell(row, &ranking.key, &mut self.cell)? == Found::Entry => {
                self.cell.reals().and_then(|mut values| ranking.rank(&mut values))
            }
            _ => None,
        };
        Ok((Stamp::load(ring.stamp(slot)) == seen).then(|| rank.unwrap_or_default()))
    }

    /// The slot of the worst row, and its stamp, unless that row has `rank` or more.
    /// Slots that stopped processes hold are passed over.
    fn worst(
        &mut self,
        ring: Ring,
        ranking: &Ranking,
        rank: Rank,
        stuck: &Stuck,
    ) -> Result<Option<(usize, Stamp)>> {
        let header = ring.header;
        let counts =
            Some([header.origin.get(), header.hole_reports.load(SeqCst), header.reranked.load(SeqCst)]);
        if self.counts.take() != counts {
            afford(ring.capacity as usize, 16)?;
            let mut bound = |slot: usize| {
                let rank = self.stored(ring, ranking, slot, Stamp::load(ring.stamp(slot)))?;
                Ok(Reverse((rank.unwrap_or_default(), slot as u32)))
            };
            self.bounds = (0..ring.capacity as usize).map(&mut bound).collect::<Result<_>>()?;
        }
        let (mut passed, mut found) = (Vec::new(), None);
        while let Some(&Reverse((bound, slot))) = self.bounds.peek().filter(|least| least.0.0 < rank) {
            let (slot, stamp) = (slot as usize, Stamp::load(ring.stamp(slot as usize)));
            if stamp.holder().is_some_and(|holder| ring.table.is_alive(holder)) {
                passed.extend((!stuck.outwait(ring, slot, stamp)).then(|| self.bounds.pop()).flatten());
                continue;
            }
            match self.stored(ring, ranking, slot, stamp)? {
                Some(now) if now <= bound => {
                    found = Some((slot, stamp));
                    break;
                }
                now => {
                    self.bounds.peek_mut().into_iter().for_each(|mut least| least.0.0 = now.unwrap_or(bound))
                }
            }
        }
        self.bounds.extend(passed);
        self.counts = counts;
        Ok(found)
    }

    /// Holds the slot for a row of `rank`. None if the table has no worse row.
    fn place(
        &mut self,
        ring: Ring,
        ranking: &Ranking,
        rank: Rank,
        holder: Holder,
        stuck: &Stuck,
    ) -> Result<Option<Pick>> {
        loop {
            let (head, origin, window) =
                (ring.header.head.load(SeqCst), ring.header.origin.get(), ring.window());
            let is_filling = window.end - window.start < ring.capacity;
            let (slot, stamp) = if is_filling {
                if ring.header.head.compare_exchange(head, window.end + 1, SeqCst, SeqCst).is_err() {
                    continue;
                }
                fail_point!("ranked.slot_opened");
                let slot = ring.slot_of(Ticket(window.end));
                (slot, Stamp::load(ring.stamp(slot)))
            } else {
                let Some(worst) = self.worst(ring, ranking, rank, stuck)? else { return Ok(None) };
                worst
            };
            let last = ring.last_ticket(slot, stamp, window.start);
            let ticket = last.map_or(ring.ticket_in_lap(slot, window.start), |last| last + ring.capacity);
            if last.is_some() {
                ring.header.highest.raise(ticket + 1);
            }
            fail_point!("ranked.slot_chosen");
            let is_taken = is_filling
                && ((stamp.is_ready() && last.is_some())
                    || stamp.holder().is_some_and(|other| ring.table.is_alive(other)));
            std::sync::atomic::fence(SeqCst);
            let is_free = !is_taken && origin == ring.header.origin.get();
            match is_free.then(|| stamp.take(ring.stamp(slot), holder)).flatten() {
                Some(stamp) => {
                    ring.ticket(slot).store(ticket, Relaxed);
                    ring.header.slots_touched.fetch_max(slot as u64 + 1, SeqCst);
                    ring.note_change(slot, if is_filling { Entries::default() } else { Entries::ALL });
                    return Ok(Some(Pick { slot, ticket: Ticket(ticket), stamp }));
                }
                None if is_filling => ring.note_holes(window.end + 1),
                None => {}
            }
        }
    }

    /// Returns each row's slot, or `LEFT_OUT` for one that is not in the table afterwards.
    pub fn write<'a>(
        &mut self,
        ring: Ring<'a>,
        mut staged: Staged<'a>,
        parts: &[Flat],
        options: &WriteOptions,
        stuck: &Stuck,
    ) -> Result<Vec<u64>> {
        let Some(ranking) = &ring.body.schema.settings.ranking else { return Ok(Vec::new()) };
        let (ranks, holder) = (ranking.ranks(parts)?, ring.table.holder()?);
        staged.store_blobs(ring, holder, parts)?;
        ring.table.repair_if_due()?;
        let (default, _busy) = (options.default_priority(ring, 0), ring.table.busy(holder, 1));
        let (mut slots, mut owners) = (vec![LEFT_OUT; ranks.len()], HashMap::new());
        for (index, rank) in ranks.into_iter().enumerate() {
            let Some(held) = self.place(ring, ranking, rank, holder, stuck)? else { continue };
            fail_point!("ranked.held");
            staged.copy(ring, &[held], index, false);
            if let Some(&blob) = staged.blobs.get(index) {
                ring.set_blob(held.slot, blob);
            }
            staged.set_checksums(ring, &[held], index);
            if let Some(tree) = ring.tree() {
                let priority =
                    staged.priorities.get(index).copied().filter(|own| !own.is_nan()).unwrap_or(default);
                tree.leaf(held.slot).store(Leaf::new(ring.generation(held.ticket), priority).0, Release);
                ring.note_priority(priority);
            }
            fail_point!("ranked.copied");
            held.stamp.publish(ring.stamp(held.slot));
            fail_point!("ranked.published");
            ring.reconcile(&[held.slot as u32]);
            ring.header.written.fetch_add(1, Relaxed);
            slots[index] = held.slot as u64;
            owners.insert(held.slot, index).into_iter().for_each(|earlier| slots[earlier] = LEFT_OUT);
        }
        Ok(slots)
    }
}
