//! Reading one entry of a stored row, wherever its bytes are.

use std::ops::Range;
use std::rc::Rc;

use xxhash_rust::xxh3::Xxh3Default;

use super::arena::Blob;
use super::local::SEGMENT;
use super::ring::{Pick, Ring};
use super::schema::Field;
use crate::buffer::afford;
use crate::error::{Error, Result};
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{DType, Kind, Number, Path};

/// A copy of one entry. It keeps its memory from one row to the next.
pub(crate) struct Cell {
    pub kind: Kind,
    pub dtype: DType,
    pub dims: Vec<u32>,
    pub bytes: Vec<u8>,
}

impl Default for Cell {
    fn default() -> Self {
        Self { kind: Kind::Tensor, dtype: DType::U8, dims: Vec::new(), bytes: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Found {
    Entry,
    /// The row has no tensor, number or string there.
    Nothing,
    /// The row changed during the copy, or the neighbour that has the value cannot be read now.
    Changed,
}

/// Equal for equal values, whatever the integer type or the dimensions of size one that they came with.
pub(crate) fn identity(kind: Kind, dtype: DType, bytes: &[u8]) -> u128 {
    let number = |bytes: &[u8]| dtype.decode(bytes).filter(|_| kind.is_numeric());
    if let Some(whole) = number(bytes).filter(|_| bytes.len() == dtype.size()).and_then(Number::integer) {
        return whole as u128;
    }
    let mut hasher = Xxh3Default::new();
    hasher.update(&[if kind.is_numeric() { 0 } else { kind as u8 }]);
    if kind.is_numeric() && dtype.is_integer() && dtype != DType::I64 {
        let wide = bytes.chunks_exact(dtype.size()).filter_map(|each| number(each)?.integer());
        wide.for_each(|whole| hasher.update(&(whole as i64).to_le_bytes()));
    } else {
        hasher.update(bytes);
    }
    hasher.digest128()
}

impl Cell {
    pub fn identity(&self) -> u128 {
        identity(self.kind, self.dtype, &self.bytes)
    }

    /// Its one whole number, or the least of several.
    pub fn integer(&self) -> Option<i64> {
        let each = |bytes: &[u8]| i64::try_from(self.dtype.decode(bytes)?.integer()?).ok();
        // None is less than any number.
        self.bytes.chunks_exact(self.dtype.size()).map(each).min()?.filter(|_| self.kind.is_numeric())
    }

    pub fn reals(&self) -> Option<Vec<f64>> {
        self.dtype.reals(&self.bytes).filter(|_| self.kind.is_numeric())
    }

    pub fn any(&self) -> bool {
        self.dtype.any(&self.bytes)
    }

    fn describe(
        &mut self,
        kind: Kind,
        dtype: DType,
        dims: impl Iterator<Item = u32>,
        len: usize,
    ) -> Result<()> {
        afford(len.saturating_sub(self.bytes.capacity()), 1)?;
        (self.kind, self.dtype) = (kind, dtype);
        self.dims.clear();
        self.dims.extend(dims);
        self.bytes.resize(len, 0);
        Ok(())
    }
}

/// What stands before the data of a heterogeneous row.
pub(crate) struct Head {
    pub skeleton: Rc<Skeleton>,
    pub dims: Vec<u32>,
    /// Where each leaf starts in the row, and where the last one ends.
    offsets: Vec<usize>,
}

impl Head {
    /// Where a leaf's bytes are in the row.
    pub fn span(&self, leaf: &Leaf) -> Range<usize> {
        self.offsets[leaf.index]..self.offsets[leaf.index + 1]
    }
}

impl Ring<'_> {
    /// Trust it, or its error, only if the row is intact afterwards.
    pub fn read_head(&self, blob: Blob) -> Result<Head> {
        let malformed = || Error::damaged("a row's length does not match its description");
        let mut counts = [[0; 4]; 2];
        self.read_blob(blob, 0, counts.as_flattened_mut())?;
        let [skeleton_len, dims_len] = counts.map(|count| u32::from_le_bytes(count) as usize);
        let start = 8 + 4 * dims_len + skeleton_len;
        if start > blob.len as usize || blob.len as usize > self.segments().saturating_mul(SEGMENT) {
            return Err(malformed());
        }
        let mut bytes = vec![0; start - 8];
        self.read_blob(blob, 8, &mut bytes)?;
        let (dims, skeleton) = bytes.split_at(4 * dims_len);
        let skeleton =
            Some(Skeleton::cached(skeleton)?).filter(|own| own.dims == dims_len).ok_or_else(malformed)?;
        let dims: Vec<u32> = dims.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size)).collect();
        let mut offsets = Vec::with_capacity(skeleton.leaves.len() + 1);
        offsets.push(start);
        for leaf in &skeleton.leaves {
            let mut sizes = dims[leaf.dims.clone()].iter();
            let len = sizes.try_fold(leaf.dtype.size(), |bytes, &size| bytes.checked_mul(size as usize));
            offsets.push(len.and_then(|len| len.checked_add(offsets[leaf.index])).ok_or_else(malformed)?);
        }
        match offsets.last() == Some(&(blob.len as usize)) {
            true => Ok(Head { skeleton, dims, offsets }),
            false => Err(malformed()),
        }
    }

    /// Copies the entry of `row` at `path`, and checks that the row is still the one that was seen.
    pub fn read_cell(&self, row: Pick, path: &Path, into: &mut Cell) -> Result<Found> {
        let found = match self.body.schema.positions.get(&path.0) {
            Some(&position) => self.read_field(row, &self.layout.fields[position], into),
            None if self.body.schema.settings.heterogeneous => self.read_leaf(row, path, into),
            None => Ok(Found::Nothing),
        };
        if self.is_intact(&[row]) { found } else { Ok(Found::Changed) }
    }

    fn read_field(&self, row: Pick, field: &Field, into: &mut Cell) -> Result<Found> {
        into.describe(Kind::Tensor, field.dtype, field.shape.iter().map(|&size| size as u32), field.width)?;
        let Some(own) = field.follows else {
            self.map.read(field.at(row.slot), &mut into.bytes);
            return Ok(Found::Entry);
        };
        let (outcome, is_whole) = match (self.needed_blob(row.slot), self.successor(row, 0)) {
            (Some(blob), _) => {
                let outcome = self.read_blob(blob, field.offset, &mut into.bytes);
                (outcome, self.is_intact(&[row]) && self.needed_blob(row.slot) == Some(blob))
            }
            (None, Some(next)) => {
                (self.read_field(next, &self.layout.fields[own], into).map(drop), self.is_intact(&[next]))
            }
            (None, None) => (Ok(()), false),
        };
        if is_whole { outcome.map(|()| Found::Entry) } else { Ok(Found::Changed) }
    }

    fn read_leaf(&self, row: Pick, path: &Path, into: &mut Cell) -> Result<Found> {
        let blob = self.blob(row.slot);
        let head = self.read_head(blob)?;
        let Some(leaf) = head.skeleton.find(path) else { return Ok(Found::Nothing) };
        let span = head.span(leaf);
        into.describe(leaf.kind, leaf.dtype, head.dims[leaf.dims.clone()].iter().copied(), span.len())?;
        self.read_blob(blob, span.start, &mut into.bytes).map(|()| Found::Entry)
    }
}
