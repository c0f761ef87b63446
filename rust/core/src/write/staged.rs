//! Rows that have been checked, and putting their bytes into the arena and into held slots.

use std::borrow::Cow;
use std::sync::atomic::Ordering::*;

use crate::buffer::afford;
use crate::error::Result;
use crate::os;
use crate::row::Flat;
use crate::table::arena::{Blob, Log};
use crate::table::head::Head;
use crate::table::packed::Packed;
use crate::table::packer::{NO_STREAM, Packer};
use crate::table::ring::{Pick, Ring};
use crate::table::stamp::Holder;

/// Checked rows, with their blobs already in the arena.
#[derive(Default)]
pub(super) struct Staged<'a> {
    pub rows: usize,
    /// For each field, its bytes in all the rows.
    pub columns: Vec<Cow<'a, [u8]>>,
    /// One for each row, if the table has an arena.
    pub blobs: Vec<Blob>,
    /// One for each row, NaN for the default; or none at all.
    pub priorities: Vec<f32>,
    /// One for each new row, if the table keeps positions.
    pub positions: Vec<u64>,
    /// They hold the blobs' segments until the rows are published.
    pub logs: Vec<Log<'a>>,
    pub packer: Option<Packer<'a>>,
    /// For each row, the stream whose key frames it may use; or none at all.
    pub streams: Vec<u64>,
    /// The references to compressed values that each row's slot gets, row after row.
    pub packed: Vec<Packed>,
}

impl<'a> Staged<'a> {
    /// Puts heterogeneous rows and compressed fields into the arena, where nobody sees them yet.
    pub(super) fn store_blobs(&mut self, ring: Ring<'a>, holder: Holder, parts: &[Flat]) -> Result<()> {
        if !ring.body.schema.settings.heterogeneous {
            return if ring.layout.packs == 0 { Ok(()) } else { self.pack_fields(ring, holder) };
        }
        let parts = || parts.iter().filter(|part| part.rows() > 0);
        if parts().any(|part| part.pickled) {
            ring.header.pickled.store(1, SeqCst);
        }
        if ring.layout.packs > 0 {
            return self.pack_leaves(ring, holder, parts());
        }
        let mut log = ring.log(holder, true, parts().map(|part| part.rows() * part.row_bytes()).sum());
        for part in parts() {
            let head = part.head();
            for row in 0..part.rows() {
                let cells = (0..part.leaves.len()).map(|leaf| part.cell(leaf, row));
                self.blobs.push(log.append(std::iter::once(&head[..]).chain(cells))?);
            }
        }
        self.logs.push(log);
        Ok(())
    }

    fn stream(&self, row: usize) -> u64 {
        self.streams.get(row).copied().unwrap_or(NO_STREAM)
    }

    fn pack_fields(&mut self, ring: Ring<'a>, holder: Holder) -> Result<()> {
        let (fields, mut packer) = (ring.packed_fields(), ring.packer(holder));
        afford(self.rows, fields.len() * size_of::<Packed>())?;
        self.packed.resize(self.rows * fields.len(), Packed::default());
        for row in 0..self.rows {
            for &(position, field, twin) in &fields {
                let value = &self.columns[position][row * field.width..][..field.width];
                self.packed[row * fields.len() + ring.pack_number(field)] =
                    packer.pack(self.stream(row), twin, value)?;
            }
        }
        self.packer = Some(packer);
        Ok(())
    }

    fn pack_leaves<'b>(
        &mut self,
        ring: Ring<'a>,
        holder: Holder,
        parts: impl Iterator<Item = &'b Flat<'b>>,
    ) -> Result<()> {
        let mut packer = ring.packer(holder);
        for part in parts {
            let start = part.head();
            let head = Head::parse(&start, ring.body.schema.settings.compress.as_ref())?;
            for row in 0..part.rows() {
                let stream = self.stream(self.blobs.len());
                let (blob, packed) =
                    packer.store_leaves(stream, (&head, &start), |leaf| part.cell(leaf, row))?;
                self.blobs.push(blob);
                self.packed.push(packed);
            }
        }
        self.packer = Some(packer);
        Ok(())
    }

    /// Copies the rows from `first` on into the held slots. `fresh` slots have never been written.
    #[inline]
    pub(super) fn copy(&self, ring: Ring, held: &[Pick], first: usize, fresh: bool) {
        for number in 0..ring.layout.packs {
            for (index, row) in (first..).zip(held) {
                ring.set_packed(row.slot, number, self.packed[index * ring.layout.packs + number]);
            }
        }
        for (row, &position) in held.iter().zip(self.positions.get(first..).unwrap_or_default()) {
            ring.word(row.slot, ring.layout.position).store(position, Relaxed);
        }
        for (field, column) in ring.layout.fields.iter().zip(&self.columns) {
            if !field.is_plain() || field.width == 0 {
                continue;
            }
            fail_point!("fields.copying");
            let bytes = &column[first * field.width..][..held.len() * field.width];
            let whole = fresh && field.is_column() && bytes.len() >= 1 << 15 && is_run(held);
            if whole && ring.table.write_at(ring.body.start + field.at(held[0].slot), bytes).is_ok() {
                continue;
            }
            // With a constant width each copy is one move.
            let each = |width: usize| {
                for (row, bytes) in held.iter().zip(bytes.chunks_exact(width)) {
                    ring.map.write(field.at(row.slot), bytes);
                }
            };
            match field.width {
                1 => each(1),
                4 => each(4),
                width => each(width),
            }
        }
    }

    /// Sets the checksums of held slots whose other bytes are all in place.
    #[inline]
    pub(super) fn set_checksums(&self, ring: Ring, held: &[Pick], first: usize) {
        if !ring.table.identity().checksums {
            return;
        }
        let mut scratch = Vec::new();
        for (index, &row) in (first..).zip(held) {
            let fields = ring.layout.fields.iter().zip(&self.columns).filter(|(field, _)| field.is_column());
            let mut columns = fields.map(|(field, column)| &column[index * field.width..][..field.width]);
            ring.checksum(row.slot).store(ring.digest(row, Some(&mut columns), &mut scratch), Relaxed);
        }
    }
}

/// Whether the slots are adjacent, so that one system call can fill them.
fn is_run(held: &[Pick]) -> bool {
    os::PWRITE_FILLS_FASTER && held[held.len() - 1].slot.wrapping_sub(held[0].slot) == held.len() - 1
}
