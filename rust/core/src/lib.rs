//! The engine of rlrs. It knows nothing of Python.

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
mod limiter;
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
pub use limiter::RateLimiter;
pub use sample::{Batch, Collation, Destination, FrameStacks, Lease, Order, Recipe, Request, Slicing, Steps};
pub use table::{
    Episodes, FILE_NAME, FORMAT_VERSION, Field, LANES, Lane, MAX_CAPACITY, Priorities, Progress, Reduction,
    SEATS, Settings, Summary, Table, Verdict, memory_file,
};
pub use write::{Origin, WriteOptions, Writer};
