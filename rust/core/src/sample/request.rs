//! What a draw asks for, and what it gives.

use serde::Deserialize;

use super::slices::Slicing;
use super::steps::Steps;
use crate::buffer::{Buffer, afford};
use crate::error::{Error, Result, refuse};
use crate::row::{Array, DType, Flat, Number, Path, Value};
use crate::table::{Lane, Table};

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Order {
    #[default]
    Uniform,
    /// Without replacement. Samplers with the same `lane` share their epochs.
    Epoch {
        lane: Lane,
        shuffle: bool,
        drop_last: bool,
    },
    Prioritized,
}

/// What stays the same from one batch to the next.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    pub order: Order,
    pub slices: Option<Slicing>,
    pub steps: Steps,
}

impl Recipe {
    /// None where a batch is made of single rows.
    pub(super) fn strict(&self) -> Option<bool> {
        self.slices.as_ref().map(|slices| slices.strict)
    }
}

/// What is made of heterogeneous rows.
#[derive(Clone, Copy, Debug, Default)]
pub enum Collation {
    /// One batch if the rows agree, and otherwise each row by itself.
    #[default]
    Stacked,
    Rows,
    Padded {
        value: Number,
        left: bool,
    },
    Jagged,
}

#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub size: usize,
    pub seed: u64,
    pub beta: f64,
    /// Draw only from this epoch, and nothing once it has ended.
    pub epoch: Option<u32>,
    pub collation: Collation,
    pub into: Option<Destination<'a>>,
    /// Gather only the fields under this path.
    pub only: Option<&'a Path>,
    /// Give the rows' generations, even if they are not drawn by priority.
    pub generations: bool,
}

/// An earlier batch, whose memory receives the fields of the new one.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    batch: &'a Flat<'a>,
    addresses: &'a [usize],
}

impl<'a> Destination<'a> {
    /// # Safety
    /// `addresses` are those of the batch's leaves, which must be writable, apart from each other, and not
    /// used by anyone else during the call. The returned value points into them.
    pub unsafe fn new(batch: &'a Flat<'a>, addresses: &'a [usize]) -> Self {
        Self { batch, addresses }
    }

    pub(super) fn lend(&self, path: &Path, dtype: DType, shape: Vec<usize>) -> Result<Array> {
        let skeleton = crate::row::skeleton::Skeleton::cached(&self.batch.skeleton)?;
        let found = skeleton
            .find(path)
            .map(|leaf| (leaf, crate::row::shape(&[], &self.batch.dims[leaf.dims.clone()])));
        match found {
            Some((leaf, found)) if leaf.dtype == dtype && found == shape => {
                let len = shape.iter().product::<usize>() * dtype.size();
                // SAFETY: promised to `new`.
                Ok(Array {
                    dtype,
                    shape,
                    data: unsafe { Buffer::lent(self.addresses[leaf.index] as *mut u8, len) },
                })
            }
            Some((leaf, found)) => refuse!(
                "out has {path} as {} of shape {found:?}, but the batch needs {} of shape {shape:?}.",
                leaf.dtype.name(),
                dtype.name()
            ),
            None => refuse!("out lacks {path}. Pass an earlier batch of this buffer."),
        }
    }
}

pub struct Batch {
    pub value: Value,
    /// With padding, the mask of each leaf, if `value` had no place for them.
    pub masks: Option<Value>,
    pub index: Array,
    /// These two come with a draw by priority.
    pub generation: Option<Array>,
    pub weight: Option<Array>,
    /// How many real steps each slice has. Empty without slices.
    pub lengths: Vec<usize>,
}

pub(crate) fn no_row(slot: usize) -> Error {
    Error::Index(format!(
        "Slot {slot} holds no row now: it is empty, being written, or lacks the steps around it."
    ))
}

pub(super) fn nothing_stored() -> Error {
    Error::Empty(
        "Cannot sample from an empty buffer. Write rows first, or pass wait=True to wait for them.".into(),
    )
}

pub(crate) fn checked_slots(table: &Table, slots: &[i64]) -> Result<Vec<u32>> {
    let used = table.used()?;
    let check = |&slot: &i64| match (0..used as i64).contains(&slot) {
        true => Ok(slot as u32),
        false => Err(Error::Index(format!("Index {slot} is not among the {used} slots of this buffer."))),
    };
    afford(slots.len(), 8)?;
    slots.iter().map(check).collect()
}
