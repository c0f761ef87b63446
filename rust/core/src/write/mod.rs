//! Writing rows. All that can refuse a batch happens before its first slot is claimed.

mod append;
mod continuity;
mod enqueue;
mod entries;
mod fit;
mod hold;
mod likeness;
mod options;
mod patch;
mod ranked;
mod reuse;
mod rewrite;
mod staged;
mod streams;
mod writer;

pub use options::WriteOptions;
pub use patch::{Outcome, Versioning};
pub use ranked::LEFT_OUT;
pub use streams::Origin;
pub use writer::Writer;
