//! The values of one row on their way from one table to another, which may compress other keys.
//!
//! What both compress moves as it is coded, with its key frame, and is never decoded.

use std::collections::HashMap;
use std::mem::take;

use super::arena::{Blob, Log};
use super::compression::{encode, resize};
use super::head::Head;
use super::local::Pin;
use super::packed::{Packed, Unpacker};
use super::packer::Packer;
use super::ring::{Pick, Ring};
use super::schema::Field;
use crate::error::Result;

/// How many blobs are surely remembered after they have moved. One that is forgotten moves again.
const REMEMBERED: usize = 1 << 16;

/// A value that the new table compresses.
#[derive(Default)]
struct Value {
    /// Its reference in the old table. None if it is not coded.
    packed: Option<Packed>,
    bytes: Vec<u8>,
    key: Vec<u8>,
}

impl Value {
    fn read_coded(&mut self, from: Ring, packed: Packed) -> Result<()> {
        self.packed = Some(packed);
        if packed != Packed::default() || !from.layout.fields.is_empty() {
            from.copy_coded(packed, &mut self.bytes)?;
        }
        packed.key_frame().map_or(Ok(()), |key| from.copy_coded(key, &mut self.key))
    }
}

/// Where the old table's blobs are in the new one: the latest, and those before them.
#[derive(Default)]
struct Moved([HashMap<Blob, (Blob, Pin)>; 2]);

impl Moved {
    fn place(&mut self, old: Blob, bytes: &[u8], log: &mut Log) -> Result<Blob> {
        if old == Blob::default() {
            return Ok(old);
        }
        let known = self.0.iter_mut().find_map(|map| map.remove(&old));
        let (new, pin) = match known.filter(|(_, pin)| log.hold(pin)) {
            Some(known) => known,
            None => {
                let (new, mut pin) = (log.append([bytes].into_iter())?, Pin::default());
                log.pin(new, &mut pin)?;
                (Blob { hash: old.hash, ..new }, pin)
            }
        };
        if self.0[0].len() >= REMEMBERED {
            self.0[1] = take(&mut self.0[0]);
        }
        self.0[0].insert(old, (new, pin));
        Ok(new)
    }
}

/// One row's values. The two tables list the same fields in the same order.
pub(super) struct Contents<'a> {
    from: Ring<'a>,
    to: Ring<'a>,
    /// The new table's plain fields, end to end.
    fields: Vec<u8>,
    /// A heterogeneous row, or the plain `next` values that are stored once, wherever they were.
    pub blob: Vec<u8>,
    values: Vec<Value>,
    packed: Vec<Packed>,
    packed_fields: Vec<(usize, &'a Field, usize)>,
    unpacker: Unpacker,
    moved: Moved,
}

impl<'a> Contents<'a> {
    pub fn new(from: Ring<'a>, to: Ring<'a>) -> Self {
        let (fields, blob, mut unpacker, moved): (_, _, Unpacker, _) = Default::default();
        unpacker.widen(usize::MAX / 2);
        let values = std::iter::repeat_with(Value::default).take(to.layout.packs).collect();
        let (packed, packed_fields) = (vec![Packed::default(); to.layout.packs], to.packed_fields());
        Self { from, to, fields, blob, values, packed, packed_fields, unpacker, moved }
    }

    /// Whether both tables compress the same values.
    pub fn are_alike(&self) -> bool {
        let keys = |ring: Ring<'a>| ring.body.schema.settings.compress.as_ref().map(|own| &own.keys);
        keys(self.from) == keys(self.to)
    }

