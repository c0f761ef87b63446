//! The standard library's `fetch_update` and `try_update`: no one name serves every supported Rust.

use crate::sync::{AtomicU64, Ordering};

/// Replaces the word by what `change` makes of it, unless that is None. Returns the value that it replaced.
#[inline(always)]
pub(crate) fn update(
    word: &AtomicU64,
    store: Ordering,
    load: Ordering,
    mut change: impl FnMut(u64) -> Option<u64>,
) -> Option<u64> {
    let mut seen = word.load(load);
    loop {
        match word.compare_exchange_weak(seen, change(seen)?, store, load) {
            Ok(_) => return Some(seen),
            Err(now) => seen = now,
        }
    }
}
