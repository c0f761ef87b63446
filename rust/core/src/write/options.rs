//! What a handle's writes have in common.

use crate::row::Path;
use crate::sample::Recipe;
use crate::table::Reduction;
use crate::table::ring::Ring;

#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// Rows may carry their priority here, and may always go without.
    pub priority_key: Option<Path>,
    pub reduction: Reduction,
    /// A row without a priority gets the largest ever given, not the largest now stored.
    pub largest_ever: bool,
    /// How the rows will be drawn, and how many at a time if that is known.
    pub recipe: Recipe,
    pub batch_size: Option<usize>,
}

impl WriteOptions {
    /// The priority of `count` new rows that come without one.
    pub(super) fn default_priority(&self, ring: Ring, count: usize) -> f32 {
        match ring.tree() {
            None => 1.0,
            Some(tree) if self.largest_ever => ring.default_priority(tree, count, true),
            Some(tree) => self.recipe.default_priority(ring, tree, count, self.batch_size),
        }
    }
}
