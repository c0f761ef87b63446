//! Sampling: a request says how rows are chosen and what is made of them.

mod collate;
mod draw;
mod epoch;
mod gather;
mod lease;
mod newcomers;
mod ragged;
mod reader;
mod slices;
mod steps;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rand::SeedableRng;
use serde::Deserialize;

use crate::buffer::{Buffer, afford};
use crate::error::{Error, Result, refuse};
use crate::row::{Array, DType, Flat, Number, Path, Value};
use crate::table::Table;
use crate::update::update;
pub use epoch::Progress;
pub use lease::Lease;
pub(crate) use reader::Patience;
use reader::Reader;
pub use slices::Slicing;
pub use steps::Steps;

pub(crate) type Random = rand_xoshiro::Xoshiro256PlusPlus;

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Order {
    #[default]
    Uniform,
    /// Without replacement. Samplers with the same `lane` share their epochs.
    Epoch {
        lane: usize,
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
    fn strict(&self) -> Option<bool> {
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

    fn lend(&self, path: &Path, dtype: DType, shape: Vec<usize>) -> Result<Array> {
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

fn nothing_stored() -> Error {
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

impl Table {
    /// Draws a batch. None if the request's epoch has ended.
    pub fn sample(&self, recipe: &Recipe, request: Request) -> Result<Option<Batch>> {
        self.require_writable()?;
        if request.size == 0 {
            refuse!("The batch size must be positive.");
        }
        let ring = self.ring()?.ok_or_else(nothing_stored)?;
        let mut random = Random::seed_from_u64(request.seed);
        let mut reader = Reader::new(ring, recipe, request)?;
        loop {
            match recipe.order {
                Order::Uniform => draw::fill(&mut reader, None, &mut random)?,
                Order::Prioritized => {
                    let Some(tree) = ring.tree() else { refuse!("This table keeps no priorities.") };
                    self.patrol_if_due()?;
                    draw::fill(&mut reader, Some(tree), &mut random)?;
                }
                Order::Epoch { lane, shuffle, drop_last } => {
                    if !epoch::fill(&mut reader, lane, shuffle, drop_last, &mut random)? {
                        return Ok(None);
                    }
                }
            }
            if let Some(batch) = reader.finish(&mut random)? {
                return Ok(Some(batch));
            }
        }
    }

    /// The rows in `slots`, in that order. A slot without a row is an error, or with `skip` left out.
    pub fn read(&self, slots: &[i64], skip: bool, recipe: &Recipe, request: Request) -> Result<Batch> {
        let slots = checked_slots(self, slots)?;
        let ring = self.ring()?.ok_or_else(|| Error::Index("This buffer has no rows yet.".into()))?;
        let mut reader = Reader::new(ring, recipe, Request { size: slots.len(), ..request })?;
        let mut random = Random::seed_from_u64(0);
        reader.patience = Patience::new(Duration::from_millis(20));
        reader.take(&slots, &[], &mut random)?;
        loop {
            if let Some(missing) = reader.turned_down(&slots, slots.len()).next().filter(|_| !skip) {
                return Err(no_row(missing as usize));
            }
            if let Some(batch) = reader.finish(&mut random)? {
                return Ok(batch);
            }
        }
    }

    /// Counts rows as sampled, for the rate limiters.
    pub fn count_sampled(&self, rows: i64) {
        if self.require_writable().is_ok() {
            update(&self.header().sampled, Relaxed, Relaxed, |sampled| {
                Some(sampled.saturating_add_signed(rows))
            });
        }
    }

    /// Whether `sample` has something to draw now.
    pub fn can_sample(&self, recipe: &Recipe, size: usize) -> Result<bool> {
        let Some(ring) = self.ring()? else { return Ok(false) };
        let (units, len) = recipe.slices.as_ref().map_or(Ok((size, 1)), |slices| slices.shape(size))?;
        let needed = if matches!(recipe.order, Order::Epoch { drop_last: true, .. }) { units } else { 1 };
        let tree = ring.tree().filter(|_| matches!(recipe.order, Order::Prioritized));
        if (self.len()? as usize) < needed || tree.is_some_and(|tree| tree.root().mass() == 0.0) {
            return Ok(false);
        }
        if recipe.slices.is_none() && recipe.steps.is_plain() {
            return Ok(true);
        }
        let request = Request { size: len, collation: Collation::Rows, ..Request::default() };
        let one = recipe.slices.as_ref().map(|slices| Slicing {
            num_slices: Some(1),
            slice_len: None,
            ..slices.clone()
        });
        let probe = Recipe { order: Order::Uniform, slices: one, steps: recipe.steps.clone() };
        let mut reader = Reader::new(ring, &probe, request)?;
        if needed > 1 {
            return Ok(reader.walk().epoch_units(len, recipe.strict()).nth(needed - 1).is_some());
        }
        match draw::fill(&mut reader, tree, &mut Random::seed_from_u64(0)) {
            Err(Error::Empty(_)) => Ok(false),
            other => other.map(|()| true),
        }
    }
}
