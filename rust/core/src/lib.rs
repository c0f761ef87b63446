//! The engine of rlrs. It knows nothing of Python.
//!
//! `row` describes rows, `table` stores them, `sample` draws them and `write` appends them. Each of these uses
//! only those before it. [`returns`] stands apart.
//!
//! # Words
//!
//! | word | meaning |
//! | --- | --- |
//! | ticket | A row's number in the order of all writes. It never repeats. |
//! | slot | Where a row is, and its index in Python: its ticket modulo the capacity. The slots are the *ring*. |
//! | generation | How many rows had a slot before this one: its ticket divided by the capacity. |
//! | window | The tickets that have not been overwritten, evicted or emptied away. |
//! | hole | A ticket in the window that has no row, because its writer died or found the slot held. |
//! | stamp | The sequence lock of a slot or segment: empty, held or ready, with a version. |
//! | pick | A slot with the ticket and stamp that were seen in it, to be checked again after a copy. |
//! | seat | A writing process's entry in the header. A file lock shows that its *holder* is alive. |
//! | sealed | Said of a table whose first write has fixed its settings and layout. |
//! | skeleton | A row's containers, keys, dtypes and ranks, without sizes or data. |
//! | arena | The end of the file, where *blobs* of any size lie in chains of equal *segments*. |
//! | stream | The rows of one environment, in which each is *linked* to the next of its episode. |
//! | packed | Said of a compressed value. Most are differences from a *key frame*, an earlier value of their stream. |
//! | cell | One entry of one row. |
//! | follower | An index of a table's rows in one process's memory, which *catches up* before it is used. |
//! | mass | What a row weighs in a draw by priority: `(priority + eps) ** alpha`. |
//! | epoch | One pass over the slots, without replacement. |
//! | stock | The rows that are still *unread*, and not *spent*, in a table that consumes them. |
//! | decision | A change to many rows' uses, which one exchange in a seat commits or aborts. |
//! | lane | One of the header's places for an epoch. The samplers that *lease* the same lane share its epochs. |

/// Names a step of a change, at which tests/failpoints kills and stops a process. Without the feature it is
/// nothing.
macro_rules! fail_point {
    ($name:literal) => {
        #[cfg(feature = "failpoints")]
        fail::fail_point!($name);
    };
}

mod buffer;
mod error;
mod fork;
mod memory;
mod os;
mod random;
pub mod returns;
pub mod row;
mod sample;
mod simd;
mod table;
mod update;
mod write;

/// The atomics of the modules that the loom tests compile with loom's instead.
mod sync {
    pub use std::sync::atomic::{AtomicU64, Ordering, fence};
}

pub use buffer::{Buffer, afford};
pub use error::{Contention, Error, NoRow, NothingToDraw, Result};
pub use sample::{
    Batch, Collation, Destination, FrameStacks, Lease, Order, Reach, Recipe, Request, Slicing, Steps,
};
pub use sample::{Choice, Freshness, Grouping, Selector, Strategy, Weigh};
pub use sample::{Cutoff, Queueing};
pub use sample::{GoalStrategy, Hindsight, KnownEpisodes, Relabelled};
pub use table::{Claim, Consumption, Groups, MAX_USES, Queue};
pub use table::{
    Compression, Episodes, FILE_NAME, FORMAT_VERSION, Field, Grid, LANES, Lane, MAX_CAPACITY, Priorities,
    Progress, Ranking, Reduction, SEATS, Settings, Summary, Table, Verdict, memory_file,
};
pub use write::{LEFT_OUT, Origin, Outcome, Versioning, WriteOptions, Writer};
