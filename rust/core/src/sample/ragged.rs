//! Reading heterogeneous rows.
//!
//! Only the description of each row is copied at first. Its data goes straight from the arena into the
//! batch, and is checked at the end. If a row has changed by then, the batch is read again through private
//! copies, which cannot fail in that way. Rows with compressed leaves are always decoded into such copies.

use std::rc::Rc;

use crate::buffer::afford;
use crate::error::Result;
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{Array, Value, shape};
use crate::table::arena::Blob;
use crate::table::head::malformed;
use crate::table::local::SEGMENT;
use crate::table::packed::Unpacker;
use crate::table::ring::{Pick, Ring};

pub(super) struct Row {
    /// Its skeleton's index.
    pub group: usize,
    /// Where its sizes start in `Ragged::dims`, and its leaves' offsets in `Ragged::offsets`.
    dims: usize,
    offsets: usize,
    blob: Blob,
    copy: Option<Vec<u8>>,
}

impl Row {
    #[inline]
    fn read(&self, ring: Ring, offset: usize, into: &mut [u8]) -> Result<()> {
        let Some(copy) = &self.copy else { return ring.read_blob(self.blob, offset, into) };
        into.copy_from_slice(copy.get(offset..offset + into.len()).ok_or_else(malformed)?);
        Ok(())
    }
}

pub(super) struct Ragged<'a> {
    ring: Ring<'a>,
    pub rows: Vec<Row>,
    pub skeletons: Vec<Rc<Skeleton>>,
    dims: Vec<u32>,
    offsets: Vec<usize>,
    careful: bool,
    head: Vec<u8>,
    unpacker: Unpacker,
    /// The bytes of the rows that have been decoded.
    decoded: usize,
}

impl<'a> Ragged<'a> {
    pub fn new(ring: Ring<'a>) -> Self {
        let (rows, skeletons, dims, offsets, head, unpacker) = Default::default();
        Self { ring, rows, skeletons, dims, offsets, careful: false, head, unpacker, decoded: 0 }
    }

    /// Makes `picks` the batch's rows from `start` on. False if one changed meanwhile.
    pub fn read(&mut self, start: usize, picks: &[Pick]) -> Result<bool> {
        self.rows.truncate(start);
        // A long read of interleaved streams comes back to each one's key frame.
        self.unpacker.widen(picks.len() / 16);
        picks.iter().for_each(|pick| self.ring.prefetch_blob(self.ring.blob(pick.slot)));
        let outcome = picks.iter().try_for_each(|pick| match self.ring.layout.packs {
            0 => self.describe(self.ring.blob(pick.slot), None),
            _ => {
                let mut copy = Vec::new();
                self.unpacker.copy_row(self.ring, pick.slot, &mut copy)?;
                let before = self.decoded;
                self.decoded += copy.len();
                if self.decoded.leading_zeros() < before.leading_zeros() {
                    afford(self.decoded, 2)?;
                }
                self.describe(Blob { len: copy.len() as u32, ..Blob::default() }, Some(copy))
            }
        });
        if self.ring.is_intact(picks) { outcome.map(|()| true) } else { Ok(false) }
    }

    /// Adds the row in `blob`, or its `copy`. Its bytes may be anything at all, since a writer may be replacing them.
    #[inline]
    fn describe(&mut self, blob: Blob, copy: Option<Vec<u8>>) -> Result<()> {
        let mut row = Row { group: 0, dims: self.dims.len(), offsets: self.offsets.len(), blob, copy };
        let mut counts = [[0; 4]; 2];
        row.read(self.ring, 0, counts.as_flattened_mut())?;
        let [skeleton_len, dims_len] = counts.map(|count| u32::from_le_bytes(count) as usize);
        let mut end = 8 + 4 * dims_len + skeleton_len;
        if end > blob.len as usize || end > self.ring.segments().saturating_mul(SEGMENT) {
            return Err(malformed());
        }
        self.head.resize(end - 8, 0);
        row.read(self.ring, 8, &mut self.head)?;
        let (dims, bytes) = self.head.split_at(4 * dims_len);
        // Few batches have many skeletons, and one listed twice only costs a little time.
        let recent = self.skeletons.iter().enumerate().rev().take(16).find(|(_, known)| known.bytes == bytes);
        row.group = match recent {
            Some((group, _)) => group,
            None => {
                self.skeletons.push(Skeleton::cached(bytes)?);
                self.skeletons.len() - 1
            }
        };
        let skeleton = &self.skeletons[row.group];
        if skeleton.dims != dims_len {
            return Err(malformed());
        }
        if self.offsets.capacity() < self.offsets.len() + skeleton.leaves.len() {
            afford(self.offsets.len() + self.dims.len() + dims_len, 32)?;
        }
        self.dims.extend(dims.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size)));
        for leaf in &skeleton.leaves {
            self.offsets.push(end);
            let mut sizes = self.dims[row.dims..][leaf.dims.clone()].iter();
            let len = sizes.try_fold(leaf.dtype.size(), |bytes, &size| bytes.checked_mul(size as usize));
            end = len.and_then(|len| end.checked_add(len)).ok_or_else(malformed)?;
        }
        if end != blob.len as usize {
            return Err(malformed());
        }
        // Finding each of many leaves in a long chain of segments would cost more than a copy.
        if row.copy.is_none() && (self.careful || (skeleton.leaves.len() > 64 && end > SEGMENT)) {
            self.ring.copy_blob(blob, row.copy.insert(Vec::new()))?;
        }
        self.rows.push(row);
        Ok(())
    }

    /// All of a row's sizes, which its skeleton's nodes index.
    pub fn dims(&self, row: &Row) -> &[u32] {
        &self.dims[row.dims..]
    }

    /// Copies the start of a leaf's bytes.
    #[inline]
    pub fn copy_leaf(&self, row: &Row, leaf: &Leaf, into: &mut [u8]) -> Result<()> {
        row.read(self.ring, self.offsets[row.offsets + leaf.index], into)
    }

    /// Part of one row, by itself.
    pub fn value(&self, row: &Row, node: &crate::row::skeleton::Node) -> Result<Value<'static>> {
        let dims = self.dims(row);
        Value::build(node, dims, &[], &mut |leaf| {
            let mut array = Array::new(leaf.dtype, shape(&[], &dims[leaf.dims.clone()]))?;
            self.copy_leaf(row, leaf, &mut array.data)?;
            Ok(Value::Leaf(leaf.kind, array))
        })
    }

    /// The batch that `collate` makes of the rows. None if they must be read again.
    pub fn finish<T>(
        &mut self,
        picks: &[Pick],
        collate: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.rows.truncate(picks.len());
        // Rows that do not stack become an array for each leaf.
        afford(self.offsets.len(), 256)?;
        let collated = collate(self);
        if self.careful || self.ring.layout.packs > 0 || self.ring.is_intact(picks) {
            return collated.map(Some);
        }
        self.careful = true;
        Ok(None)
    }
}
