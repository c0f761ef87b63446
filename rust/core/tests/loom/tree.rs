//! Two refreshes of one tree.

use std::sync::Arc;

use crate::sync::{AtomicU64, Ordering::*};
use crate::table::refresh::{Levels, refresh};
use crate::{race, with_preemptions};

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
    let tree = Arc::new(Sums::default());
    let update = |leaf: usize, priority| {
        move |tree: &Sums| {
            tree.priorities[leaf].swap(priority, AcqRel);
            refresh(tree, &tree.passes, &[leaf as u32]);
        }
    };
    race(&tree, update(0, 1), &tree, update(second_leaf, 10));
    assert_eq!(tree.root.load(Relaxed), tree.priorities.iter().map(|each| each.load(Relaxed)).sum::<u64>());
}

#[test]
fn the_root_is_right_after_two_updates_of_sibling_leaves() {
    with_preemptions(3, || check_two_updates(1));
}

#[test]
fn the_root_is_right_after_two_updates_of_one_leaf() {
    with_preemptions(3, || check_two_updates(0));
}
