//! The state of each lane's epoch, which its samplers share across processes.
//!
//! An epoch's id is a 24-bit key, which alone decides the order, under an 8-bit serial number.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use super::file::Table;
use super::header::{Epoch, Lane};
use super::ring::{Ring, Ticket};
use crate::error::Result;

pub(crate) const KEY: u32 = 0xFF_FFFF;

/// An epoch's id, and a number that belongs to that epoch.
#[derive(Clone, Copy, PartialEq)]
struct Tagged(u32, u32);

impl Tagged {
    fn load(word: &AtomicU64) -> Self {
        let word = word.load(SeqCst);
        Self((word >> 32) as u32, word as u32)
    }

    fn bits(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.1)
    }

    fn replace(self, word: &AtomicU64, new: Self) -> bool {
        word.compare_exchange(self.bits(), new.bits(), SeqCst, SeqCst).is_ok()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub id: u32,
    pub size: usize,
    /// Slots not yet handed out.
    pub left: usize,
}

impl Epoch {
    /// The cursor word and the epoch. In this order, the cursor is never of a later epoch.
    fn state(&self) -> (Tagged, Progress) {
        let (cursor, Tagged(id, size)) = (Tagged::load(&self.cursor), Tagged::load(&self.size));
        let done = if cursor.0 == id { cursor.1 } else { 0 };
        (cursor, Progress { id, size: size as usize, left: size.saturating_sub(done) as usize })
    }

    pub fn progress(&self) -> Progress {
        self.state().1
    }

    /// Starts an epoch over the slots filled now, unless somebody has already replaced `ended`.
    pub fn begin(&self, ring: Ring, ended: Progress, key: u32) {
        let window = ring.window();
        let mut id = (ended.id | KEY).wrapping_add(1) | key & KEY;
        while [&self.cursor, &self.base].iter().any(|word| Tagged::load(word).0 == id) {
            id = id.wrapping_add(KEY + 1);
        }
        Tagged(ended.id, ended.size as u32)
            .replace(&self.size, Tagged(id, (window.end - window.start) as u32));
    }

    /// The epoch's first slot, which whoever asks first fixes. None if the epoch has been replaced.
    pub fn base(&self, ring: Ring, id: u32) -> Option<usize> {
        loop {
            let base = Tagged::load(&self.base);
            if base.0 == id {
                return Some(base.1 as usize);
            }
            if Tagged::load(&self.size).0 != id {
                return None;
            }
            let window = ring.window();
            let full = window.end - window.start == ring.capacity;
            base.replace(
                &self.base,
                Tagged(id, if full { 0 } else { ring.slot_of(Ticket(window.start)) as u32 }),
            );
        }
    }

    /// Hands out up to `count` positions of epoch `id`. None once it has ended.
    pub fn claim(&self, id: u32, count: usize) -> Option<std::ops::Range<usize>> {
        loop {
            let (cursor, now) = self.state();
            if now.id != id || now.left == 0 {
                return None;
            }
            let start = now.size - now.left;
            let end = start + count.min(now.left);
            if cursor.replace(&self.cursor, Tagged(id, end as u32)) {
                return Some(start..end);
            }
        }
    }

    /// Ends the current epoch.
    pub fn abandon(&self) {
        self.claim(self.state().1.id, usize::MAX);
    }

    /// Replaces the current epoch by none.
    pub fn reset(&self) {
        self.size.store(Tagged((self.state().1.id | KEY).wrapping_add(1), 0).bits(), SeqCst);
    }

    pub fn copy_from(&self, other: &Self) {
        let (cursor, saved) = other.state();
        if saved.size > 0 {
            self.cursor.store(cursor.bits(), SeqCst);
            self.base.store(other.base.load(SeqCst), SeqCst);
            self.size.store(Tagged(saved.id, saved.size as u32).bits(), SeqCst);
        }
    }
}

impl Table {
    pub(crate) fn epoch(&self, lane: Lane) -> &Epoch {
        &self.header().epochs[lane.index()]
    }

    /// How many slots this process has taken from the lane's epochs.
    pub(crate) fn claimed(&self, lane: Lane) -> &AtomicUsize {
        &self.local.get().claimed[lane.index()]
    }

    pub fn progress(&self, lane: Lane) -> Progress {
        self.epoch(lane).progress()
    }

    /// Where a lane's epoch stands, for `rewind`: its id, the slots left, and those this process has taken.
    pub fn bookmark(&self, lane: Lane) -> (u32, usize, usize) {
        let progress = self.progress(lane);
        (progress.id, progress.left, self.claimed(lane).load(SeqCst))
    }

    /// Gives back the slots taken since a `bookmark`, unless another process has taken some too.
    pub fn rewind(&self, lane: Lane, (id, left, claimed): (u32, usize, usize)) -> Result<()> {
        self.require_writable()?;
        let ours = self.claimed(lane).load(SeqCst).wrapping_sub(claimed);
        let lane = self.epoch(lane);
        let (cursor, now) = lane.state();
        if now.id == id && left <= now.size && left.checked_sub(now.left) == Some(ours) {
            cursor.replace(&lane.cursor, Tagged(id, (now.size - left) as u32));
        }
        Ok(())
    }
}
