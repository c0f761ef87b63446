//! What `rlrs.capture` needs at each call: checking Python's state, and running a plan on tensors.

mod guards;
mod program;
mod slot;
mod tape;

pub use guards::Guards;
pub use program::Program;
pub use slot::layouts;
pub use tape::Tape;
