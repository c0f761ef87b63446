//! Fitting a patch's entries to stored rows, and staging those that live in the arena.

use std::borrow::Cow;
use std::cmp::Reverse;

use xxhash_rust::xxh3::xxh3_64;

use crate::buffer::afford;
use crate::error::{Error, Result, refuse};
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{DType, Flat, MAX_ROW_BYTES, Path};
use crate::table::arena::Blob;
use crate::table::head::Head;
use crate::table::packed::{Packed, Unpacker};
use crate::table::packer::{NO_STREAM, Packer};
use crate::table::ring::{Pick, Ring};
use crate::table::schema::Field;

pub(super) fn no_entry(path: &Path) -> Error {
    Error::Key(format!("Cannot update {path}: the rows have no such entry. Nothing was changed."))
}

/// The bytes of a leaf of the patch as `dtype`. Its shape may differ from the stored one by sizes of one, or be flat.
fn fitted<'a>(
    path: &Path,
    given: (DType, &[u32], &'a [u8]),
    dtype: DType,
    dims: &[u32],
) -> Result<Cow<'a, [u8]>> {
    let sizes =
        |dims: &[u32]| dims.iter().map(|&size| u64::from(size)).filter(|&size| size != 1).collect::<Vec<_>>();
    let (own, stored) = (sizes(given.1), sizes(dims));
    if own != stored && own != [stored.iter().fold(1u64, |all, &size| all.saturating_mul(size))] {
        refuse!(
            "Cannot update {path}: got shape {:?} for a row, which has {dims:?}. Nothing was changed.",
            given.1
        );
    }
    if given.0 == dtype {
        return Ok(Cow::Borrowed(given.2));
    }
    afford(given.2.len() / given.0.size(), dtype.size())?;
    given.0.cast(given.2, dtype).map(Cow::Owned).map_err(|value| {
        let value = value.map_or(String::new(), |value| format!(" {value}"));
        let (got, held) = (given.0.name(), dtype.name());
        Error::Refused(format!(
            "Cannot update {path}: got {got}{value}, which the stored {held} cannot hold exactly. Nothing was changed."
        ))
    })
}

/// One field's new bytes, for each row of a part of the patch.
pub(super) type Column<'a> = (&'a Field, Cow<'a, [u8]>);

pub(super) fn columns<'a>(ring: Ring<'a>, part: &'a Flat) -> Result<Vec<Column<'a>>> {
    let (skeleton, fields) = (Skeleton::cached(&part.skeleton)?, &ring.layout.fields);
    let column = |(leaf, (path, numeric)): (&Leaf, &(Path, bool))| {
        let &position = ring.body.schema.positions.get(&path.0).ok_or_else(|| no_entry(path))?;
        let field = &fields[position];
        if !numeric {
            refuse!("Cannot update {path}: it holds numbers, but got another object. Nothing was changed.");
        } else if field.follows.is_some() || fields.iter().any(|other| other.follows == Some(position)) {
            refuse!(
                "Cannot update {path}: with store_once a neighbouring row shares it. Nothing was changed."
            );
        }
        let dims: Vec<u32> = field.shape.iter().map(|&size| size as u32).collect();
        let given = (leaf.dtype, &part.dims[leaf.dims.clone()], &*part.leaves[leaf.index]);
        Ok((field, fitted(path, given, field.dtype, &dims)?))
    };
    skeleton.leaves.iter().zip(skeleton.paths()).map(column).collect()
}

/// What one row of a patch has put into the arena.
#[derive(Default)]
pub(super) struct Stored {
    blob: Option<Blob>,
    /// The number of each reference to a compressed value that changes.
    packs: Vec<(usize, Packed)>,
}

impl Stored {
    /// Compresses those of row `own` of `columns` that the table keeps so.
    pub fn of_columns(ring: Ring, packer: &mut Packer, columns: &[Column], own: usize) -> Result<Self> {
        let mut pack = |(field, bytes): &Column| {
            let packed =
                packer.pack(NO_STREAM, ring.twin_of(field), &bytes[own * field.width..][..field.width])?;
            Ok((ring.pack_number(field), packed))
        };
        let packs = columns.iter().filter(|(field, _)| field.packed).map(&mut pack).collect::<Result<_>>()?;
        Ok(Self { blob: None, packs })
    }

