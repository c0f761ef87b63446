//! The start of a heterogeneous row, which says where each of its leaves is.

use std::ops::Range;
use std::rc::Rc;

use super::arena::Blob;
use super::compression::Compression;
use super::local::SEGMENT;
use super::ring::Ring;
use crate::error::{Error, Result};
use crate::row::MAX_ROW_BYTES;
use crate::row::skeleton::{Leaf, Skeleton};

/// What stands before the data of a heterogeneous row.
///
/// The leaves that are compressed are not in the row's blob. End to end they are one packed value.
pub(crate) struct Head {
    pub skeleton: Rc<Skeleton>,
    pub dims: Vec<u32>,
    /// The bytes of the head itself.
    pub len: usize,
    /// For each leaf, whether it is in the packed value, and where it is there or in the blob.
    pub spans: Vec<(bool, Range<usize>)>,
    pub blob_len: usize,
    pub packed_len: usize,
}

pub(crate) fn malformed() -> Error {
    Error::damaged("a row's length does not match its description")
}

/// The bytes of the sizes and of the whole head, from a row's first eight bytes.
fn lengths(row: &[u8]) -> Result<(usize, usize)> {
    let [skeleton, dims, ..] = *row.as_chunks().0 else { return Err(malformed()) };
    let [skeleton, dims] = [skeleton, dims].map(|count| u32::from_le_bytes(count) as usize);
    Ok((4 * dims, 8 + 4 * dims + skeleton))
}

impl Head {
    /// The head that `row` starts with, in a table with this compression.
    pub fn parse(row: &[u8], compression: Option<&Compression>) -> Result<Self> {
        let (dims_len, len) = lengths(row)?;
        let (dims, skeleton) = row.get(8..len).ok_or_else(malformed)?.split_at(dims_len);
        let dims: Vec<u32> = dims.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size)).collect();
        let skeleton = Skeleton::cached(skeleton)?;
        if skeleton.dims != dims.len() {
            return Err(malformed());
        }
        let (mut spans, mut ends) = (Vec::with_capacity(skeleton.leaves.len()), [len, 0]);
        for leaf in &skeleton.leaves {
            let mut sizes = dims[leaf.dims.clone()].iter();
            let len = sizes.try_fold(leaf.dtype.size(), |bytes, &size| bytes.checked_mul(size as usize));
            let len = len.filter(|&len| len <= MAX_ROW_BYTES).ok_or_else(malformed)?;
            let is_packed = compression.is_some_and(|own| own.covers(&skeleton.paths()[leaf.index].0, len));
            let end = &mut ends[usize::from(is_packed)];
            spans.push((is_packed, *end..*end + len));
            *end += len;
        }
        let [blob_len, packed_len] = ends;
        if blob_len + packed_len > MAX_ROW_BYTES {
            return Err(malformed());
        }
        Ok(Self { skeleton, dims, len, spans, blob_len, packed_len })
    }

    pub fn is_packed(&self, leaf: &Leaf) -> bool {
        self.spans[leaf.index].0
    }

    /// Where a leaf's bytes are in the row's blob, or else in its packed value.
    pub fn span(&self, leaf: &Leaf) -> Range<usize> {
        self.spans[leaf.index].1.clone()
    }
}

impl Ring<'_> {
    /// Trust it, or its error, only if the row is intact afterwards.
    pub fn read_head(&self, blob: Blob) -> Result<Head> {
        let mut bytes = vec![0; 8];
        self.read_blob(blob, 0, &mut bytes)?;
        let (_, len) = lengths(&bytes)?;
        if len > blob.len as usize || blob.len as usize > self.segments().saturating_mul(SEGMENT) {
            return Err(malformed());
        }
        bytes.resize(len, 0);
        self.read_blob(blob, 8, &mut bytes[8..])?;
        let head = Head::parse(&bytes, self.body.schema.settings.compress.as_ref())?;
        if head.blob_len == blob.len as usize { Ok(head) } else { Err(malformed()) }
    }
}
