//! What one process keeps about a table, outside its file.

use std::sync::atomic::{AtomicUsize, Ordering::Acquire};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use once_cell::race::OnceBox;

use super::header::LANES;
use super::stamp::{Holder, Stamp};
use crate::error::Result;
use crate::memory::Mapping;
use crate::os::Locks;

/// The bytes of one segment of the arena.
pub(crate) const SEGMENT: usize = 1 << 16;

/// What belongs to this process alone.
#[derive(Default)]
pub(super) struct Local {
    pub seating: Seating,
    pub holes: Mutex<Holes>,
    pub cursors: Mutex<Vec<Cursor>>,
    /// The bytes of the blobs that it has written and expected to die young.
    pub short_lived: AtomicUsize,
    /// The slots that it has taken from each lane's epochs.
    pub claimed: [AtomicUsize; LANES],
}

/// This process's seat, and the locks behind it.
#[derive(Default)]
pub(super) struct Seating {
    pub own: OnceLock<Holder>,
    /// Lets one thread at a time look for the process's seat.
    pub searching: Mutex<()>,
    /// The lock descriptor and the seats that it holds. The kernel does not keep threads apart.
    pub held: Mutex<(Option<Locks>, Vec<usize>)>,
    pub last_repair: Mutex<Option<Instant>>,
}

/// The tickets that this process found without a row, when `hole_reports` last changed.
#[derive(Default)]
pub(super) struct Holes {
    pub hole_reports: Option<u64>,
    pub tickets: Vec<u64>,
}

/// A segment that this process holds, and where its free part starts.
pub(super) struct Cursor {
    pub segment: usize,
    pub held: Stamp,
    pub fill: usize,
    pub lasting: bool,
}

/// Mappings of the arena, each four times as long as the last. They reach past the end of the file, and old
/// ones stay until the table closes, so growth never moves memory under another thread.
#[derive(Default)]
pub(crate) struct ArenaMaps {
    pub maps: [OnceBox<Mapping>; 13],
    /// One more than the index of the longest mapping.
    pub longest: AtomicUsize,
    /// How many segments the file is known to hold.
    pub known: AtomicUsize,
}

impl ArenaMaps {
    pub fn flush(&self) -> Result<()> {
        let len = self.known.load(Acquire) * SEGMENT;
        let longest = self.maps.iter().rev().find_map(OnceBox::get).filter(|_| len > 0);
        longest.map_or(Ok(()), |map| map.flush_start(len))
    }
}
