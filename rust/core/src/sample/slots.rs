//! Slots alone, for a caller that keeps the rows' values elsewhere and lets nobody write meanwhile.

use rand::SeedableRng;

use super::draw::uniformly;
use super::request::{checked_slots, no_row};
use super::steps::{Context, Steps, Walk};
use crate::buffer::afford;
use crate::error::Result;
use crate::random::Random;
use crate::table::Table;

/// So many slots stay in the nearest cache between their draw and their widening.
const BLOCK: usize = 2048;

impl Table {
    /// Fills `into` with the slots that a uniform `sample` of single rows gives for `seed`, and looks at none of
    /// them. False, with nothing drawn, unless there are rows and every live ticket has one.
    pub fn uniform_slots(&self, seed: u64, into: &mut [i64]) -> Result<bool> {
        let is_whole = self.settled_len().is_some_and(|rows| rows > 0) && !self.consumes();
        let Some(ring) = self.ring()?.filter(|_| is_whole) else { return Ok(false) };
        let (mut random, mut slots) = (Random::seed_from_u64(seed), Vec::with_capacity(BLOCK));
        for block in into.chunks_mut(BLOCK) {
            uniformly(ring, ring.window(), block.len(), &mut random, &mut slots);
            block.iter_mut().zip(&slots).for_each(|(wide, &slot)| *wide = slot.into());
        }
        Ok(true)
    }

    /// For each of `slots`, those of its earlier frames and of its n-step window, oldest first; and the lengths of
    /// the windows. A short window is filled up with its last row.
    pub fn surroundings(&self, slots: &[i64], steps: &Steps) -> Result<[Vec<i64>; 2]> {
        let (slots, window) = (checked_slots(self, slots)?, steps.n_step.map_or(1, |(most, _)| most));
        let Some(ring) = self.ring()? else { return Ok(Default::default()) };
        let walk = Walk { ring: steps.linked(ring)?, steps, oldest: ring.window().start };
        let (mut around, mut lengths, mut context) = (Vec::new(), Vec::new(), Context::default());
        afford(slots.len(), window.saturating_add(steps.frame_stack.most_frames).saturating_mul(8))?;
        for slot in slots.into_iter().map(|slot| slot as usize) {
            if !ring.observe(slot, walk.oldest).is_some_and(|row| walk.surround(row, &mut context)) {
                return Err(no_row(slot));
            }
            let Context { rows, own, .. } = &context;
            around.extend((0..own + window).map(|at| rows[at.min(rows.len() - 1)].slot as i64));
            lengths.push((rows.len() - own) as i64);
        }
        Ok([around, lengths])
    }
}
