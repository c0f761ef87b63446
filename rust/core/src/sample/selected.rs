//! Batches whose rows a `Selector` chooses.

use std::collections::HashSet;

use rand::SeedableRng;

use super::reader::Reader;
use super::request::{Batch, Recipe, nothing_stored};
use super::selector::{Selector, Taker};
use super::steps::Walk;
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::row::{Array, DType};
use crate::table::Table;
use crate::table::ring::{Pick, Ring};

/// What a draw keeps for each row of its batch, at most.
const DRAW_BYTES: usize = 192;

impl Taker for Reader<'_, '_> {
    fn accepts(&self, row: Pick) -> bool {
        self.walk().is_usable(row)
    }

    fn take(&mut self, rows: &[Pick]) -> Result<bool> {
        self.take_exactly(rows)
    }
}

/// Notes rows, and copies none.
struct Noting<'a> {
    walk: Walk<'a>,
    rows: Vec<Pick>,
}

impl<'a> Noting<'a> {
    fn new(ring: Ring<'a>, recipe: &'a Recipe, size: usize) -> Result<Self> {
        afford(size, DRAW_BYTES)?;
        let ring = recipe.steps.linked(ring)?;
        if !ring.has_links() && !recipe.steps.is_plain() {
            refuse!("n_step and frame_stack need a table that was written with links between rows.");
        }
        Ok(Self { walk: Walk { ring, steps: &recipe.steps, oldest: ring.window().start }, rows: Vec::new() })
    }
}

impl Taker for Noting<'_> {
    fn accepts(&self, row: Pick) -> bool {
        self.walk.is_usable(row)
    }

    fn take(&mut self, rows: &[Pick]) -> Result<bool> {
        self.rows.extend(rows);
        Ok(true)
    }
}

pub(super) fn batch<'out>(
    selector: &Selector,
    mut reader: Reader<'_, 'out>,
    random: &mut Random,
) -> Result<Batch<'out>> {
    afford(reader.wanted, DRAW_BYTES)?;
    loop {
        let stalenesses = selector.fill(reader.ring, reader.wanted, &mut reader, random)?;
        if let Some(mut batch) = reader.finish(random)? {
            let array = |all: Vec<f32>| {
                Array::collect(DType::F32, &[all.len()], all.into_iter().map(f32::to_le_bytes))
            };
            batch.staleness = stalenesses.map(array).transpose()?;
            return Ok(batch);
        }
        // The reader has gone back to the slots, which may hold rows of other groups or versions by now.
        reader.clear();
    }
}

pub(super) fn has_batch(selector: &Selector, ring: Ring, recipe: &Recipe, size: usize) -> Result<bool> {
    selector.can_fill(ring, size, &mut Noting::new(ring, recipe, size)?, &mut Random::seed_from_u64(0))
}

/// Rows that have been chosen for a caller that reads them itself.
pub struct Choice {
    rows: Vec<Pick>,
    pub stalenesses: Option<Vec<f32>>,
}

impl Choice {
    pub fn new(table: &Table, recipe: &Recipe, size: usize, seed: u64) -> Result<Self> {
        let Some(selector) = &recipe.selector else {
            refuse!("These options choose no rows by their entries.")
        };
        let ring = table.ring()?.ok_or_else(nothing_stored)?;
        let mut noting = Noting::new(ring, recipe, size)?;
        let stalenesses = selector.fill(ring, size, &mut noting, &mut Random::seed_from_u64(seed))?;
        Ok(Self { rows: noting.rows, stalenesses })
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().map(|row| row.slot)
    }

    /// Whether those of its rows that are in `slots` are as they were when it chose them, from `table`.
    pub fn holds(&self, table: &Table, slots: &[usize]) -> Result<bool> {
        let slots: HashSet<_> = slots.iter().collect();
        let rows: Vec<_> = self.rows.iter().filter(|row| slots.contains(&row.slot)).copied().collect();
        Ok(table.ring()?.is_some_and(|ring| ring.is_intact(&rows)))
    }
}
