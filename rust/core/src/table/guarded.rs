//! Words that carry their own check byte.

use crate::sync::{AtomicU64, Ordering::*};

pub(crate) const MAX_TICKET: u64 = 1 << 52;

/// 56 bits above a check byte, so that a changed byte shows. Order is kept, so `fetch_max` works.
pub(crate) fn guard(value: u64) -> u64 {
    value << 8 | u64::from((value << 8).to_le_bytes().iter().fold(0, |check, byte| check ^ byte))
}

pub(crate) fn is_guarded(word: u64) -> bool {
    guard(word >> 8) == word
}

/// A guarded number that only rises.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Rising(AtomicU64);

impl Rising {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire) >> 8
    }

    pub fn raise(&self, ticket: u64) {
        self.0.fetch_max(guard(ticket), SeqCst);
    }

    pub fn is_sound(&self) -> bool {
        is_guarded(self.0.load(Relaxed)) && self.get() < MAX_TICKET
    }
}
