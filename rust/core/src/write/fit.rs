//! Fitting rows to a fixed table's fields, or saying why they do not fit.

use std::borrow::Cow;
use std::collections::HashSet;

use crate::buffer::afford;
use crate::error::{Error, Result};
use crate::row::skeleton::{Blank, Skeleton};
use crate::row::{Flat, Path, shape};
use crate::table::Field;
use crate::table::schema::{Schema, not_fixed};

fn misfit(path: &Path, why: String, kind: &str) -> Error {
    Error::Refused(format!(
        "Cannot store {path}: {why}. Nothing was written. For rows of different {kind}, use LazyStackStorage or \
         ListStorage."
    ))
}

/// Each field's bytes in all the rows, converted where that loses nothing. `optional` may be absent or extra.
pub(super) fn columns<'a>(
    schema: &Schema,
    parts: &'a [Flat],
    optional: Option<&Path>,
) -> Result<Vec<Cow<'a, [u8]>>> {
    let mut all: Vec<Cow<[u8]>> = Vec::new();
    if parts.len() > 1 {
        let width: usize = schema.layout.fields.iter().map(|field| field.width).sum();
        afford(parts.iter().map(Flat::rows).sum(), 2 * width)?;
    }
    for part in parts.iter().filter(|part| part.rows() > 0) {
        let own = fit(schema, part, optional)?;
        if all.is_empty() {
            all = own;
        } else {
            all.iter_mut().zip(own).for_each(|(column, more)| column.to_mut().extend_from_slice(&more));
        }
    }
    Ok(all)
}

/// None and empty containers take no bytes, so every row reads back with those of the first.
fn match_blanks(held: &[Blank], given: &[Blank], optional: Option<&Path>) -> Result<()> {
    if held == given {
        return Ok(());
    }
    let leads_to_optional = |blank: &Blank| optional.is_some_and(|key| key.0.starts_with(&blank.path.0));
    for (these, those, has, lacks) in
        [(given, held, "the row", "this storage"), (held, given, "this storage", "the row")]
    {
        let those: HashSet<&Blank> = those.iter().collect();
        if let Some(blank) = these.iter().find(|blank| !those.contains(blank) && !leads_to_optional(blank)) {
            let what = if blank.is_none { "None" } else { "an empty container" };
            return Err(misfit(&blank.path, format!("{has} has {what} there, and {lacks} does not"), "keys"));
        }
    }
    Ok(())
}

fn fit<'a>(schema: &Schema, part: &'a Flat, optional: Option<&Path>) -> Result<Vec<Cow<'a, [u8]>>> {
    let (fields, skeleton) = (&schema.layout.fields, Skeleton::cached(&part.skeleton)?);
    // Nearly always the rows are just like the first. Only a Python float is not stored as it came.
    if (&part.skeleton, &part.dims) == (&schema.form.skeleton, &schema.form.dims)
        && skeleton.leaves.iter().zip(fields).all(|(leaf, field)| leaf.dtype == field.dtype)
    {
        return Ok(part.leaves.iter().map(|bytes| Cow::Borrowed(&**bytes)).collect());
    }
    let mut columns: Vec<Option<Cow<[u8]>>> = vec![None; fields.len()];
    let mut expected = 0;
    for (leaf, (path, numeric)) in skeleton.leaves.iter().zip(skeleton.paths()) {
        if !numeric {
            return Err(not_fixed(path));
        }
        // Keys nearly always come in the first row's order.
        let in_order = fields.get(expected).is_some_and(|field| field.path == *path);
        let Some(index) = in_order.then_some(expected).or_else(|| schema.positions.get(&path.0).copied())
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
        if leaf.dtype != field.dtype {
            afford(part.rows(), field.width)?;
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
        None if Some(&field.path) == optional => {
            afford(part.rows(), field.width).map(|()| Cow::Owned(vec![0; field.width * part.rows()]))
        }
        None => Err(misfit(&field.path, "this storage has that field, and the row lacks it".into(), "keys")),
    };
    let columns = columns.into_iter().zip(fields).map(complete).collect::<Result<_>>()?;
    match_blanks(&schema.blanks, skeleton.blanks(), optional).map(|()| columns)
}
