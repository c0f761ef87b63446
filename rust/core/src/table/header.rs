//! The start of a table's file: the words that exist before the first row. docs/format.md lists them.

use std::sync::atomic::{AtomicU32, AtomicU64};

use xxhash_rust::xxh3::xxh3_64;

use super::guarded::Rising;
use super::stamp::SEATS;
use crate::error::{Error, Result};
use crate::memory::Shared;

pub const FORMAT_VERSION: u32 = 2;
pub const MAX_CAPACITY: u64 = 1 << 31;
pub const LANES: usize = 16;
/// How many changes to stored rows the header remembers.
pub(crate) const CHANGES: usize = 256;
const MAGIC: [u8; 8] = *b"RLRSTABL";
const CHECKSUMS: u32 = 1;
const ON_DISK: u32 = 2;

/// The first 32 bytes, which never change.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub version: u32,
    pub capacity: u64,
    /// Rows carry checksums.
    pub checksums: bool,
    /// The file is on a disk, where room must be reserved before it is touched.
    pub on_disk: bool,
}

impl Identity {
    pub const LEN: usize = 32;

    /// That of a new table.
    pub fn new(capacity: u64, checksums: bool, on_disk: bool) -> Self {
        Self { version: FORMAT_VERSION, capacity, checksums, on_disk }
    }

    pub fn encode(self) -> Vec<u8> {
        let flags = (u32::from(self.checksums) * CHECKSUMS) | (u32::from(self.on_disk) * ON_DISK);
        let mut bytes =
            [&MAGIC[..], &self.version.to_le_bytes(), &flags.to_le_bytes(), &self.capacity.to_le_bytes()]
                .concat();
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        bytes
    }

    /// `bytes` is as much of the first `LEN` bytes as the file has.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
            return Err(Error::Damaged("This file is not an rlrs table.".into()));
        }
        let ([_, versions, capacity, checksum], []) = bytes.as_chunks::<8>() else {
            return Err(Error::damaged(format!("the file is truncated to {} bytes", bytes.len())));
        };
        let [versions, capacity, checksum] =
            [versions, capacity, checksum].map(|word| u64::from_le_bytes(*word));
        let (version, flags) = (versions as u32, (versions >> 32) as u32);
        // Before the checksum, which a later version may compute otherwise.
        if version > FORMAT_VERSION {
            return Err(Error::newer(format!(
                "it has format version {version}, and this one reads up to version {FORMAT_VERSION}"
            )));
        }
        if xxh3_64(&bytes[..Self::LEN - 8]) != checksum {
            return Err(Error::damaged("its header fails its checksum"));
        }
        if flags & !(CHECKSUMS | ON_DISK) != 0 {
            return Err(Error::newer(format!("its header has the flags {flags:#x}")));
        }
        if version == 0 || !(1..=MAX_CAPACITY).contains(&capacity) {
            return Err(Error::damaged(format!(
                "its header gives version {version} and capacity {capacity}"
            )));
        }
        Ok(Self { version, capacity, checksums: flags & CHECKSUMS != 0, on_disk: flags & ON_DISK != 0 })
    }
}

/// Words that change together share a cache line, and no other does.
#[repr(C)]
pub(crate) struct Header {
    _identity: [AtomicU64; 4],
    /// The boot in which the file was last known to be consistent.
    pub boot: AtomicU64,
    /// Where the description is; see `document`.
    pub document: AtomicU64,
    /// Nonzero once any row has held a pickle.
    pub pickled: AtomicU64,
    /// Rows that recovery from a power loss has dropped.
    pub dropped: AtomicU64,

    /// The ticket at which the table was last emptied: a multiple of the capacity.
    pub origin: Rising,
    /// Tickets below it were evicted to keep the byte budget.
    pub evicted: Rising,
    /// Every ticket from here to the head has a row, or belongs to a write in flight.
    pub holes_until: Rising,
    /// Advances whenever a ticket may have lost its row.
    pub hole_reports: AtomicU64,
    pub seats_used: AtomicU64,
    /// Nonzero once the table keeps priorities. `alpha` and `eps` are the bits of an `f64`.
    pub prioritized: AtomicU64,
    pub alpha: AtomicU64,
    pub eps: AtomicU64,

