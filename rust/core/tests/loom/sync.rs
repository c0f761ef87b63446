//! Loom's atomics, made to show it every race.
//!
//! Loom remembers only the last access to a word, so a thread that loads and then stores hides an earlier
//! thread's load, and schedules go untried. So each access first stores to a second word, which nobody reads.
//! That orders no memory, but loom tries any two such stores both ways round.

use loom::sync::atomic;
pub use loom::sync::atomic::{Ordering, fence};

#[derive(Default)]
pub struct AtomicU64 {
    word: atomic::AtomicU64,
    accessed: atomic::AtomicU64,
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        impl AtomicU64 {
            $(pub fn $name(&self, $($argument: $type),*) -> $result {
                self.accessed.store(0, Ordering::Relaxed);
                self.word.$name($($argument),*)
            })*
        }
    };
}

forward! {
    load(order: Ordering) -> u64;
    store(value: u64, order: Ordering) -> ();
    swap(value: u64, order: Ordering) -> u64;
    fetch_add(value: u64, order: Ordering) -> u64;
    fetch_sub(value: u64, order: Ordering) -> u64;
    fetch_max(value: u64, order: Ordering) -> u64;
    compare_exchange(old: u64, new: u64, store: Ordering, load: Ordering) -> Result<u64, u64>;
    compare_exchange_weak(old: u64, new: u64, store: Ordering, load: Ordering) -> Result<u64, u64>;
}
