//! Changing some entries of stored rows. Each row changes in one step, or not at all.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::atomic::Ordering::*;

use super::entries::{Column, Stored, columns, no_entry};
use super::hold::{Change, Target};
use super::writer::Writer;
use crate::error::{Result, refuse};
use crate::row::skeleton::Skeleton;
use crate::row::{DType, Flat, Number, Path};
use crate::table::cell::{Cell, Found};
use crate::table::follow::Entries;
use crate::table::packer::Packer;
use crate::table::ring::{Pick, Ring};
use crate::table::schema::Field;
use crate::table::stamp::Stamp;

/// What became of the change to one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Updated,
    /// The row has gone, or a stopped process is in the middle of changing it.
    Stale,
    /// The row has a later version, or gets one from this call.
    Outdated,
}

/// An entry of the patch that a row accepts only if it is not less than its own, or with `newer` greater.
pub struct Versioning {
    pub key: Path,
    pub newer: bool,
}

fn compare(one: Number, other: Number) -> Option<Ordering> {
    match (one, other) {
        (Number::Int(one), Number::Int(other)) => Some(one.cmp(&other)),
        _ => one.real()?.partial_cmp(&other.real()?),
    }
}

impl Versioning {
    fn only(&self, dtype: DType, bytes: &[u8]) -> Result<Number> {
        let number =
            dtype.decode(bytes).filter(|&one| bytes.len() == dtype.size() && compare(one, one).is_some());
        let Some(number) = number else {
            refuse!("The version, {}, must be one real number for each row. Nothing was changed.", self.key)
        };
        Ok(number)
    }

    /// Each row's version, or None where the patch has a later one for the same row.
    fn offers(&self, rows: &[Row], targets: &[Target]) -> Result<Vec<Option<Number>>> {
        let (mut offers, mut best) = (Vec::<Option<Number>>::new(), HashMap::new());
        for (&Row { part, own, .. }, target) in rows.iter().zip(targets) {
            let skeleton = Skeleton::cached(&part.skeleton)?;
            let leaf = skeleton.find(&self.key).ok_or_else(|| no_entry(&self.key))?;
            let version = self.only(leaf.dtype, part.cell(leaf.index, own))?;
            let rival = best.entry(target.ticket().map(|ticket| ticket.0)).or_insert(offers.len());
            let loses = offers
                .get(*rival)
                .copied()
                .flatten()
                .is_some_and(|known| compare(version, known) == Some(Ordering::Less));
            offers.push((!loses).then_some(version));
            let position = offers.len() - 1;
            if !loses && *rival != position {
                offers[std::mem::replace(rival, position)] = None;
            }
        }
        Ok(offers)
    }

    /// None if the row changed meanwhile.
    fn accepts(&self, ring: Ring, row: Pick, offer: Option<Number>, cell: &mut Cell) -> Result<Option<bool>> {
        if ring.read_cell(row, &self.key, cell)? != Found::Entry {
            return Ok(None);
        }
        let order =
            offer.zip(cell.dtype.decode(&cell.bytes)).and_then(|(offer, stored)| compare(offer, stored));
        Ok(Some(order.is_some_and(|order| if self.newer { order.is_gt() } else { order.is_ge() })))
    }
}

/// One row of a patch: the part that it is in, its number there, and for fixed rows that part's columns.
#[derive(Clone, Copy)]
struct Row<'a> {
    part: &'a Flat<'a>,
    own: usize,
    columns: &'a [Column<'a>],
}

/// What a row of a patch has in the arena, and for a heterogeneous one the stamp of the row that it was made from.
type Staged = Option<(Stored, Option<Stamp>)>;

impl Row<'_> {
    fn stage(self, ring: Ring, packer: &mut Packer, stored: Pick) -> Result<Staged> {
        Ok(match ring.body.schema.settings.heterogeneous {
            true => Stored::of_row(ring, packer, stored, (self.part, self.own))?
                .map(|own| (own, Some(stored.stamp))),
            false => Some((Stored::of_columns(ring, packer, self.columns, self.own)?, None)),
        })
    }

    fn prefetch(self, ring: Ring, slot: usize) {
        ring.prefetch(slot);
        for (field, _) in self.columns.iter().filter(|(field, _)| field.is_column()) {
            ring.map.prefetch(field.at(slot), field.width.min(4096));
        }
    }

    /// The checksum moves by what changes, so that damage elsewhere in the row stays in sight.
    fn write(self, ring: Ring, held: Pick, stored: Option<&Stored>, scratch: &mut Vec<u8>) {
        let is_touched = |field: &Field| self.columns.iter().any(|(own, _)| std::ptr::eq(*own, field));
        let before = ring.partial_digest(held, is_touched, scratch);
        for (field, bytes) in self.columns.iter().filter(|(field, _)| field.is_plain()) {
            fail_point!("patch.copying");
            ring.map.write(field.at(held.slot), &bytes[self.own * field.width..][..field.width]);
        }
        stored.inspect(|stored| stored.place(ring, held.slot));
        fail_point!("patch.copied");
        if let Some((before, after)) = before.zip(ring.partial_digest(held, is_touched, scratch)) {
            ring.checksum(held.slot).fetch_xor(before ^ after, Relaxed);
        }
    }
}