    /// A copy of the heterogeneous `row` with the entries of row `own` of `part`. None if it changed meanwhile.
    pub fn of_row(
        ring: Ring,
        packer: &mut Packer,
        row: Pick,
        (part, own): (&Flat, usize),
    ) -> Result<Option<Self>> {
        let (blob, skeleton, mut bytes) =
            (ring.blob(row.slot), Skeleton::cached(&part.skeleton)?, Vec::new());
        let mut read = || {
            let head = ring.read_head(blob)?;
            ring.copy_blob(blob, &mut bytes)?;
            if ring.table.identity().checksums && xxh3_64(&bytes) as u32 != blob.hash {
                return Err(Error::damaged(format!("the row in slot {} fails its checksum", row.slot)));
            }
            // Text may change its length, and with it whether it is compressed.
            let may_be_packed = |leaf: &Leaf| head.is_packed(leaf) || !leaf.kind.is_numeric();
            let mut touched = skeleton.paths().iter().filter_map(|(path, _)| head.skeleton.find(path));
            if ring.layout.packs == 0 || !touched.any(may_be_packed) {
                return Ok((head, false));
            }
            Unpacker::default().copy_row(ring, row.slot, &mut bytes)?;
            Ok((Head::parse(&bytes, None)?, true))
        };
        let read = read();
        let Some((head, is_unpacked)) = ring.is_intact(&[row]).then_some(read).transpose()? else {
            return Ok(None);
        };
        splice(&head, &mut bytes, &skeleton, part, own)?;
        let limit = ring.body.schema.settings.max_bytes.unwrap_or(u64::MAX).min(MAX_ROW_BYTES as u64);
        if bytes.len() as u64 > limit {
            refuse!("A row of {} bytes is over the limit of {limit}. Nothing was changed.", bytes.len());
        }
        Ok(Some(if is_unpacked {
            let (blob, packed) = packer.store_row(NO_STREAM, &bytes)?;
            Self { blob: Some(blob), packs: vec![(0, packed)] }
        } else {
            Self { blob: Some(packer.log.append([&bytes[..]].into_iter())?), packs: Vec::new() }
        }))
    }

    /// The caller holds the slot.
    pub fn place(&self, ring: Ring, slot: usize) {
        self.blob.inspect(|&blob| ring.set_blob(slot, blob));
        self.packs.iter().for_each(|&(number, packed)| ring.set_packed(slot, number, packed));
    }
}

/// Puts the entries of row `own` of `part` into the `row` that starts with `head`.
fn splice(head: &Head, row: &mut Vec<u8>, skeleton: &Skeleton, part: &Flat, own: usize) -> Result<()> {
    let mut changes = Vec::new();
    for (leaf, (path, _)) in skeleton.leaves.iter().zip(skeleton.paths()) {
        let stored = head.skeleton.find(path).ok_or_else(|| no_entry(path))?;
        let given = (leaf.dtype, &part.dims[leaf.dims.clone()], part.cell(leaf.index, own));
        let bytes = if stored.kind.is_numeric() && leaf.kind.is_numeric() {
            fitted(path, given, stored.dtype, &head.dims[stored.dims.clone()])?
        } else if stored.kind == leaf.kind {
            row[8 + 4 * stored.dims.start..][..4].copy_from_slice(&given.1[0].to_le_bytes());
            Cow::Borrowed(given.2)
        } else {
            refuse!(
                "Cannot update {path}: got {:?} for its {:?}. Nothing was changed.",
                leaf.kind,
                stored.kind
            );
        };
        changes.push((head.span(stored), bytes));
    }
    changes.sort_unstable_by_key(|(span, _)| Reverse((span.start, span.end)));
    for (span, bytes) in changes {
        row.splice(span, bytes.iter().copied());
    }
    Ok(())
}
