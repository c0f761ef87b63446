//! Waiting a little for a slot that is being written.

use std::time::{Duration, Instant};

use super::ring::Ring;
use super::stamp::Stamp;

/// A short, bounded wait for slots that are being written. It is one allowance for a whole call.
pub(crate) struct Patience(Duration);

impl Patience {
    pub fn new(allowance: Duration) -> Self {
        Self(allowance)
    }

    /// Lets another thread run, unless the allowance is spent.
    pub fn pauses(&mut self) -> bool {
        let left = !self.0.is_zero();
        if left {
            let start = Instant::now();
            std::thread::yield_now();
            self.0 = self.0.saturating_sub(start.elapsed().max(Duration::from_micros(2)));
        }
        left
    }

    /// Whether to look at `slot` again, which had no row a moment ago.
    pub fn waits_for(&mut self, ring: Ring, slot: usize) -> bool {
        if self.0.is_zero() {
            return false;
        }
        let window = ring.window();
        let coming = match Stamp::load(ring.stamp(slot)).holder() {
            Some(holder) => ring.table.is_alive(holder),
            // Its new ticket may have been claimed by a writer that has not reached it yet.
            None => {
                ring.observe(slot, window.start).is_some()
                    || ring.table.repair().is_ok_and(|busy| busy.is_some())
            }
        };
        coming && self.pauses()
    }
}
