//! The stamp and tree protocols under every interleaving, and every reordering that the memory model allows.
//! The engine's own source files are compiled here against loom's atomics.

mod sync {
    pub use loom::sync::atomic::{AtomicU64, Ordering, fence};
}

#[path = "../src/table/refresh.rs"]
mod refresh;
#[allow(dead_code)]
#[path = "../src/table/stamp.rs"]
mod stamp;

use loom::sync::Arc;
use loom::thread::spawn;
use refresh::{Levels, refresh};
use stamp::{Holder, Stamp};
use sync::{AtomicU64, Ordering::*};

/// A stamp and a row of two words, which are equal in every whole row.
#[derive(Default)]
struct Slot {
    stamp: AtomicU64,
    row: [AtomicU64; 2],
}

impl Slot {
    /// Returns whether it took the slot. Without `finish`, the writer dies in the middle.
    fn write(&self, seat: usize, finish: bool, holders_are_dead: bool) -> bool {
        let seen = Stamp::load(&self.stamp);
        if seen.holder().is_some() && !holders_are_dead {
            return false;
        }
        let Some(held) = seen.take(&self.stamp, Holder::new(seat, 1)) else { return false };
        self.row[0].store(seat as u64, Relaxed);
        if finish {
            self.row[1].store(seat as u64, Relaxed);
            held.publish(&self.stamp);
        }
        true
    }

    fn read(&self) -> Option<[u64; 2]> {
        let seen = Stamp::load(&self.stamp);
        let row = [self.row[0].load(Relaxed), self.row[1].load(Relaxed)];
        Stamp::end_reads();
        (seen.is_ready() && seen.is_current(&self.stamp)).then_some(row)
    }
}

fn assert_whole(row: Option<[u64; 2]>) {
    assert!(row.is_none_or(|[first, second]| first == second && first != 0), "torn row {row:?}");
}

#[test]
fn a_reader_never_sees_a_mix_of_two_writers() {
    loom::model(|| {
        let slot = Arc::new(Slot::default());
        slot.write(3, true, false);
        let writers = [1, 2]
            .map(|seat| (slot.clone(), seat))
            .map(|(slot, seat)| spawn(move || slot.write(seat, true, false)));
        assert_whole(slot.read());
        assert!(writers.map(|writer| writer.join().unwrap()).contains(&true));
        assert_whole(Some(slot.read().unwrap()));
    });
}

#[test]
fn a_dead_writers_half_row_is_never_read() {
    loom::model(|| {
        let slot = Arc::new(Slot::default());
        slot.write(1, true, false);
        let theirs = slot.clone();
        let writers = spawn(move || theirs.write(2, false, false) && theirs.write(3, true, true));
        assert_whole(slot.read());
        assert!(writers.join().unwrap());
        assert_eq!(slot.read(), Some([3, 3]));
    });
}

/// Two priorities, their two masses, and the sum above them.
#[derive(Default)]
struct Sums {
    passes: AtomicU64,
    priorities: [AtomicU64; 2],
    masses: [AtomicU64; 2],
    root: AtomicU64,
}

impl Levels for Sums {
    const SHIFT: u32 = 1;

    fn depth(&self) -> usize {
        2
    }

    fn recompute(&self, level: usize, nodes: &[u32], mut changed: impl FnMut(u32)) {
        for &node in nodes {
            let (word, value) = match level {
                0 => (&self.masses[node as usize], self.priorities[node as usize].load(Acquire)),
                _ => (&self.root, self.masses[0].load(Relaxed) + self.masses[1].load(Relaxed)),
            };
            if word.load(Relaxed) != value {
                word.store(value, Relaxed);
                changed(node);
            }
        }
    }
}

fn check_two_updates(second_leaf: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let tree = Arc::new(Sums::default());
        let update = |tree: &Sums, leaf: usize, priority| {
            tree.priorities[leaf].swap(priority, AcqRel);
            refresh(tree, &tree.passes, &[leaf as u32]);
        };
        let theirs = tree.clone();
        let other = spawn(move || update(&theirs, second_leaf, 10));
        update(&tree, 0, 1);
        other.join().unwrap();
        assert_eq!(tree.root.load(Relaxed), tree.priorities.iter().map(|each| each.load(Relaxed)).sum());
    });
}

#[test]
fn the_root_is_right_after_two_updates_of_sibling_leaves() {
    check_two_updates(1);
}

#[test]
fn the_root_is_right_after_two_updates_of_one_leaf() {
    check_two_updates(0);
}
