//! What can go wrong, sorted by what the caller can do about it.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arguments or rows are unacceptable. Nothing changed.
    #[error("{0}")]
    Refused(String),
    /// A slot that does not exist, or holds no row.
    #[error("{0}")]
    Index(NoRow),
    /// A row lacks an entry that the call needs.
    #[error("{0}")]
    Key(String),
    /// A function of the caller's has failed.
    #[error("{0}")]
    Caller(Box<dyn std::error::Error + Send + Sync>),
    /// The table holds nothing that this request could return. Later it may.
    #[error("{0}")]
    Empty(NothingToDraw),
    /// Other processes hold what the call needs.
    #[error("{0}")]
    Busy(Contention),
    /// A queue has no room for this many rows. Later it may.
    #[error("The queue has no room for {0} more rows until some are read. Nothing was written.")]
    Full(usize),
    /// The file is not a whole table of a known format.
    #[error("{0}")]
    Damaged(String),
    #[error("{action}: {source}")]
    Io { action: String, source: io::Error },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRow {
    #[error("This buffer has no rows yet.")]
    NoneWritten,
    #[error("Slot {0} holds no row now: it is empty, being written, or lacks the steps around it.")]
    Vacant(usize),
    #[error("Index {index} is not among the {slots} slots of this buffer.")]
    Outside { index: i64, slots: usize },
    #[error("Index {index} is not among the {slots} slots of this buffer. No priority was changed.")]
    PriorityOutside { index: i64, slots: usize },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NothingToDraw {
    #[error("Cannot sample from an empty buffer. Write rows first, or pass wait=True to wait for them.")]
    NothingStored,
    #[error("Cannot sample: every row has been consumed. Write more, or pass wait=True to wait for them.")]
    NothingUnread,
    #[error(
        "None of the {0} unread rows can be given yet: each lacks the rest of its group, slice or window. Write \
         more, or pass wait=True to wait for them."
    )]
    UnreadIncomplete(usize),
    #[error("Rows are overwritten faster than they can be read. Use a larger table.")]
    Overwritten,
    #[error(
        "No stored row has a complete window yet: each lacks the later steps or earlier frames that it needs."
    )]
    IncompleteWindows,
    #[error(
        "Cannot sample slices of {len} steps: the longest stored episode has {longest}. \
         Use shorter slices, or strict_length=False."
    )]
    ShortEpisodes { len: usize, longest: usize },
    #[error(
        "Every row is staler than max_staleness={max_staleness}: the newest has version {newest}, and \
         consumer_version is {consumer_version}. Write newer rows, or pass wait=True to wait for them."
    )]
    Stale { newest: i64, consumer_version: i64, max_staleness: u64 },
    #[error("staleness_weight_fn gives a weight of zero to every row within max_staleness.")]
    Weightless,
    #[error("No group has enough rows left for a batch. Write more, or pass wait=True to wait for them.")]
    ShortGroups,
    #[error("Every row that could be drawn has probability zero. Use a positive eps.")]
    ZeroProbability,
    #[error("With drop_last an epoch must have at least {wanted} to draw, but it has {found}.")]
    ShortEpoch { wanted: usize, found: usize },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Contention {
    #[error(
        "Other writers hold all {capacity} slots of this table, so only {written} of {rows} rows were written. \
         Use a larger table."
    )]
    SlotsHeld { capacity: u64, written: usize, rows: usize },
    #[error("All {0} seats of this table are held by live processes.")]
    SeatsHeld(usize),
    #[error("This storage has {0} live samplers without replacement, which is the limit. Delete one first.")]
    LanesHeld(usize),
    #[error("Another process is replacing this table.")]
    BeingReplaced,
    #[error("Cannot replace the table {0:?} while it is open. Close it first.")]
    StillOpen(PathBuf),
    #[error(
        "This table is open on another machine, or in a container that has another boot id. Its processes must \
         share one kernel: close it there first. Nothing was changed."
    )]
    OpenElsewhere,
    #[error(
        "Only {copied} of {stored} rows could be copied before writers evicted them, so nothing was saved. \
         Slow the writers, or raise max_bytes."
    )]
    CopyOutrun { copied: u64, stored: u64 },
    #[error("Cannot load while another process writes to this table. Stop it first.")]
    OtherWriter,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("The table is damaged: {what}."))
    }

    /// The file passes its checksums, but has something that this release does not know.
    pub(crate) fn newer(what: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("This table is from a newer rlrs: {what}. Upgrade rlrs."))
    }
}

/// Names the action that an operating-system error interrupted.
pub(crate) trait During<T> {
    fn during(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error::Io { action: action(), source: source.into() })
    }
}

/// Returns `Error::Refused` with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($message)*)))
    };
}
pub(crate) use refuse;
