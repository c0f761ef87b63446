//! How any number of processes keep one tree right with no lock.
//!
//! A node is always recomputed from its children, never adjusted, so errors cannot add up. What can go
//! wrong is a late store: one process computes a node, another changes a child and the node, and the first
//! then stores its stale value. So each pass over the tree ends by advancing a shared counter. Of two
//! passes that overlap, the one that ends later finds the counter moved, sees everything that the other
//! stored, and goes over its own stores again. A pass that nobody overlapped, the usual case, is final.

use crate::sync::{AtomicU64, Ordering::*};

pub trait Levels {
    /// A node has `1 << SHIFT` children.
    const SHIFT: u32;

    fn depth(&self) -> usize;

    /// Recomputes these nodes from what is below them, and reports each one whose stored value changed.
    fn recompute(&self, level: usize, nodes: &[u32], changed: impl FnMut(u32));
}

/// Brings up to date `leaves`, the nodes of level 0 whose sources the caller changed, and their ancestors.
pub fn refresh<T: Levels>(tree: &T, passes: &AtomicU64, leaves: &[u32]) {
    let mut seen = passes.load(Acquire);
    let mut nodes = leaves.to_vec();
    for level in 0..tree.depth() {
        tree.recompute(level, &nodes, |_| ());
        fail_point!("refresh.level_done");
        to_parents::<T>(&mut nodes);
    }
    let mut stored: Vec<Vec<u32>> = Vec::new();
    loop {
        // Release publishes this pass; acquire shows the next one all that ended before it.
        let ended = passes.fetch_add(1, AcqRel);
        fail_point!("refresh.pass_ended");
        if ended == seen {
            return;
        }
        seen = ended.wrapping_add(1);
        if stored.is_empty() {
            stored.resize(tree.depth(), Vec::new());
            stored[0].extend(leaves);
        }
        nodes.clear();
        for (level, stored) in stored.iter_mut().enumerate() {
            nodes.append(stored);
            tree.recompute(level, &nodes, |node| stored.push(node));
            to_parents::<T>(&mut nodes);
        }
        if stored.iter().all(Vec::is_empty) {
            return;
        }
    }
}

/// Replaces nodes by their parents, without most repeats. A repeat costs time and nothing else.
fn to_parents<T: Levels>(nodes: &mut Vec<u32>) {
    const WORDS: usize = 64;
    let mut highest = 0;
    for node in nodes.iter_mut() {
        *node >>= T::SHIFT;
        highest |= *node;
    }
    if nodes.len() < 4 || highest as usize >= 64 * WORDS {
        nodes.dedup();
        return;
    }
    let mut present = [0u64; WORDS];
    for node in nodes.drain(..) {
        present[node as usize / 64] |= 1 << (node % 64);
    }
    for (word, &(mut bits)) in present[..=highest as usize / 64].iter().enumerate() {
        while bits != 0 {
            nodes.push(word as u32 * 64 + bits.trailing_zeros());
            bits &= bits - 1;
        }
    }
}
