//! Where one entry of each row is in a finished batch, whatever its layout, so that it can be changed there.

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
