//! The word that guards a slot or an arena segment: a sequence lock that nobody waits on.

use crate::sync::{AtomicU64, Ordering::*, fence};

pub const SEATS: usize = 2048;
const INCARNATIONS: u64 = 1 << 18;

const EMPTY: u32 = 0;
const HELD: u32 = 1;
/// Differs from the other states in every byte, so that one changed byte cannot pass for one of them.
const READY: u32 = 0xFFFF_FFFE;

/// One process's stay in one seat. The incarnation keeps a seat's next holder from inheriting the last one's stamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub seat: usize,
    incarnation: u32,
}

impl Holder {
    pub fn new(seat: usize, incarnation: u64) -> Self {
        Self { seat, incarnation: (incarnation % INCARNATIONS) as u32 }
    }
}

/// A version in the high half, which every `take` and `free` advances, and a state in the low half. A
/// reader that sees the same stamp twice knows that no write came between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    /// Acquire: whoever sees a ready stamp sees the bytes that were published with it.
    #[inline(always)]
    pub fn load(word: &AtomicU64) -> Self {
        Self(word.load(Acquire))
    }

    #[inline(always)]
    pub fn is_ready(self) -> bool {
        self.0 as u32 == READY
    }

    pub fn is_empty(self) -> bool {
        self.0 as u32 == EMPTY
    }

    #[inline(always)]
    pub fn holder(self) -> Option<Holder> {
        let state = self.0 as u32;
        let holder = Holder { seat: (state >> 2 & 0xFFF) as usize, incarnation: state >> 14 };
        (state & 3 == HELD && holder.seat < SEATS).then_some(holder)
    }

    fn with(self, state: u32, step: u64) -> Self {
        Self((self.0 >> 32).wrapping_add(step) << 32 | u64::from(state))
    }

    fn replace(self, word: &AtomicU64, state: u32) -> Option<Self> {
        let next = self.with(state, 1);
        word.compare_exchange(self.0, next.0, AcqRel, Relaxed).ok().map(|_| next)
    }

    /// Takes the word for `holder` if it still has this stamp, and returns the held stamp.
    #[inline(always)]
    pub fn take(self, word: &AtomicU64, holder: Holder) -> Option<Self> {
        let held = self.replace(word, holder.incarnation << 14 | (holder.seat as u32) << 2 | HELD)?;
        // A reader that sees any byte written after this fence also sees that the stamp has moved.
        fence(Release);
        Some(held)
    }

    /// Ends a hold. Release: the bytes come before the stamp that vouches for them.
    #[inline(always)]
    pub fn publish(self, word: &AtomicU64) {
        word.store(self.with(READY, 0).0, Release);
    }

    /// Empties the word if it still has this stamp.
    pub fn free(self, word: &AtomicU64) -> bool {
        self.replace(word, EMPTY).is_some()
    }

    /// Makes the word ready, without a hold, if it still has this stamp.
    pub fn settle(self, word: &AtomicU64) -> bool {
        self.replace(word, READY).is_some()
    }

    /// Call it after copying and before `is_current`. It pairs with the fence in `take`.
    #[inline(always)]
    pub fn end_reads() {
        fence(Acquire);
    }

    #[inline(always)]
    pub fn is_current(self, word: &AtomicU64) -> bool {
        word.load(Relaxed) == self.0
    }
}
