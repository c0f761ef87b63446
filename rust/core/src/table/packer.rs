//! Writing compressed values, each as its difference from a key frame of its stream.
//!
//! A key frame is a blob that belongs to no row. Between writes a process holds none of them: it only remembers
//! them, and the sweep frees one as soon as no live row names it. A write that would refer to one takes its
//! segments again first, and makes a new key frame if they have gone.

use std::mem::take;

use super::arena::{Blob, Log};
use super::compression::{encode, resize, subtract};
use super::head::{Head, malformed};
use super::local::{Likeness, Recent, Remembered};
use super::packed::Packed;
use super::ring::Ring;
use super::schema::Field;
use super::stamp::Holder;
use crate::error::Result;
use crate::fork::lock;

/// The most values that share a key frame.
const LONGEST_RUN: usize = 256;
/// The most memory that a packer's key frames and last values take.
const MOST_REMEMBERED: usize = 1 << 27;
/// A stream is forgotten once the others have had about this many turns each without it.
const IDLE_TURNS: usize = 8;
/// For values that continue no stream, such as those that replace stored ones.
pub(crate) const NO_STREAM: u64 = u64::MAX;

/// Appends the values of one write. Drop it after their rows are published.
pub(crate) struct Packer<'a> {
    ring: Ring<'a>,
    pub log: Log<'a>,
    recent: Recent,
    level: i32,
    coded: Vec<u8>,
    difference: Vec<u8>,
    leaves: Vec<u8>,
}

impl<'a> Ring<'a> {
    pub fn packer(&self, holder: Holder) -> Packer<'a> {
        let mut recent = lock(&self.table.local.get().recent).pop().unwrap_or_default();
        let log = self.log_from(recent.cursor.take(), holder);
        let level = self.body.schema.settings.compress.as_ref().map_or(0, |compression| compression.level);
        let (coded, difference, leaves) = Default::default();
        Packer { ring: *self, log, recent, level, coded, difference, leaves }
    }

    /// The field whose key frames a compressed field uses. A `next` value is a step of its twin's stream.
    pub fn twin_of(&self, field: &Field) -> usize {
        let schema = &self.body.schema;
        let own = field.path.is_next().then(|| schema.positions.get(&field.path.0[1..])).flatten();
        let own = own.map(|&own| &schema.layout.fields[own]);
        self.pack_number(own.filter(|own| own.packed && own.width == field.width).unwrap_or(field))
    }

    /// The compressed fields, each with its position and its `twin_of`, in the order in which a row's are packed.
    pub fn packed_fields(&self) -> Vec<(usize, &'a Field, usize)> {
        let fields = self.layout.fields.iter().enumerate().filter(|(_, field)| field.packed);
        let mut fields: Vec<_> = fields.map(|(at, field)| (at, field, self.twin_of(field))).collect();
        fields.sort_by_key(|(_, field, _)| field.path.is_next());
        fields
    }
}

