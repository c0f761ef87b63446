//! The rows of a finished batch: where one entry of each is, whatever the layout, and copies of some of them.

use crate::error::Result;
use crate::row::{Array, DType, Key, Value};

pub(super) struct Place<'v> {
    pub dtype: DType,
    /// Without the batch's dimensions. In a jagged batch the first of its own is missing too.
    pub shape: &'v [usize],
    pub bytes: &'v mut [u8],
}

impl Place<'_> {
    pub fn count(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }
}

/// One for each row of a batch of this `shape`. None for a row that has no array at `path`.
pub(super) fn places<'v>(value: &'v mut Value, path: &[Key], shape: &[usize]) -> Vec<Option<Place<'v>>> {
    let mut found = Vec::with_capacity(shape.iter().product());
    find(value, path, shape, &mut found);
    found
}

fn find<'v>(value: &'v mut Value, path: &[Key], batch: &[usize], found: &mut Vec<Option<Place<'v>>>) {
    let rows: usize = batch.iter().product();
    let end = found.len() + rows;
    match (value, path) {
        (Value::Rows(each), _) if !batch.is_empty() => {
            each.iter_mut().for_each(|row| find(row, path, &[], found));
        }
        (Value::Named(_, inner), [_, ..]) => find(inner, path, batch, found),
        (Value::Branch { entries, .. }, [first, rest @ ..]) => {
            if let Some((_, entry)) = entries.iter_mut().find(|(key, _)| key == first) {
                find(entry, rest, batch, found);
            }
        }
        (Value::Leaf(kind, array), []) if kind.is_numeric() => {
            let width = array.bytes().len() / rows.max(1);
            split(array, batch.len(), std::iter::repeat_n(width, rows), found);
        }
        (Value::Jagged { values, offsets }, []) => {
            let step = values.shape[1..].iter().product::<usize>() * values.dtype.size();
            let starts: &[[u8; 8]] = offsets.bytes().as_chunks().0;
            let width =
                |pair: &[[u8; 8]]| (u64::from_le_bytes(pair[1]) - u64::from_le_bytes(pair[0])) as usize;
            split(values, 1, starts.windows(2).map(|pair| width(pair) * step), found);
        }
        _ => {}
    }
    found.resize_with(end, || None);
}

fn split<'v>(
    array: &'v mut Array,
    batch_dims: usize,
    widths: impl Iterator<Item = usize>,
    found: &mut Vec<Option<Place<'v>>>,
) {
    let (dtype, shape, mut rest) = (array.dtype, &array.shape[batch_dims..], &mut array.data[..]);
    found.extend(widths.map(|width| Some(Place { dtype, shape, bytes: rest.split_off_mut(..width)? })));
}

/// A flat copy of these `rows` of a batch of fixed fields, which has `batch_dims` dimensions.
pub(super) fn select(value: &Value, batch_dims: usize, rows: &[usize]) -> Result<Value<'static>> {
    let flat = |shape: &[usize]| [&[rows.len()], &shape[batch_dims..]].concat();
    Ok(match value {
        Value::Leaf(kind, array) => {
            let mut copy = Array::new(array.dtype, flat(&array.shape))?;
            let width = copy.data.len() / rows.len();
            // With a constant width each copy is one move.
            let mut each = |width: usize| {
                for (row, into) in rows.iter().zip(copy.data.chunks_exact_mut(width)) {
                    into.copy_from_slice(&array.data[row * width..][..width]);
                }
            };
            match width {
                0 => {}
                1 => each(1),
                4 => each(4),
                width => each(width),
            }
            Value::Leaf(*kind, copy)
        }
        Value::Branch { container, batch_size, names, entries } => {
            let copy = |(key, entry): &(Key, Value)| Ok((key.clone(), select(entry, batch_dims, rows)?));
            let entries = entries.iter().map(copy).collect::<Result<_>>()?;
            Value::Branch {
                container: *container,
                batch_size: flat(batch_size),
                names: names.clone(),
                entries,
            }
        }
        Value::Named(name, inner) => Value::Named(name.clone(), select(inner, batch_dims, rows)?.into()),
        // Only heterogeneous rows are jagged or listed.
        Value::None | Value::Jagged { .. } | Value::Rows(_) => Value::None,
    })
}
