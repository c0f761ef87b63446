//! The engine's protocols under loom, which runs a model under many schedules of its threads, with the older
//! values that a load may see. The engine's own source files are compiled here against loom's atomics, with
//! stand-ins for the file, its header and its locks.
//!
//! No model is exhaustive. Each names a bound, two or three, and gets the schedules in which threads are
//! interrupted at most so many times in all. Loom also treats `SeqCst` accesses as acquire and release, and never
//! lets a load see a later store.

macro_rules! fail_point {
    ($name:literal) => {};
}

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../src/error.rs"]
mod error;
mod sync;
#[allow(dead_code)]
mod system;
#[allow(dead_code)]
mod table;
#[path = "../../src/update.rs"]
mod update;

mod decisions;
mod ring;
mod stamps;
mod sweep;
mod tree;

use std::sync::Arc;

use loom::thread::spawn;
use system as buffer;
use system as fork;
use system as memory;
use system as os;

/// Runs two threads, each on its own state.
fn race<S: 'static, A, B: 'static>(
    ours: &Arc<S>,
    first: impl FnOnce(&S) -> A,
    theirs: &Arc<S>,
    second: impl FnOnce(&S) -> B + 'static,
) -> (A, B) {
    let theirs = theirs.clone();
    let other = spawn(move || second(&theirs));
    (first(ours), other.join().unwrap())
}

fn with_preemptions(most: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(most);
    builder.check(model);
}
