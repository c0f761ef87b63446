//! Turning chosen slots into a batch of whole rows, and turning down those that do not hold one.

use std::time::Duration;

use super::claim;
use super::collate::Collator;
use super::gather::Gather;
use super::ragged::Ragged;
use super::relabel::Drawn;
use super::request::{Batch, Collation, Order, Recipe, Request};
use super::steps::Walk;
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::row::{Array, DType, MAX_BATCH};
use crate::table::patience::Patience;
use crate::table::ring::{Pick, Ring};

/// Rows copied between two checks of their stamps.
const BLOCK: usize = 32;

enum Sink<'a, 'out> {
    Fixed(Gather<'a, 'out>),
    Ragged(Ragged<'a>),
}

/// A batch being filled. Its unit is a row, or a slice.
pub(super) struct Reader<'a, 'out> {
    pub ring: Ring<'a>,
    pub recipe: &'a Recipe,
    pub request: Request<'out>,
    /// Units wanted, and the rows in each.
    pub wanted: usize,
    pub len: usize,
    pub patience: Patience,
    /// Slots looked at so far.
    pub work: usize,
    sink: Sink<'a, 'out>,
    rows: Vec<Pick>,
    /// For each unit taken: the slot that was chosen, its mass if any, and with slices its real length.
    chosen: Vec<u32>,
    masses: Vec<f32>,
    lengths: Vec<usize>,
    /// For slices across episodes, whether each row starts one.
    starts: Option<Vec<bool>>,
}

impl<'a, 'out> Reader<'a, 'out> {
    pub fn new(ring: Ring<'a>, recipe: &'a Recipe, mut request: Request<'out>) -> Result<Self> {
        if request.size > MAX_BATCH {
            refuse!("A batch of {} rows is over the limit of {MAX_BATCH}.", request.size);
        }
        let (wanted, len) =
            recipe.slices.as_ref().map_or(Ok((request.size, 1)), |slices| slices.shape(request.size))?;
        recipe.slices.iter().try_for_each(|_| recipe.steps.reach.check(len))?;
        let ring = recipe.steps.linked(ring)?;
        if !ring.has_links() && (recipe.slices.is_some() || !recipe.steps.is_plain()) {
            refuse!(
                "This buffer samples along episodes, but its table was written without links between rows."
            );
        }
        let sink = if !ring.body.schema.settings.heterogeneous {
            let timed = recipe.slices.as_ref().is_some_and(|slices| slices.batch_time);
            let batch = if timed { vec![wanted, len] } else { vec![request.size] };
            Sink::Fixed(Gather::new(ring, &recipe.steps, &batch, request.into.take(), request.only.as_ref())?)
        } else if request.into.is_some() || !recipe.steps.is_plain() {
            refuse!("out, n_step and frame_stack need rows with fixed fields.");
        } else {
            Sink::Ragged(Ragged::new(ring))
        };
        // The picks, slots, masses, flags and info; and for heterogeneous rows their descriptions.
        afford(request.size, if matches!(sink, Sink::Fixed(_)) { 80 } else { 400 })?;
        Ok(Self {
            ring,
            recipe,
            wanted,
            len,
            patience: Patience::new(Duration::ZERO),
            work: 0,
            sink,
            rows: Vec::with_capacity(request.size),
            chosen: Vec::with_capacity(wanted),
            masses: Vec::new(),
            lengths: Vec::new(),
            starts: recipe.steps.reach.across.then(Vec::new),
            request,
        })
    }

    pub fn missing(&self) -> usize {
        self.wanted - self.chosen.len()
    }

    /// The slot of each unit so far.
    pub fn chosen(&self) -> &[u32] {
        &self.chosen
    }

    /// Those of `slots` that `take` turned down, when `missing` units were missing before it.
    pub fn turned_down(&self, slots: &[u32], missing: usize) -> impl Iterator<Item = u32> {
        let mut kept = self.chosen[self.wanted - missing..].iter().peekable();
        slots.iter().filter(move |slot| kept.next_if_eq(slot).is_none()).copied()
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.chosen.clear();
        self.masses.clear();
        self.lengths.clear();
    }

    pub fn walk(&self) -> Walk<'a> {
        Walk { ring: self.ring, steps: &self.recipe.steps, oldest: self.ring.window().start }
    }

    /// Copies the rows from `start` on, and keeps them if they stayed whole.
    #[inline]
    fn copy(&mut self, start: usize) -> Result<bool> {
        let whole = match &mut self.sink {
            Sink::Fixed(gather) => gather.read(start, &self.rows[start..])?,
            Sink::Ragged(ragged) => ragged.read(start, &self.rows[start..])?,
        };
        if !whole {
            self.rows.truncate(start);
        }
        Ok(whole)
    }

    /// Adds a unit for each slot that can start one, in order. `masses` is empty, or has one for each slot.
    pub fn take(&mut self, slots: &[u32], masses: &[f32], random: &mut Random) -> Result<()> {
        let ring = self.ring;
        self.work += slots.len();
        slots.iter().take(BLOCK).for_each(|&slot| ring.prefetch(slot as usize));
        for (number, block) in slots.chunks(BLOCK).enumerate() {
            let (first, start, oldest) = (number * BLOCK, self.rows.len(), ring.window().start);
            let masses = masses.get(first..first + block.len()).unwrap_or_default();
            let ahead = slots.get(first + BLOCK..).unwrap_or_default();
            if self.recipe.slices.is_none() {
                for (index, &slot) in block.iter().enumerate() {
                    if let Some(&later) = ahead.get(index) {
                        ring.prefetch(later as usize);
                    }
                    if let Some(row) = ring.observe(slot as usize, oldest) {
                        self.rows.push(row);
                    }
                }
                if self.rows.len() - start == block.len() && self.copy(start)? {
                    self.chosen.extend(block);
                    self.masses.extend(masses);
                    continue;
                }
                self.rows.truncate(start);
            }
            for (index, &slot) in block.iter().enumerate() {
                ahead.get(index).inspect(|&&later| ring.prefetch(later as usize));
                if self.take_one(slot as usize, random)? {
                    self.chosen.push(slot);
                    self.masses.extend(masses.get(index));
                }
            }
        }
        Ok(())
    }

