//! What a draw asks for, and what it gives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::hindsight::{Hindsight, Relabelled};
use super::selector::Selector;
use super::slices::Slicing;
use super::steps::Steps;
use crate::buffer::{Buffer, afford};
use crate::error::{Error, NoRow, NothingToDraw, Result, refuse};
use crate::row::skeleton::Skeleton;
use crate::row::{Array, DType, Flat, Number, Path, Value};
use crate::table::{Claim, Lane, Table};

#[derive(Clone, Copy, Debug, Default)]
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

/// The least version that is not stale. Its clones follow it.
#[derive(Clone, Debug)]
pub struct Cutoff(Arc<AtomicU64>);

impl Cutoff {
    pub fn new(least: f64) -> Self {
        Self(Arc::new(least.to_bits().into()))
    }

    pub fn get(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }

    pub fn set(&self, least: f64) {
        self.0.store(least.to_bits(), Relaxed);
    }
}

#[derive(Clone, Debug)]
pub struct Queueing {
    pub version_key: Path,
    /// At minus infinity the rows need no version.
    pub cutoff: Cutoff,
}

/// What stays the same from one batch to the next.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub order: Order,
    pub slices: Option<Slicing>,
    pub steps: Steps,
    pub hindsight: Option<Hindsight>,
    /// Chooses the rows by what they hold, in place of `order`.
    pub selector: Option<Arc<Selector>>,
    /// Takes the oldest rows of a queue, in place of a uniform `order`.
    pub queue: Option<Queueing>,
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

/// `'out` is the life of the memory that it gathers into, if it does.
#[derive(Default)]
pub struct Request<'out> {
    pub size: usize,
    pub seed: u64,
    pub beta: f64,
    /// Draw only from this epoch, and nothing once it has ended.
    pub epoch: Option<u32>,
    pub collation: Collation,
    pub into: Option<Destination<'out>>,
    /// Gather only the fields under this path.
    pub only: Option<Path>,
    /// Give the rows' generations, even if they are not drawn by priority.
    pub generations: bool,
    /// From a queue, give no short batch while writers can add to it.
    pub whole: bool,
}

/// An earlier batch, whose memory receives the fields of the new one.
pub struct Destination<'out> {
    batch: Flat<'static>,
    /// None once it has been lent.
    leaves: Vec<Option<&'out mut [u8]>>,
}

impl<'out> Destination<'out> {
    /// `batch` describes it, and `leaves` are the bytes of its leaves, in order.
    pub fn new(batch: Flat<'static>, leaves: impl IntoIterator<Item = &'out mut [u8]>) -> Self {
        Self { batch, leaves: leaves.into_iter().map(Some).collect() }
    }

    /// Gives out the leaves' memory. It finds the skeleton once, since that costs as much as all its keys.
    pub(super) fn lender(mut self) -> Result<impl FnMut(&Path, DType, Vec<usize>) -> Result<Array<'out>>> {
        let skeleton = Skeleton::cached(&self.batch.skeleton)?;
        Ok(move |path: &Path, dtype, shape| self.lend(&skeleton, path, dtype, shape))
    }

    fn lend(
        &mut self,
        skeleton: &Skeleton,
        path: &Path,
        dtype: DType,
        shape: Vec<usize>,
    ) -> Result<Array<'out>> {
        let found =
            skeleton.find(path).and_then(|leaf| Some((leaf, self.leaves.get_mut(leaf.index)?.take()?)));
        let Some((leaf, bytes)) = found else {
            refuse!("out lacks {path}. Pass an earlier batch of this buffer.")
        };
        let found = crate::row::shape(&[], &self.batch.dims[leaf.dims.clone()]);
        if (leaf.dtype, &found) != (dtype, &shape) {
            refuse!(
                "out has {path} as {} of shape {found:?}, but the batch needs {} of shape {shape:?}.",
                leaf.dtype.name(),
                dtype.name()
            );
        }
        Ok(Array { dtype, shape, data: Buffer::lent(bytes) })
    }
}

pub struct Batch<'out> {
    pub value: Value<'out>,
    /// With padding, the mask of each leaf, if `value` had no place for them.
    pub masks: Option<Value<'static>>,
    pub index: Array<'static>,
    /// These two come with a draw by priority.
    pub generation: Option<Array<'static>>,
    pub weight: Option<Array<'static>>,
    /// This comes with a draw by staleness.
    pub staleness: Option<Array<'static>>,
    /// How many real steps each slice has. Empty without slices.
    pub lengths: Vec<usize>,
    /// With hindsight, the rows whose rewards the caller must compute.
    pub relabelled: Option<Relabelled>,
    /// From a table that consumes, the batch counts only once `Table::consume` has granted this.
    pub claim: Claim,
}

pub(crate) fn no_row(slot: usize) -> Error {
    Error::Index(NoRow::Vacant(slot))
}

pub(super) fn nothing_stored() -> Error {
    Error::Empty(NothingToDraw::NothingStored)
}

pub(crate) fn checked_slots(table: &Table, slots: &[i64]) -> Result<Vec<u32>> {
    let used = table.used()?;
    let check = |&slot: &i64| match (0..used as i64).contains(&slot) {
        true => Ok(slot as u32),
        false => Err(Error::Index(NoRow::Outside { index: slot, slots: used })),
    };
    afford(slots.len(), 8)?;
    slots.iter().map(check).collect()
}
