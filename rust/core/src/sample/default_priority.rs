//! The priority of rows that are written without one.
//!
//! It is the greatest among the rows that can be drawn. The newest steps of a stream cannot, so nobody can
//! correct their priority: if new rows inherited from them, one outlier would be handed on for ever.

use super::request::Recipe;
use super::steps::Walk;
use crate::table::ring::{Ring, Ticket};
use crate::table::tree::Tree;

/// The rows that a search may look at beyond those of the write, and those that stand in if it gives up.
const LOOKS: usize = 64;

impl Recipe {
    /// The priority for `count` new rows: the greatest among the drawable rows that will still be there
    /// afterwards. `size` is the batch size, if it is known.
    pub(crate) fn default_priority(&self, ring: Ring, tree: Tree, count: usize, size: Option<usize>) -> f32 {
        let (bound, window) = (ring.default_priority(tree, count, false), ring.window());
        let staying = window.start.max((window.end + count as u64).saturating_sub(ring.capacity))..window.end;
        if (self.slices.is_none() && self.steps.is_plain()) || staying.is_empty() {
            return bound;
        }
        // Rows that do not decide their links can still be written.
        let Some(ring) = self.steps.linked(ring).ok().filter(Ring::has_links) else { return bound };
        let len = self
            .slices
            .as_ref()
            .map_or(1, |slices| slices.slice_len.or_else(|| Some(slices.shape(size?).ok()?.1)).unwrap_or(2));
        let (walk, mut rows) = (Walk { ring, steps: &self.steps, oldest: window.start }, Vec::new());
        let mut is_drawable = |slot: usize| {
            rows.clear();
            let row = ring.observe(slot, staying.start);
            row.is_some_and(|row| walk.slice(row, len, self.strict() != Some(false), &mut rows))
        };
        let found = tree.greatest_where(bound, LOOKS + 2 * count, &mut is_drawable).unwrap_or_else(|found| {
            let spread = staying.clone().step_by(staying.clone().count().div_ceil(LOOKS));
            let slots = spread.map(|ticket| ring.slot_of(Ticket(ticket))).filter(|&slot| is_drawable(slot));
            slots.filter_map(|slot| tree.load(slot).priority()).fold(found, f32::max)
        });
        if found > 0.0 && found.is_finite() { found } else { bound }
    }
}
