//! Changing stored rows in place. A row keeps its ticket, and with it its generation, priority and links.

use std::time::Duration;

use super::staged::Staged;
use super::writer::Writer;
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::row::Flat;
use crate::sample::{checked_slots, no_row};
use crate::table::follow::Entries;
use crate::table::packed::Unpacker;
use crate::table::patience::Patience;
use crate::table::ring::{Pick, Ring};

impl Writer {
    pub fn rewrite(&self, slots: &[i64], parts: &[Flat]) -> Result<()> {
        let rows: usize = parts.iter().map(Flat::rows).sum();
        if rows != slots.len() {
            refuse!("Got {rows} rows for {} indices. Nothing was written.", slots.len());
        }
        afford(rows, 96)?;
        let slots = checked_slots(&self.table, slots)?;
        let Some(ring) = self.table.ring()? else { return Ok(()) };
        let mut staged = self.check(&ring.body.schema, parts)?;
        let mut patience = Patience::new(Duration::from_millis(20));
        let mut observe = |slot: usize| loop {
            match ring.observe(slot, ring.window().start) {
                Some(row) => return Ok(row),
                None if patience.waits_for(ring, slot) => {}
                None => return Err(no_row(slot)),
            }
        };
        let targets = slots.iter().map(|&slot| observe(slot as usize)).collect::<Result<Vec<_>>>()?;
        for (index, &row) in targets.iter().enumerate() {
            staged.check_shared_values(ring, row, index)?;
        }

        let holder = self.table.holder()?;
        staged.store_blobs(ring, holder, parts)?;
        let _busy = self.table.busy(holder, 0);
        fail_point!("rewrite.staged");
        let mut grown = Vec::new();
        let outcome = targets.into_iter().enumerate().try_for_each(|(index, target)| {
            // If the ring has overwritten the row meanwhile, the change counts as having come before that.
            let held = loop {
                let Some(row) = observe(target.slot).ok().filter(|row| row.ticket == target.ticket) else {
                    match target.ticket.0 < ring.window().start {
                        true => break None,
                        false => return Err(no_row(target.slot)),
                    }
                };
                fail_point!("rewrite.row_seen");
                if let Some(stamp) = row.stamp.take(ring.stamp(row.slot), holder) {
                    break Some(Pick { stamp, ..row });
                }
            };
            let Some(held) = held else { return Ok(()) };
            fail_point!("rewrite.held");
            ring.note_change(held.slot, Entries::ALL);
            let before = ring.budgeted(held.slot, ring.blob(held.slot));
            staged.copy(ring, &[held], index, false);
            if let Some(&blob) = staged.blobs.get(index) {
                grown.push((held.ticket, i64::from(ring.budgeted(held.slot, blob)) - i64::from(before)));
                ring.set_blob(held.slot, blob);
            }
            fail_point!("rewrite.copied");
            staged.set_checksums(ring, &[held], index);
            fail_point!("rewrite.checksummed");
            held.stamp.publish(ring.stamp(held.slot));
            fail_point!("rewrite.published");
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            ring.reconcile(&[held.slot as u32]);
            Ok(())
        });
        ring.recount_bytes(grown);
        ring.evict();
        outcome
    }
}

impl Staged<'_> {
    /// A value that is stored once also belongs to a neighbouring row, so it may not change.
    fn check_shared_values(&self, ring: Ring, row: Pick, index: usize) -> Result<()> {
        let fields = &ring.layout.fields;
        for (number, field) in fields.iter().enumerate() {
            let Some(own) = field.follows else { continue };
            let given = |number: usize| &self.columns[number][index * field.width..][..field.width];
            let (mut now, mut next) = (vec![0; field.width], vec![0; field.width]);
            let mut unpacker = Unpacker::default();
            drop(unpacker.read(ring, &fields[own], row.slot, &mut now));
            match (ring.needed_blob(row.slot), ring.successor(row, 0)) {
                _ if field.packed => drop(unpacker.read(ring, field, row.slot, &mut next)),
                (Some(blob), _) => drop(ring.read_blob(blob, field.offset, &mut next)),
                (None, Some(after)) => ring.map.read(fields[own].at(after.slot), &mut next),
                (None, None) => return Err(no_row(row.slot)),
            }
            if (given(own), given(number)) != (&now[..], &next[..]) && ring.is_intact(&[row]) {
                refuse!(
                    "Cannot change {} or {} in place: with store_once they are shared with the neighbouring rows. \
                     Nothing was written.",
                    fields[own].path,
                    field.path
                );
            }
        }
        Ok(())
    }
}
