//! The table: one file, mapped by every process that uses it. Each group uses only those above it.

// The format's words and layout.
mod block;
mod compression;
mod consumption;
mod guarded;
pub(crate) mod header;
pub(crate) mod inference;
pub(crate) mod local;
pub(crate) mod locks;
mod refresh;
pub(crate) mod schema;
pub(crate) mod stamp;
pub(crate) mod uses;

// The mapped file, its description, and who is alive.
mod document;
mod file;
mod overlay;
pub(crate) mod seat;

// The rows, and what is kept beside them.
pub(crate) mod arena;
pub(crate) mod cell;
pub(crate) mod epoch;
pub(crate) mod head;
pub(crate) mod links;
pub(crate) mod marks;
pub(crate) mod packed;
pub(crate) mod packer;
mod reconcile;
pub(crate) mod ring;
pub(crate) mod stock;
mod traffic;
pub(crate) mod tree;

// What must allow for writers that have died.
mod budget;
mod cohorts;
mod count;
pub(crate) mod decide;
mod derive;
pub(crate) mod follow;
mod grid;
pub(crate) mod patience;
mod priority;
mod repair;
mod room;
mod verify;

// Whole tables.
mod checkpoint;
mod contents;
mod copy;
mod directory;
mod open;
mod recover;

pub use compression::Compression;
pub use consumption::{Consumption, Groups, MAX_USES, Queue};
pub use decide::Claim;
pub use directory::FILE_NAME;
pub use epoch::Progress;
pub use file::Table;
pub use grid::Grid;
pub use header::{FORMAT_VERSION, LANES, Lane, MAX_CAPACITY};
pub use open::memory_file;
pub use priority::Priorities;
pub use schema::{Episodes, Field, Ranking, Reduction, Settings};
pub use stamp::SEATS;
pub use verify::{Summary, Verdict};
