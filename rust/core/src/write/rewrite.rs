//! Replacing stored rows in place. A row keeps its ticket, and with it its generation, priority and links.

use super::hold::Change;
use super::staged::Staged;
use super::writer::Writer;
use crate::error::{Result, refuse};
use crate::row::Flat;
use crate::sample::no_row;
use crate::table::follow::Entries;
use crate::table::packed::Unpacker;
use crate::table::ring::{Pick, Ring};

impl Writer {
    /// With `generations`, rows that have gone are passed over.
    pub fn rewrite(&self, slots: &[i64], generations: Option<&[i64]>, parts: &[Flat]) -> Result<()> {
        let Some((ring, targets)) = self.targets(slots, generations, parts)? else { return Ok(()) };
        let (mut staged, stuck) = (self.check(&ring.body.schema, parts)?, self.stuck.get());
        for (index, target) in targets.iter().enumerate() {
            if let Some(row) = target.ticket().and_then(|ticket| stuck.find(ring, ticket)) {
                staged.check_shared_values(ring, row, index)?;
            }
        }

        let holder = self.table.holder()?;
        staged.store_blobs(ring, holder, parts)?;
        let mut change = Change::new(ring, holder, Entries::ALL);
        fail_point!("rewrite.staged");
        for (index, target) in targets.into_iter().enumerate() {
            let mut seen = std::iter::from_fn(|| stuck.find(ring, target.ticket()?));
            let Some(held) = seen.find_map(|row| change.hold(row)) else {
                target.excuse(ring)?;
                continue;
            };
            staged.copy(ring, &[held], index, false);
            if let Some(&blob) = staged.blobs.get(index) {
                ring.set_blob(held.slot, blob);
            }
            fail_point!("rewrite.copied");
            staged.set_checksums(ring, &[held], index);
            change.publish(held);
        }
        Ok(())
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
