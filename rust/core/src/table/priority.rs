//! Priorities: which row has which, and how they change.

use std::sync::atomic::Ordering::*;

use serde::Serialize;

use super::file::Table;
use super::ring::{Ring, Ticket};
use super::schema::Reduction;
use super::tree::{Leaf, MAX_MASS, Shaping, Tree};
use crate::buffer::afford;
use crate::error::{Error, NoRow, Result, refuse};
use crate::update::update;

/// Whether this can be a priority, an alpha or an eps.
pub(super) fn is_allowed(value: f64) -> bool {
    (0.0..=f64::from(f32::MAX)).contains(&value)
}

impl Reduction {
    /// One priority for each of `rows` rows, from as many values for each or from one for all.
    pub(crate) fn apply(self, mut values: Vec<f64>, rows: usize) -> Result<Vec<f32>> {
        if let Some(bad) = values.iter().find(|&&value| !is_allowed(value)) {
            refuse!("A priority must be finite and not negative, but got {bad}. Nothing was changed.");
        }
        if values.len() == rows {
            return Ok(values.into_iter().map(|value| value.abs() as f32).collect());
        }
        if let [only] = values[..] {
            return Ok(vec![only.abs() as f32; rows]);
        }
        if values.is_empty() || !values.len().is_multiple_of(rows) {
            refuse!("Got {} priorities for {rows} rows. Nothing was changed.", values.len());
        }
        let each = values.len() / rows;
        Ok(values.chunks_exact_mut(each).map(|row| self.of(row).abs() as f32).collect())
    }

