//! Sampling: a request says how rows are chosen and what is made of them.

mod claim;
mod collate;
mod consume;
mod default_priority;
mod draw;
mod episode_index;
mod epoch;
mod gather;
mod goals;
mod hindsight;
mod lease;
mod places;
mod queue;
mod ragged;
mod reader;
mod relabel;
mod request;
mod selected;
mod selector;
mod slices;
mod slots;
mod steps;

use std::time::Duration;

use rand::SeedableRng;

use crate::buffer::afford;
use crate::error::{Error, NoRow, Result, refuse};
use crate::random::Random;
use crate::table::Table;
use crate::table::patience::Patience;
pub use hindsight::{Hindsight, KnownEpisodes, Relabelled, Strategy as GoalStrategy};
pub use lease::Lease;
use reader::Reader;
use request::nothing_stored;
pub use request::{Batch, Collation, Cutoff, Destination, Order, Queueing, Recipe, Request};
pub(crate) use request::{checked_slots, no_row};
pub use selected::Choice;
pub use selector::{Freshness, Grouping, Selector, Strategy, Weigh};
pub use slices::Slicing;
use steps::Walk;
pub use steps::{FrameStacks, Reach, Steps};

impl Table {
    /// Draws a batch. None if the request's epoch has ended.
    pub fn sample<'out>(&self, recipe: &Recipe, request: Request<'out>) -> Result<Option<Batch<'out>>> {
        self.require_writable()?;
        if request.size == 0 {
            refuse!("The batch size must be positive.");
        }
        let ring = self.ring()?.ok_or_else(nothing_stored)?;
        let mut random = Random::seed_from_u64(request.seed);
        queue::require_fit(ring, recipe)?;
        let mut reader = Reader::new(ring, recipe, request)?;
        if let Some(selector) = &recipe.selector {
            return selected::batch(selector, reader, &mut random).map(Some);
        }
        loop {
            match recipe.order {
                Order::Uniform if recipe.queue.is_some() => queue::fill(&mut reader)?,
                Order::Uniform => draw::fill(&mut reader, None, &mut random)?,
                Order::Prioritized => {
                    let Some(tree) = ring.tree() else { refuse!("This table keeps no priorities.") };
                    self.repair_if_due()?;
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
    pub fn read<'out>(
        &self,
        slots: &[i64],
        skip: bool,
        recipe: &Recipe,
        request: Request<'out>,
    ) -> Result<Batch<'out>> {
        let slots = checked_slots(self, slots)?;
        let ring = self.ring()?.ok_or(Error::Index(NoRow::NoneWritten))?;
        let mut random = Random::seed_from_u64(request.seed);
        let mut reader = Reader::new(ring, recipe, Request { size: slots.len(), ..request })?;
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

    /// How much of the table can start a slice of `len` rows: the hits among so many blind `probes`, or
    /// without a number the mass of all slices. Tables that are drawn from as one compare these.
    pub fn survey(&self, recipe: &Recipe, len: usize, probes: Option<usize>, seed: u64) -> Result<f64> {
        let Some(ring) = self.ring()?.filter(|ring| !ring.window().is_empty()) else { return Ok(0.0) };
        let tree = ring.tree().filter(|_| matches!(recipe.order, Order::Prioritized));
        let ring = recipe.steps.linked(ring)?;
        let walk = Walk { ring, steps: &recipe.steps, oldest: ring.window().start };
        let strict = recipe.strict() != Some(false);
        let Some(probes) = probes else {
            let weigh = |&(slot, mass): &(u32, f32)| match walk.stands_for_two(slot as usize, len, strict) {
                true => 2.0 * f64::from(mass),
                false => f64::from(mass),
            };
            return Ok(draw::weighed_starts(walk, len, recipe, tree)?.0.iter().map(weigh).sum());
        };
        afford(probes, 8)?;
        let (mut slots, mut rows, random) = (Vec::new(), Vec::new(), &mut Random::seed_from_u64(seed));
        match tree {
            Some(tree) => tree.draw(probes, random, &mut slots, &mut Vec::new()),
            None => draw::uniformly(ring, ring.window(), probes, random, &mut slots),
        }
        let hits =
            slots.into_iter().filter_map(|slot| ring.observe(slot as usize, walk.oldest)).filter(|&row| {
                rows.clear();
                walk.slice_for(row, len, strict, random, &mut rows)
            });
        Ok(hits.count() as f64)
    }

    /// Whether `sample` has something to draw now.
    pub fn can_sample(&self, recipe: &Recipe, size: usize) -> Result<bool> {
        let Some(ring) = self.ring()? else { return Ok(false) };
        queue::require_fit(ring, recipe)?;
        if recipe.queue.is_some() {
            return queue::has_rows(ring, recipe);
        }
        if let Some(selector) = &recipe.selector {
            return selected::has_batch(selector, ring, recipe, size);
        }
        let (units, len) = recipe.slices.as_ref().map_or(Ok((size, 1)), |slices| slices.shape(size))?;
        let needed = if matches!(recipe.order, Order::Epoch { drop_last: true, .. }) { units } else { 1 };
        let tree = ring.tree().filter(|_| matches!(recipe.order, Order::Prioritized));
        if (self.unread()? as usize) < needed || tree.is_some_and(|tree| tree.root().mass() == 0.0) {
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
        let probe = Recipe { order: Order::Uniform, slices: one, hindsight: None, ..recipe.clone() };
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
