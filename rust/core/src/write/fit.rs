//! Fitting rows to a fixed table's fields, or saying why they do not fit.

use std::borrow::Cow;

use crate::error::{Error, Result};
use crate::row::skeleton::Skeleton;
use crate::row::{Flat, Path, shape};
use crate::table::Field;
use crate::table::schema::not_fixed;

fn misfit(path: &Path, why: String, kind: &str) -> Error {
    Error::Refused(format!(
        "Cannot store {path}: {why}. Nothing was written. For rows of different {kind}, use LazyStackStorage or \
         ListStorage."
    ))
}

/// Each field's bytes in all the rows, converted where that loses nothing. `optional` may be absent or extra.
pub(super) fn columns<'a>(
    fields: &[Field],
    parts: &'a [Flat],
    optional: Option<&Path>,
) -> Result<Vec<Cow<'a, [u8]>>> {
    let mut all: Vec<Cow<[u8]>> = Vec::new();
    for part in parts.iter().filter(|part| part.rows() > 0) {
        let own = fit(fields, part, optional)?;
        if all.is_empty() {
            all = own;
        } else {
            all.iter_mut().zip(own).for_each(|(column, more)| column.to_mut().extend_from_slice(&more));
        }
    }
    Ok(all)
}

fn fit<'a>(fields: &[Field], part: &'a Flat, optional: Option<&Path>) -> Result<Vec<Cow<'a, [u8]>>> {
    let skeleton = Skeleton::cached(&part.skeleton)?;
    let mut columns: Vec<Option<Cow<[u8]>>> = vec![None; fields.len()];
    let mut expected = 0;
    for (leaf, (path, numeric)) in skeleton.leaves.iter().zip(skeleton.paths()) {
        if !numeric {
            return Err(not_fixed(path));
        }
        // Keys nearly always come in the first row's order.
        let Some(index) =
            (expected..fields.len()).chain(0..expected).find(|&index| fields[index].path == *path)
        else {
            if Some(path) == optional {
                continue;
            }
            return Err(misfit(path, "this storage has no such field".into(), "keys"));
        };
        expected = index + 1;
        let (field, dims, bytes) = (&fields[index], &part.dims[leaf.dims.clone()], &*part.leaves[leaf.index]);
        if !dims.iter().map(|&size| size as usize).eq(field.shape.iter().copied()) {
            let (got, held) = (shape(part.batch(), dims), [part.batch(), &field.shape].concat());
            return Err(misfit(
                path,
                format!("got shape {got:?}, but this storage holds {held:?}"),
                "shapes",
            ));
        }
        columns[index] = Some(match leaf.dtype == field.dtype {
            true => Cow::Borrowed(bytes),
            false => Cow::Owned(leaf.dtype.cast(bytes, field.dtype).map_err(|value| {
                let value = value.map_or(String::new(), |value| format!(" {value}"));
                let (got, held) = (leaf.dtype.name(), field.dtype.name());
                misfit(
                    path,
                    format!("got {got}{value}, which this storage's {held} cannot hold exactly"),
                    "dtypes",
                )
            })?),
        });
    }
    let complete = |(column, field): (Option<Cow<'a, [u8]>>, &Field)| match column {
        Some(column) => Ok(column),
        None if Some(&field.path) == optional => Ok(Cow::Owned(vec![0; field.width * part.rows()])),
        None => Err(misfit(&field.path, "this storage has that field, and the row lacks it".into(), "keys")),
    };
    columns.into_iter().zip(fields).map(complete).collect()
}