    /// An optimistic copy of `row`. False if the following row has some of its values, and cannot be read.
    pub fn read(&mut self, row: Pick) -> Result<bool> {
        let (from, to) = (self.from, self.to);
        if from.body.schema.settings.heterogeneous {
            match self.are_alike() {
                true => from.copy_blob(from.blob(row.slot), &mut self.blob)?,
                false => return self.unpacker.copy_row(from, row.slot, &mut self.blob).map(|()| true),
            }
            let coded = |value: &mut Value| value.read_coded(from, from.packed(row.slot, 0));
            return self.values.iter_mut().try_for_each(coded).map(|()| true);
        }
        let blob = from.needed_blob(row.slot);
        let following = (from.layout.blob != 0 && blob.is_none()).then(|| from.successor(row, 0)).flatten();
        let (mut ends, mut outcome) = ([0, 0], Ok(()));
        for (old, new) in from.layout.fields.iter().zip(&to.layout.fields) {
            let into = if new.packed {
                let value = &mut self.values[to.pack_number(new)];
                if old.packed {
                    value.read_coded(from, from.packed(row.slot, from.pack_number(old)))?;
                    continue;
                }
                resize(&mut value.bytes, new.width)?;
                &mut value.bytes[..]
            } else {
                let (bytes, end) = match new.follows {
                    None => (&mut self.fields, &mut ends[0]),
                    Some(_) => (&mut self.blob, &mut ends[1]),
                };
                *end += new.width;
                bytes.resize(bytes.len().max(*end), 0);
                &mut bytes[*end - new.width..*end]
            };
            match (old.follows.filter(|_| !old.packed), blob, following) {
                (None, ..) => outcome = outcome.and(self.unpacker.read(from, old, row.slot, into)),
                (Some(_), Some(blob), _) => from.read_blob(blob, old.offset, into)?,
                (Some(own), None, Some(next)) => from.map.read(from.layout.fields[own].at(next.slot), into),
                (Some(_), None, None) => return Ok(false),
            }
        }
        outcome.map(|()| from.is_intact(following.as_slice()))
    }

    /// Puts into the new arena all that belongs there, but for the `next` values unless `with_next`. Returns the
    /// row's blob.
    pub fn store(&mut self, packer: &mut Packer, stream: u64, with_next: bool) -> Result<Blob> {
        let heterogeneous = self.to.body.schema.settings.heterogeneous;
        if heterogeneous && !self.are_alike() {
            let (blob, packed) = packer.store_row(stream, &self.blob)?;
            self.packed.fill(packed);
            return Ok(blob);
        }
        let fields = self.packed_fields.iter().map(|&(_, field, twin)| (self.to.pack_number(field), twin));
        for (number, twin) in fields.chain((0..self.values.len()).filter(|_| heterogeneous).zip(0..)) {
            let Value { packed, bytes, key } = &self.values[number];
            self.packed[number] = match packed {
                None => packer.pack(stream, twin, bytes)?,
                Some(old) => Packed {
                    key: self.moved.place(old.key, key, &mut packer.log)?,
                    value: self.moved.place(old.value, bytes, &mut packer.log)?,
                },
            };
        }
        match self.to.layout.blob != 0 && with_next {
            true => packer.log.append([&self.blob[..]].into_iter()),
            false => Ok(Blob::default()),
        }
    }

    /// Fills a held slot of the new table, after `store`.
    pub fn place(&self, slot: usize, blob: Blob) {
        let (to, mut start) = (self.to, 0);
        for field in to.layout.fields.iter().filter(|field| field.is_plain()) {
            to.map.write(field.at(slot), &self.fields[start..start + field.width]);
            start += field.width;
        }
        if to.layout.blob != 0 {
            to.set_blob(slot, blob);
        }
        self.packed.iter().enumerate().for_each(|(number, &packed)| to.set_packed(slot, number, packed));
    }

    /// About the most that `store` would append, if the tables are not alike.
    pub fn room(&self, with_next: bool) -> Result<usize> {
        let (compression, mut coded) = (self.to.body.schema.settings.compress.as_ref(), Vec::new());
        let level = compression.map_or(0, |own| own.level);
        let mut alone = |value: &[u8]| encode(value, level, &mut coded).map(|()| coded.len());
        if self.to.body.schema.settings.heterogeneous {
            let (plain, head) = (Head::parse(&self.blob, None)?, Head::parse(&self.blob, compression)?);
            let leaves = plain.spans.into_iter().zip(&head.spans).filter(|(_, (is_packed, _))| *is_packed);
            let packed = leaves.map(|((_, span), _)| alone(self.blob.get(span).unwrap_or_default()));
            return Ok(head.blob_len + packed.sum::<Result<usize>>()?);
        }
        let values = self.values.iter().map(|value| match value.packed {
            Some(packed) => Ok(packed.value.len as usize),
            None => alone(&value.bytes),
        });
        Ok(values.sum::<Result<usize>>()? + usize::from(with_next) * self.blob.len())
    }
}
