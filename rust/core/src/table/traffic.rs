//! The counts that rate limits go by. The rule and the waiting are the caller's.

use std::sync::atomic::Ordering::Relaxed;

use super::file::Table;
use crate::error::Result;
use crate::update::update;

impl Table {
    /// Says that a sampler cannot catch up until more rows come. It holds only until the next write, so a
    /// sampler that dies leaves nothing to undo.
    pub fn starve(&self) -> Result<()> {
        self.require_writable().map(|()| self.header().starved.store(self.written().wrapping_add(1), Relaxed))
    }

    pub fn is_starved(&self) -> bool {
        self.header().starved.load(Relaxed) == self.written().wrapping_add(1)
    }

    /// Adds to the rows sampled, unless that makes more than `most`.
    pub fn count_sampled(&self, rows: i64, most: f64) -> Result<bool> {
        self.require_writable()?;
        let within =
            |sampled: u64| Some(sampled.saturating_add_signed(rows)).filter(|&sum| sum as f64 <= most);
        Ok(update(&self.header().sampled, Relaxed, Relaxed, within).is_some())
    }

    /// Counts new rows that were put in the place of stored ones.
    pub fn count_written(&self, rows: u64) -> Result<()> {
        self.require_writable().map(|()| _ = self.header().written.fetch_add(rows, Relaxed))
    }
}
