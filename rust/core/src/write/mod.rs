//! Writing rows. All that can refuse a batch happens before its first slot is claimed.

mod append;
mod continuity;
mod fit;
mod likeness;
mod options;
mod rewrite;
mod staged;
mod streams;
mod writer;

pub use options::WriteOptions;
pub use streams::Origin;
pub use writer::Writer;
