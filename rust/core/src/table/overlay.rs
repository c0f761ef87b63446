//! The links of a table whose slots have no words for them, in one process's own memory.

use std::sync::Mutex;
use std::sync::atomic::Ordering::*;
use std::time::Instant;

use once_cell::race::OnceBox;

use super::inference::Inference;
use super::schema::Episodes;
use crate::error::{During, Result};
use crate::memory::Mapping;
use crate::os;

/// One for each choice of keys that this process has linked the rows by.
#[derive(Default)]
pub(crate) struct Overlays(OnceBox<Overlay>);

pub(crate) struct Overlay {
    keys: Episodes,
    /// For each slot: a `next` word; then one more than its row's generation, over its distance back. A slot
    /// takes memory once it is used.
    words: Mapping,
    /// Only its holder changes the words.
    pub(super) progress: Mutex<Progress>,
    others: Overlays,
}

/// How far the rows have been read.
#[derive(Default)]
pub(super) struct Progress {
    /// The table's origin at the last look.
    pub origin: Option<u64>,
    pub next: u64,
    /// The table's head, and the time, when a ticket before it was first found to be in flight.
    pub stalled: Option<(u64, Instant)>,
    pub inference: Inference,
}

impl Overlays {
    pub(super) fn by(&self, keys: &Episodes, capacity: usize) -> Result<&Overlay> {
        let first = self.0.get_or_try_init(|| {
            let action = || "Cannot make room for the links between the rows".to_string();
            let file = os::memory_file().during(action)?;
            os::grow(&file, 0, 16 * capacity as u64, false).during(action)?;
            let (words, progress, others) =
                (Mapping::new(&file, 0, 16 * capacity, true)?, Mutex::default(), Self::default());
            Result::Ok(Box::new(Overlay { keys: keys.clone(), words, progress, others }))
        })?;
        let Episodes { id_keys, end_keys, init_key, .. } = &first.keys;
        match (id_keys, end_keys, init_key) == (&keys.id_keys, &keys.end_keys, &keys.init_key) {
            true => Ok(first),
            false => first.others.by(keys, capacity),
        }
    }
}

impl Overlay {
    /// The `next` word and the distance back, if they are those of this generation's row.
    #[inline]
    pub(super) fn get(&self, slot: usize, generation: u64) -> Option<(u64, u32)> {
        let tagged = self.words.word(16 * slot + 8).load(Acquire);
        ((tagged >> 32) as u32 == (generation + 1) as u32)
            .then(|| (self.words.word(16 * slot).load(Acquire), tagged as u32))
    }

    pub(super) fn set(&self, slot: usize, generation: u64, next: u64, back: u32) {
        self.words.word(16 * slot).store(next, Release);
        self.words.word(16 * slot + 8).store((generation + 1) << 32 | u64::from(back), Release);
    }
}
