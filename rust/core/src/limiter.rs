//! Rate limiters: whether a writer or a sampler may go on. The waiting is the caller's.

use std::sync::atomic::Ordering::Relaxed;

use crate::error::Result;
use crate::table::Table;
use crate::update::update;

/// Keeps `samples_per_insert * (written - min_size) - sampled` within `slack` of zero.
#[derive(Clone, Copy, Debug)]
pub struct RateLimiter {
    pub samples_per_insert: f64,
    pub min_size: u64,
    pub slack: f64,
}

impl RateLimiter {
    fn lead(&self, table: &Table) -> f64 {
        self.samples_per_insert * (table.written() as f64 - self.min_size as f64) - table.sampled() as f64
    }

    pub fn may_write(&self, table: &Table) -> Result<bool> {
        let starved = table.header().starved.load(Relaxed) == table.written().wrapping_add(1);
        Ok(self.lead(table) <= self.slack || starved || table.len()? < self.min_size.max(1))
    }

    pub fn may_sample(&self, table: &Table) -> Result<bool> {
        Ok(self.lead(table) >= -self.slack && table.len()? >= self.min_size)
    }
}

impl Table {
    /// Says that a sampler cannot catch up until more rows come, which lets writers past the limiter. It holds
    /// only until the next write, so a sampler that dies leaves nothing to undo.
    pub fn starve(&self) -> Result<()> {
        self.require_writable().map(|()| self.header().starved.store(self.written().wrapping_add(1), Relaxed))
    }

    /// Counts `rows` as sampled, unless that makes more than `samples_per_insert` for each row written.
    pub fn reserve_samples(&self, rows: u64, samples_per_insert: f64) -> Result<bool> {
        self.require_writable()?;
        let within = |sampled: u64| {
            sampled
                .checked_add(rows)
                .filter(|&total| total as f64 <= samples_per_insert * self.written() as f64)
        };
        Ok(update(&self.header().sampled, Relaxed, Relaxed, within).is_some())
    }
}
