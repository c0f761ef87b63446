//! What one process keeps about a table, outside its file.

use std::collections::HashMap;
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

/// Bytes in the arena. A slot without a blob has position zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Blob {
    pub position: u64,
    pub len: u32,
    pub hash: u32,
}

impl Blob {
    /// Its second word in a slot.
    pub fn sizes(self) -> u64 {
        u64::from(self.hash) << 32 | u64::from(self.len)
    }
}

/// What belongs to this process alone.
#[derive(Default)]
pub(super) struct Local {
    pub seating: Seating,
    pub holes: Mutex<Holes>,
    pub cursors: Mutex<Vec<Cursor>>,
    /// The bytes of the blobs that it has written and expected to die young.
    pub short_lived: AtomicUsize,
    /// One for each write of compressed values that it has had under way at once.
    pub recent: Mutex<Vec<Recent>>,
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

/// The segments of a blob, each with its birth, by which a later write knows whether the blob is still there.
#[derive(Default)]
pub(crate) struct Pin(pub(super) Vec<(usize, u64)>);

/// A compressed value, and where it was stored.
#[derive(Default)]
pub(super) struct Remembered {
    pub bytes: Vec<u8>,
    pub blob: Blob,
    pub pin: Pin,
}

/// What the next value of one entry in one stream is compared with.
#[derive(Default)]
pub(super) struct Likeness {
    pub key: Remembered,
    /// The last value that was stored as a difference.
    pub last: Remembered,
    /// The values stored since the key frame, itself included, and the bytes that they took.
    pub run: usize,
    pub run_bytes: usize,
    /// The clock when it was last used.
    pub used: usize,
}

/// What one write of compressed values leaves to the next.
#[derive(Default)]
pub(super) struct Recent {
    pub cursor: Option<Cursor>,
    pub streams: HashMap<(u64, usize), Likeness>,
    /// The memory that those take.
    pub bytes: usize,
    /// How many values it has seen, and how many it had when it last forgot the idle streams.
    pub clock: usize,
    pub pruned: usize,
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