    /// There must be a value.
    pub(crate) fn of(self, values: &mut [f64]) -> f64 {
        values.sort_unstable_by(f64::total_cmp);
        match self {
            Self::Max => values[values.len() - 1],
            Self::Min => values[0],
            Self::Mean => values.iter().sum::<f64>() / values.len() as f64,
            Self::Median => values[(values.len() - 1) / 2],
            Self::Sum => values.iter().sum(),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Priorities {
    pub alpha: f64,
    pub eps: f64,
    /// The sum of `(p + eps) ** alpha` over the stored rows.
    pub mass: f64,
    /// The least priority that can be drawn and the greatest. None in a table with nothing to draw.
    pub min: Option<f64>,
    pub max: Option<f64>,
}

impl Shaping {
    /// Refuses priorities whose sums could overflow, and returns the greatest.
    pub fn admit(self, priorities: &[f32]) -> Result<f32> {
        let greatest = priorities.iter().copied().fold(0.0, f32::max);
        if !greatest.is_finite() || self.mass(greatest) >= MAX_MASS {
            refuse!(
                "The priority {greatest:e} is too large: (p + eps) ** alpha must be under {MAX_MASS:e}. Nothing was changed."
            );
        }
        Ok(greatest)
    }
}

impl Ring<'_> {
    /// The priority for `count` new rows that come without one: the largest among the rows that will still be
    /// there afterwards, or with `ever` the largest ever given.
    pub fn default_priority(&self, tree: Tree, count: usize, ever: bool) -> f32 {
        let window = self.window();
        let oldest = window.start.max((window.end + count as u64).saturating_sub(self.capacity));
        let greatest = if ever {
            f32::from_bits(self.header.largest.load(Relaxed) as u32)
        } else if oldest == window.start {
            tree.root().greatest()
        } else {
            let (first, capacity) = (self.slot_of(Ticket(oldest)), self.capacity as usize);
            let end = first + window.end.saturating_sub(oldest) as usize;
            tree.greatest(first..end.min(capacity)).max(tree.greatest(0..end.saturating_sub(capacity)))
        };
        if greatest > 0.0 && greatest.is_finite() { greatest } else { 1.0 }
    }

    pub fn note_priority(&self, priority: f32) {
        if u64::from(priority.to_bits()) > self.header.largest.load(Relaxed) {
            self.header.largest.fetch_max(priority.to_bits().into(), Relaxed);
        }
    }
}

impl Table {
    /// One priority for each of `rows` rows, unless an update would refuse them.
    pub fn check_priorities(&self, values: Vec<f64>, rows: usize, reduction: Reduction) -> Result<Vec<f32>> {
        afford(rows, 4)?;
        let priorities = if rows == 0 { Vec::new() } else { reduction.apply(values, rows)? };
        Shaping::of(self.header()).admit(&priorities).map(|_| priorities)
    }

    /// Starts keeping priorities, or changes how they become probabilities. Rows without one get 1.
    pub fn prioritize(&self, alpha: f64, eps: f64) -> Result<()> {
        for (name, value) in [("alpha", alpha), ("eps", eps)] {
            if !is_allowed(value) {
                refuse!("{name} must be finite and not negative, but got {value}.");
            }
        }
        self.require_writable()?;
        if let Some(greatest) = self.priorities()?.and_then(|known| known.max) {
            Shaping { alpha: alpha as f32, eps: eps as f32 }.admit(&[greatest as f32])?;
        }
        // An empty table needs no seat, which would keep `restore` in another process from running.
        let flag = || self.ring()?.map(|_| Ok(self.busy(self.holder()?, 0))).transpose();
        let early: Option<_> = flag()?;
        let header = self.header();
        header.alpha.store(alpha.to_bits(), SeqCst);
        fail_point!("prioritize.alpha_set");
        header.eps.store(eps.to_bits(), SeqCst);
        header.prioritized.store(1, SeqCst);
        fail_point!("prioritize.announced");
        let _busy = if early.is_some() { early } else { flag()? };
        if let Some(ring) = self.ring()? {
            // Makes passes that read the old exponent look again.
            header.passes.fetch_add(1, AcqRel);
            ring.rebuild_priorities(ring.touched());
        }
        Ok(())
    }

    /// None if the table keeps no priorities.
    pub fn priorities(&self) -> Result<Option<Priorities>> {
        let header = self.header();
        if header.prioritized.load(Acquire) == 0 {
            return Ok(None);
        }
        self.repair()?;
        let root = self
            .ring()?
            .and_then(|ring| ring.tree())
            .map(|tree| tree.root())
            .filter(|root| root.mass() > 0.0);
        Ok(Some(Priorities {
            alpha: f64::from_bits(header.alpha.load(Relaxed)),
            eps: f64::from_bits(header.eps.load(Relaxed)),
            mass: root.as_ref().map_or(0.0, |root| root.mass().into()),
            min: root.as_ref().map(|root| root.least().into()),
            max: root.as_ref().map(|root| root.greatest().into()),
        }))
    }

    /// The priority of each used slot, NaN where it has none.
    pub fn all_priorities(&self) -> Result<Vec<f32>> {
        let Some((ring, tree)) = self.ring()?.and_then(|ring| Some((ring, ring.tree()?))) else {
            return Ok(Vec::new());
        };
        afford(ring.used(), 4)?;
        Ok((0..ring.used()).map(|slot| tree.load(slot).priority().unwrap_or(f32::NAN)).collect())
    }

    /// Sets priorities. With `generations`, an update for a row that has gone is dropped; `i64::MIN` stands
    /// for whichever row is there. The last value for a slot wins.
    pub fn update_priorities(
        &self,
        slots: &[i64],
        generations: Option<&[i64]>,
        values: Vec<f64>,
        reduction: Reduction,
    ) -> Result<()> {
        if generations.is_some_and(|generations| generations.len() != slots.len()) {
            refuse!("There must be one generation for each of the {} indices.", slots.len());
        }
        if slots.is_empty() {
            return Ok(());
        }
        afford(slots.len(), 32)?;
        let priorities = reduction.apply(values, slots.len())?;
        // A batch from before the table was emptied is stale, not wrong.
        let limit = if generations.is_some() { self.capacity() as usize } else { self.used()? };
        if let Some(bad) = slots.iter().find(|&&slot| !(0..limit as i64).contains(&slot)) {
            return Err(Error::Index(NoRow::PriorityOutside { index: *bad, slots: limit }));
        }
        let Some((ring, tree)) = self.ring()?.and_then(|ring| Some((ring, ring.tree()?))) else {
            return Ok(());
        };
        slots.iter().for_each(|&slot| tree.prefetch(slot as usize));
        tree.shaping().admit(&priorities)?;
        let _busy = self.busy(self.holder()?, 0);
        let (mut changed, mut greatest) = (Vec::with_capacity(slots.len()), 0f32);
        for (position, (&slot, &priority)) in slots.iter().zip(&priorities).enumerate() {
            let change = |word| {
                let given = generations.map(|all| all[position]).filter(|&given| given != i64::MIN);
                let generation = given.map_or(Leaf(word).generation(), |given| given as u64);
                Leaf(word).belongs_to(generation).then(|| Leaf::new(generation, priority).0)
            };
            if update(tree.leaf(slot as usize), AcqRel, Relaxed, change).is_some() {
                fail_point!("priority.leaf_set");
                changed.push(slot as u32);
                greatest = greatest.max(priority);
            }
        }
        ring.note_priority(greatest);
        fail_point!("priority.all_set");
        tree.refresh(&changed);
        Ok(())
    }
}
