//! Plans and runs a recorded list of tensor operations.
//!
//! A [`Tape`] is a few kinds of instruction over strided views of numbered buffers. [`Plan::new`] checks it,
//! drops repeated and dead work, fuses elementwise chains and packs the temporaries into one arena. What the
//! instructions cannot express is a [`Instruction::Call`], which the plan's owner makes between two runs.

mod access;
mod fold;
mod kernels;
mod plan;
mod schedule;
mod simplify;
mod tape;
mod team;
mod validate;

pub use kernels::prefetch;
pub use plan::{Failure, Plan, Step};
pub use tape::{Buffer, DType, Finish, Instruction, MapOp, Operand, ReduceOp, Role, Tape, View};
pub use validate::Invalid;