impl Packer<'_> {
    /// Stores a value of `stream`. `twin` is from `twin_of`.
    pub fn pack(&mut self, stream: u64, twin: usize, value: &[u8]) -> Result<Packed> {
        let mut likeness = self.recent.recall((stream, twin));
        let packed = self.pack_after(&mut likeness, value)?;
        self.recent.remember((stream, twin), likeness);
        Ok(packed)
    }

    fn pack_after(&mut self, likeness: &mut Likeness, value: &[u8]) -> Result<Packed> {
        let Likeness { key, last, run, run_bytes, .. } = likeness;
        if *run > 0 && key.bytes.len() == value.len() && self.log.hold(&key.pin) {
            // So a `next` value and the following row's own are one blob.
            if *run == 1 && key.bytes == value {
                return Ok(Packed::alone(key.blob));
            } else if *run > 1 && last.bytes == value && self.log.hold(&last.pin) {
                return Ok(Packed { value: last.blob, key: key.blob });
            }
            if *run < LONGEST_RUN {
                subtract(value, &key.bytes, &mut self.difference)?;
                encode(&self.difference, self.level, &mut self.coded)?;
                // Differences grow with the distance. The mean, key frame included, is least where one reaches it.
                if self.coded.len() * *run < *run_bytes {
                    (*run, *run_bytes) = (*run + 1, *run_bytes + self.coded.len());
                    return self.append(key.blob, value, last);
                }
            }
        }
        encode(value, self.level, &mut self.coded)?;
        (*run, *run_bytes) = (1, self.coded.len());
        self.append(Blob::default(), value, key)
    }

    /// Appends `value` as it has just been coded.
    fn append(&mut self, key: Blob, value: &[u8], into: &mut Remembered) -> Result<Packed> {
        let mut packed = Packed { value: self.log.append([&self.coded[..]].into_iter())?, key };
        packed.value.hash = packed.hash(&self.coded);
        into.blob = packed.value;
        self.log.pin(into.blob, &mut into.pin)?;
        let kept = if value.len() <= MOST_REMEMBERED / 2 { value } else { &[] };
        resize(&mut into.bytes, kept.len())?;
        into.bytes.copy_from_slice(kept);
        Ok(packed)
    }

    /// Stores a heterogeneous row that starts with `start`, which is `head` under this table's compression.
    pub fn store_leaves<'b>(
        &mut self,
        stream: u64,
        (head, start): (&Head, &'b [u8]),
        leaf: impl Fn(usize) -> &'b [u8],
    ) -> Result<(Blob, Packed)> {
        let (mut packed, spans) = (Packed::default(), || head.spans.iter().enumerate());
        if head.packed_len > 0 {
            let mut leaves = take(&mut self.leaves);
            resize(&mut leaves, head.packed_len)?;
            for (index, (_, span)) in spans().filter(|(_, (is_packed, _))| *is_packed) {
                leaves[span.clone()].copy_from_slice(leaf(index));
            }
            packed = self.pack(stream, 0, &leaves)?;
            self.leaves = leaves;
        }
        let plain = spans().filter(|(_, (is_packed, _))| !is_packed).map(|(index, _)| leaf(index));
        Ok((self.log.append(std::iter::once(start).chain(plain))?, packed))
    }

    /// Stores a heterogeneous row, given as `Unpacker::copy_row` gives it.
    pub fn store_row(&mut self, stream: u64, row: &[u8]) -> Result<(Blob, Packed)> {
        let Some(compression) = &self.ring.body.schema.settings.compress else {
            return Ok((self.log.append([row].into_iter())?, Packed::default()));
        };
        let (plain, head) = (Head::parse(row, None)?, Head::parse(row, Some(compression))?);
        if plain.blob_len != row.len() {
            return Err(malformed());
        }
        self.store_leaves(stream, (&head, &row[..head.len]), |index| &row[plain.spans[index].1.clone()])
    }
}

impl Drop for Packer<'_> {
    fn drop(&mut self) {
        // The cursor stays with the key frames that are in its segment, which another log could not hold.
        if self.ring.layout.packs > 0 {
            self.recent.cursor = self.log.take_cursor();
            lock(&self.ring.table.local.get().recent).push(take(&mut self.recent));
        }
    }
}

impl Likeness {
    fn size(&self) -> usize {
        size_of::<Self>() + self.key.bytes.capacity() + self.last.bytes.capacity()
    }
}

impl Recent {
    fn recall(&mut self, name: (u64, usize)) -> Likeness {
        self.streams.remove(&name).inspect(|known| self.bytes -= known.size()).unwrap_or_default()
    }

    fn remember(&mut self, name: (u64, usize), likeness: Likeness) {
        self.clock += 1;
        let turn = self.streams.len().max(16);
        if self.clock >= self.pruned + turn {
            let oldest = self.clock.saturating_sub(IDLE_TURNS * turn);
            for (_, idle) in self.streams.extract_if(|_, known| known.used < oldest) {
                self.bytes -= idle.size();
            }
            self.pruned = self.clock;
        }
        if self.bytes + likeness.size() <= MOST_REMEMBERED {
            self.bytes += likeness.size();
            self.streams.insert(name, Likeness { used: self.clock, ..likeness });
        }
    }
}