/// The entries that the parts change. A rank among them must be one.
fn entries_of(ring: Ring, parts: &[Flat]) -> Result<Entries> {
    let mut entries = Entries::default();
    for part in parts {
        let (skeleton, ranking) =
            (Skeleton::cached(&part.skeleton)?, ring.body.schema.settings.ranking.as_ref());
        entries = entries.and(Entries::of(skeleton.paths().iter().map(|(path, _)| path)));
        if let Some(ranking) = ranking.filter(|ranking| skeleton.find(&ranking.key).is_some()) {
            ranking.ranks(std::slice::from_ref(part))?;
        }
    }
    Ok(entries)
}

impl Writer {
    /// Gives the rows in `slots` the entries of `parts`. With `generations`, rows that have gone are passed over.
    pub fn patch(
        &self,
        slots: &[i64],
        generations: Option<&[i64]>,
        parts: &[Flat],
        versioning: Option<&Versioning>,
    ) -> Result<Vec<Outcome>> {
        let Some((ring, targets)) = self.targets(slots, generations, parts)? else { return Ok(Vec::new()) };
        let is_fixed = !ring.body.schema.settings.heterogeneous;
        let fitted = parts.iter().map(|part| if is_fixed { columns(ring, part) } else { Ok(Vec::new()) });
        let fitted = fitted.collect::<Result<Vec<_>>>()?;
        let rows = parts
            .iter()
            .zip(&fitted)
            .flat_map(|(part, columns)| (0..part.rows()).map(move |own| Row { part, own, columns }));
        let rows: Vec<Row> = rows.collect();
        let offers = versioning.map(|versioning| versioning.offers(&rows, &targets)).transpose()?;
        let (entries, holder) = (entries_of(ring, parts)?, self.table.holder()?);
        let find = |target: &Target| self.stuck.get().find(ring, target.ticket()?);

        // A heterogeneous row may refuse the patch, and the arena may be full. So all are staged before one changes.
        let needs_arena = !is_fixed || fitted.iter().flatten().any(|(field, _)| field.packed);
        let (mut packer, mut staged) = (needs_arena.then(|| ring.packer(holder)), Vec::new());
        if let Some(packer) = &mut packer {
            for (row, target) in rows.iter().zip(&targets) {
                staged
                    .push(find(target).map(|stored| row.stage(ring, packer, stored)).transpose()?.flatten());
            }
        }
        if parts.iter().any(|part| part.pickled) {
            ring.header.pickled.store(1, SeqCst);
        }
        let (mut change, mut cell, mut scratch) =
            (Change::new(ring, holder, entries), Cell::default(), Vec::new());
        fail_point!("patch.staged");
        let apply = |(index, target): (usize, &Target)| loop {
            if let Some(later) = targets.get(index + 2).and_then(|later| later.ticket()) {
                rows[index + 2].prefetch(ring, ring.slot_of(later));
            }
            let Some(stored) = find(target) else { return target.excuse(ring).map(|()| Outcome::Stale) };
            if let Some((versioning, offers)) = versioning.zip(offers.as_ref()) {
                match versioning.accepts(ring, stored, offers[index], &mut cell)? {
                    None if ring.is_intact(&[stored]) => return Err(no_entry(&versioning.key)),
                    None => continue,
                    Some(false) => return Ok(Outcome::Outdated),
                    Some(true) => {}
                }
            }
            let is_current =
                |(_, from): &(Stored, Option<Stamp>)| from.is_none_or(|from| from == stored.stamp);
            if let Some(packer) = packer.as_mut().filter(|_| !staged[index].as_ref().is_some_and(is_current))
            {
                staged[index] = rows[index].stage(ring, packer, stored)?;
            } else if let Some(held) = change.hold(stored) {
                let own = staged.get(index).and_then(Option::as_ref).map(|(own, _)| own);
                rows[index].write(ring, held, own, &mut scratch);
                change.publish(held);
                return Ok(Outcome::Updated);
            }
        };
        targets.iter().enumerate().map(apply).collect()
    }
}
