//! Reading compressed values.
//!
//! A slot names both the blob of each such value and that of its key frame, and the sweep keeps both. So a live
//! row can be decoded whatever has become of the row that brought its key frame.
//!
//! Every read here is optimistic: trust it, or its error, only if the row is intact afterwards. zstd sees only
//! private copies that have passed their hashes.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::arena::Blob;
use super::compression::{add, decode, resize};
use super::head::{Head, malformed};
use super::ring::{Ring, Ticket};
use super::schema::{Field, PACKED};
use crate::error::{Error, Result};

/// The most that an `Unpacker` keeps, beyond one value and its key frame.
const MOST_KEPT: usize = 64;
const MOST_BYTES_KEPT: usize = 1 << 26;

/// A slot's reference to a compressed value. All zero where a heterogeneous row has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Packed {
    pub value: Blob,
    /// Zero if the value stands alone, as every key frame does.
    pub key: Blob,
}

impl Packed {
    pub fn alone(value: Blob) -> Self {
        Self { value, key: Blob::default() }
    }

    pub fn key_frame(self) -> Option<Self> {
        (self.key != Blob::default()).then(|| Self::alone(self.key))
    }

    /// The hash of its coded value. The key frame is in the seed, so the value passes with no other.
    pub fn hash(self, coded: &[u8]) -> u32 {
        xxh3_64_with_seed(coded, self.key.sizes()) as u32
    }
}

impl Ring<'_> {
    /// Which of a slot's references a compressed field has. A heterogeneous row's is number zero.
    pub fn pack_number(&self, field: &Field) -> usize {
        (field.offset - self.layout.packed) / PACKED
    }

    #[inline]
    pub fn packed(&self, slot: usize, number: usize) -> Packed {
        let offset = self.layout.packed + number * PACKED;
        Packed { value: self.blob_at(slot, offset), key: self.blob_at(slot, offset + PACKED / 2) }
    }

    /// The caller holds the slot, and the packer that made the reference.
    pub fn set_packed(&self, slot: usize, number: usize, packed: Packed) {
        let offset = self.layout.packed + number * PACKED;
        self.set_blob_at(slot, offset, packed.value);
        self.set_blob_at(slot, offset + PACKED / 2, packed.key);
    }

    /// Copies a coded value, without its key frame, and checks its hash.
    pub fn copy_coded(&self, packed: Packed, into: &mut Vec<u8>) -> Result<()> {
        self.copy_blob(packed.value, into)?;
        match packed.hash(into) == packed.value.hash {
            true => Ok(()),
            false => Err(Error::damaged("a compressed value fails its checksum")),
        }
    }

    /// Whether the slot's compressed values and their key frames pass their hashes.
    pub fn packs_are_whole(&self, slot: usize, scratch: &mut Vec<u8>) -> bool {
        let all = (0..self.layout.packs).map(|number| self.packed(slot, number));
        all.filter(|&packed| packed != Packed::default() || !self.layout.fields.is_empty())
            .flat_map(|packed| std::iter::successors(Some(packed), |packed| packed.key_frame()))
            .all(|packed| self.copy_coded(packed, scratch).is_ok())
    }

    /// The bytes of the live rows' compressed values and key frames, each counted once.
    pub fn packed_bytes(&self) -> u64 {
        if self.layout.packs == 0 {
            return 0;
        }
        let mut seen = HashSet::new();
        let rows = self.window().filter_map(|ticket| self.find(Ticket(ticket), 0));
        let blobs = rows.flat_map(|row| self.packed_blobs(row.slot));
        blobs.filter(|blob| seen.insert(blob.position)).map(|blob| u64::from(blob.len)).sum()
    }
}

/// Decodes values, and keeps the last few: neighbouring rows share key frames, and overlapping stacks frames.
#[derive(Default)]
pub(crate) struct Unpacker {
    /// The last used is last.
    recent: Vec<(Packed, Vec<u8>)>,
    keeps: usize,
    coded: Vec<u8>,
}

impl Unpacker {
    /// Keeps so many values more.
    pub fn widen(&mut self, values: usize) {
        self.keeps = MOST_KEPT.min(self.keeps + values);
    }

    /// The value of `len` bytes that `packed` refers to.
    pub fn unpack(&mut self, ring: Ring, packed: Packed, len: usize) -> Result<&[u8]> {
        match self.recent.iter().rposition(|(known, bytes)| *known == packed && bytes.len() == len) {
            Some(found) => self.recent[found..].rotate_left(1),
            None => self.decode(ring, packed, len)?,
        }
        Ok(self.recent.last().map_or(&[], |(_, bytes)| bytes))
    }

    fn decode(&mut self, ring: Ring, packed: Packed, len: usize) -> Result<()> {
        if packed.value.len as usize > 1 + len {
            return Err(Error::damaged("a compressed value is longer than its description"));
        }
        if let Some(key) = packed.key_frame() {
            self.unpack(ring, key, len)?;
        }
        let mut bytes = Vec::new();
        while self.recent.len() >= 2 + self.keeps.min(MOST_BYTES_KEPT / len.max(1)) {
            bytes = self.recent.remove(0).1;
        }
        ring.copy_coded(packed, &mut self.coded)?;
        decode(&self.coded, len, &mut bytes)?;
        if let Some((_, key)) = packed.key_frame().and(self.recent.last()) {
            add(&mut bytes, key);
        }
        self.recent.push((packed, bytes));
        Ok(())
    }

    /// Copies a field that the slot holds itself or compressed: any but a plain one that is stored once.
    #[inline]
    pub fn read(&mut self, ring: Ring, field: &Field, slot: usize, into: &mut [u8]) -> Result<()> {
        match field.packed {
            true => into.copy_from_slice(self.field(ring, field, slot)?),
            false => ring.map.read(field.at(slot), into),
        }
        Ok(())
    }

    /// The value of a compressed field.
    pub fn field(&mut self, ring: Ring, field: &Field, slot: usize) -> Result<&[u8]> {
        self.unpack(ring, ring.packed(slot, ring.pack_number(field)), field.width)
    }

    /// The compressed leaves of a heterogeneous row, end to end.
    pub fn leaves(&mut self, ring: Ring, head: &Head, slot: usize) -> Result<&[u8]> {
        match (ring.packed(slot, 0), head.packed_len) {
            (packed, 0) if packed == Packed::default() => Ok(&[]),
            (packed, len) => self.unpack(ring, packed, len),
        }
    }

    /// Copies a heterogeneous row, as a table without compression would hold it.
    pub fn copy_row(&mut self, ring: Ring, slot: usize, into: &mut Vec<u8>) -> Result<()> {
        ring.copy_blob(ring.blob(slot), into)?;
        let Some(compression) = &ring.body.schema.settings.compress else { return Ok(()) };
        let head = Head::parse(into, Some(compression))?;
        if head.blob_len != into.len() {
            return Err(malformed());
        }
        let (packed, mut end) = (self.leaves(ring, &head, slot)?, head.blob_len + head.packed_len);
        resize(into, end)?;
        // From the last leaf back, so that none is overwritten before it has moved.
        for (is_packed, span) in head.spans.into_iter().rev() {
            end -= span.len();
            match is_packed {
                true => into[end..][..span.len()].copy_from_slice(&packed[span]),
                false => into.copy_within(span, end),
            }
        }
        Ok(())
    }
}
