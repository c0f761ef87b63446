//! Reading one entry of a stored row, wherever its bytes are.

use xxhash_rust::xxh3::Xxh3Default;

use super::packed::Unpacker;
use super::ring::{Pick, Ring};
use super::schema::Field;
use crate::buffer::afford;
use crate::error::Result;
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

impl Ring<'_> {
    /// Copies the entry of `row` at `path`, and checks that the row is still the one that was seen.
    pub fn read_cell(&self, row: Pick, path: &Path, into: &mut Cell) -> Result<Found> {
        let found = match self.body.schema.positions.get(&path.0) {
            Some(&position) => self.read_field(row, &self.layout.fields[position], into),
            None if self.body.schema.settings.heterogeneous => self.read_leaf(row, path, into),
            None => Ok(Found::Nothing),
        };
        if self.is_intact(&[row]) { found } else { Ok(Found::Changed) }
    }

    /// `read_cell` for a field that has been looked up. Trust it, or its error, only if the row is intact afterwards.
    pub fn read_field(&self, row: Pick, field: &Field, into: &mut Cell) -> Result<Found> {
        into.describe(Kind::Tensor, field.dtype, field.shape.iter().map(|&size| size as u32), field.width)?;
        let Some(own) = field.follows.filter(|_| !field.packed) else {
            return Unpacker::default().read(*self, field, row.slot, &mut into.bytes).map(|()| Found::Entry);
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
        let (span, mut unpacker) = (head.span(leaf), Unpacker::default());
        let packed = head.is_packed(leaf).then(|| unpacker.leaves(*self, &head, row.slot)).transpose()?;
        into.describe(leaf.kind, leaf.dtype, head.dims[leaf.dims.clone()].iter().copied(), span.len())?;
        match packed {
            Some(packed) => into.bytes.copy_from_slice(&packed[span]),
            None => self.read_blob(blob, span.start, &mut into.bytes)?,
        }
        Ok(Found::Entry)
    }
}