    /// Adds all of these single rows, or none if one is no longer as it was seen.
    pub fn take_exactly(&mut self, rows: &[Pick]) -> Result<bool> {
        let start = self.rows.len();
        rows.iter().take(BLOCK).for_each(|row| self.ring.prefetch(row.slot));
        self.rows.extend(rows);
        let whole = self.copy(start)?;
        self.chosen.extend(self.rows[start..].iter().map(|row| row.slot as u32));
        Ok(whole)
    }

    fn take_one(&mut self, slot: usize, random: &mut Random) -> Result<bool> {
        let start = self.rows.len();
        loop {
            let walk = self.walk();
            let Some(row) = self.ring.observe(slot, walk.oldest) else {
                match self.patience.waits_for(self.ring, slot) {
                    true => continue,
                    false => return Ok(false),
                }
            };
            let found = match &self.recipe.slices {
                None => walk.is_usable(row).then(|| self.rows.push(row)).is_some(),
                Some(slices) if matches!(self.recipe.order, Order::Epoch { .. }) => {
                    walk.slice_of_episode(row, self.len, slices.strict, random, &mut self.rows)
                }
                Some(slices) => walk.slice_for(row, self.len, slices.strict, random, &mut self.rows),
            };
            let length = self.rows.len() - start;
            self.work += length;
            if !found {
                self.rows.truncate(start);
                return Ok(false);
            }
            if self.recipe.slices.as_ref().is_some_and(|slices| slices.pads()) {
                self.rows.resize(start + self.len, self.rows[start + length - 1]);
            }
            if let Some(starts) = &mut self.starts {
                starts.truncate(start);
                starts.extend(self.rows[start..].iter().map(|&row| self.ring.starts_episode(row)));
            }
            if self.copy(start)? {
                self.lengths.extend(self.recipe.slices.as_ref().map(|_| length));
                return Ok(true);
            }
            if !self.patience.pauses() {
                return Ok(false);
            }
        }
    }

    /// The batch. None if some rows changed while they were being collated: the reader has then taken their
    /// slots again, this time into private copies, and may be short of units.
    pub fn finish(&mut self, random: &mut Random) -> Result<Option<Batch<'out>>> {
        let timed = self.recipe.slices.as_ref().is_some_and(|slices| slices.batch_time);
        let shape = if timed { vec![self.chosen.len(), self.len] } else { vec![self.rows.len()] };
        let (mut value, masks) = match &mut self.sink {
            Sink::Fixed(gather) => (gather.finish(&shape)?, None),
            Sink::Ragged(ragged) => match ragged
                .finish(&self.rows, |rows| Collator::new(rows, &shape, self.request.collation).run())?
            {
                Some(collated) => collated,
                None => {
                    let (chosen, masses) = (self.chosen.clone(), self.masses.clone());
                    self.clear();
                    return self.take(&chosen, &masses, random).map(|()| None);
                }
            },
        };
        let Self { ring, recipe, ref rows, ref lengths, .. } = *self;
        let relabelled = Drawn { ring, recipe, shape: &shape, rows, lengths }.relabel(&mut value, random)?;
        if let Some(slices) = &self.recipe.slices {
            let each_row = matches!(self.request.collation, Collation::Stacked | Collation::Rows);
            slices.write_flags(
                &mut value,
                &shape,
                &self.lengths,
                self.len,
                self.starts.as_deref(),
                each_row,
            )?;
        }
        let (mut generation, mut weight) = (None, None);
        let tree = ring.tree().filter(|_| matches!(self.recipe.order, Order::Prioritized));
        if tree.is_some() || self.request.generations {
            let mut generations =
                Array::integers(&shape, self.rows.iter().map(|row| ring.generation(row.ticket)))?;
            if self.recipe.slices.as_ref().is_some_and(|slices| slices.pads()) {
                // Padding belongs to no row, so a priority update for it is dropped.
                for (slice, &length) in generations.data.chunks_exact_mut(8 * self.len).zip(&self.lengths) {
                    slice[8 * length..].fill(0xFF);
                }
            }
            generation = Some(generations);
        }
        if let Some(tree) = tree {
            let (least, beta) = (tree.shaping().mass(tree.root().least()), self.request.beta as f32);
            let pads = self.recipe.slices.as_ref().is_none_or(|slices| slices.pads());
            let weights = self.masses.iter().enumerate().flat_map(|(unit, &mass)| {
                let weight = (least / mass).min(1.0).powf(beta);
                std::iter::repeat_n(weight.to_le_bytes(), if pads { self.len } else { self.lengths[unit] })
            });
            weight = Some(Array::collect(DType::F32, &shape, weights)?);
        }
        let index = Array::integers(&shape, self.rows.iter().map(|row| row.slot as u64))?;
        let claim = claim::of(ring, recipe, &self.chosen, &self.rows, &self.lengths);
        Ok(Some(Batch {
            value,
            masks,
            index,
            generation,
            weight,
            staleness: None,
            lengths: std::mem::take(&mut self.lengths),
            relabelled,
            claim,
        }))
    }
}