    /// The next ticket, unless `origin` is higher. A row's slot is its ticket modulo the capacity.
    pub head: AtomicU64,
    pub written: AtomicU64,
    /// The bytes of all rows ever written to a table with a budget.
    pub bytes: AtomicU64,
    /// The environments of `[envs, time]` batches, and the steps written of each; see `grid`.
    pub envs: AtomicU64,
    pub steps: AtomicU64,
    _writers: [AtomicU64; 3],

    pub sampled: AtomicU64,
    /// One more than `written` when a sampler last found no batch; see `traffic`.
    pub starved: AtomicU64,
    _samplers: [AtomicU64; 6],

    /// Counts passes over the priority tree; see `refresh`.
    pub passes: AtomicU64,
    /// The bits of the largest `f32` priority ever given.
    pub largest: AtomicU64,
    _tree: [AtomicU64; 6],

    pub segments: AtomicU64,
    /// Where the search for a free segment goes on.
    pub search_from: AtomicU64,
    /// The most slots that have been in use. Those in use now may not be counted yet.
    pub slots_touched: AtomicU64,
    /// In a checkpoint whose rows have moved up to slot zero: the capacity of their table, and how many tickets
    /// after its origin they started there.
    pub home_capacity: Rising,
    pub home_first: Rising,
    _arena: [AtomicU64; 3],

    pub consumers: Consumers,

    _compression: [AtomicU64; 8],

    _links: [AtomicU64; 8],

    /// The entries whose changes are logged, and how many have been; see `follow`.
    pub watched: AtomicU64,
    pub changes: AtomicU64,
    /// In a ranked table, one more than any ticket that a row has had; see `write::ranked`.
    pub highest: Rising,
    /// Advances when a stored row's rank may have fallen.
    pub reranked: AtomicU64,
    _reserved: [AtomicU64; 172],
    /// One more than the number of a change in the high half, and its slot in the low half.
    pub changed: [AtomicU64; CHANGES],

    pub epochs: [Epoch; LANES],
    pub seats: [Seat; SEATS],
}

/// The words of a table that consumes its rows; see `stock`.
#[repr(C)]
pub(crate) struct Consumers {
    /// Counts passes over the tree of unread rows.
    pub passes: AtomicU64,
    _tree: [AtomicU64; 7],
    /// The slots that a writer of a queue is waiting for. Each write clears it.
    pub wanted: AtomicU64,
    /// Rows written to a grouped queue.
    pub arrivals: AtomicU64,
    /// Where slots are reused and none is free: the next to overwrite.
    pub cursor: AtomicU64,
    /// Rows that a queue has passed over as stale, and those that it could never have given.
    pub stale: AtomicU64,
    pub dropped: AtomicU64,
    _reserved: [AtomicU64; 3],
}

/// Which of a table's epochs a sampler without replacement draws from. It is always below [`LANES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lane(usize);

impl From<usize> for Lane {
    fn from(number: usize) -> Self {
        Self(number % LANES)
    }
}

impl Lane {
    pub fn index(self) -> usize {
        self.0
    }
}

/// The epoch of one sampler without replacement. Each word has the epoch's id in its high half.
#[repr(C)]
pub(crate) struct Epoch {
    /// How many slots the epoch covers.
    pub size: AtomicU64,
    /// How many of them are handed out. One with another id stands for zero.
    pub cursor: AtomicU64,
    /// The first slot.
    pub base: AtomicU64,
    _reserved: [AtomicU64; 5],
    /// The id of the last epoch that each `DataLoader` worker joined.
    pub joined: [AtomicU32; 240],
}

#[repr(C)]
pub(crate) struct Seat {
    pub incarnation: AtomicU64,
    /// Changes under way (from bit 40 up) and tickets not yet published (below). If its holder is dead and
    /// this is not zero, the table needs repair.
    pub busy: AtomicU64,
    /// One more than the segment that its holder last appended to, for the next holder to go on with.
    pub segment: AtomicU64,
    /// Its latest decision; see `uses`.
    pub decision: AtomicU64,
    /// Names a holder that may have left a group unfinished; see `cohorts`.
    pub fragments: AtomicU64,
    _reserved: [AtomicU64; 3],
}

// SAFETY: `#[repr(C)]`, and atomics throughout.
unsafe impl Shared for Header {}

pub(crate) const HEADER_LEN: usize = size_of::<Header>();
const _: () = assert!(HEADER_LEN == 151_552 && std::mem::offset_of!(Header, epochs) == 4096);
const _: () = assert!(cfg!(target_endian = "little") && usize::BITS == 64);
