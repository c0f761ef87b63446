//! The priority tree: sixteen children a node, so that a step down reads one cache line.
//!
//! A block of level 0 has the masses `(p + eps) ** alpha` of sixteen slots, then their sixteen leaves. A
//! block of a higher level has the sums, minima and maxima of sixteen blocks below. Zeros mean "no rows".

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use rand::RngExt;

use super::block::{Blocks, INFINITY, PRESENT};
use super::header::Header;
use super::refresh::{Levels, refresh};
use super::ring::Ring;
use super::schema::{Level, TREE_BLOCK};
use crate::memory::{LINE, Mapping};
use crate::random::Random;
use crate::simd::{Plain, dispatch};

/// With this much in every slot of the largest table, the sums still fit an `f32`.
pub(crate) const MAX_MASS: f32 = 1e28;

/// A row's generation in the high half; in the low half its priority, with the sign bit set. Zero for none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Leaf(pub u64);

impl Leaf {
    pub fn new(generation: u64, priority: f32) -> Self {
        Self(generation << 32 | u64::from(priority.to_bits() | PRESENT))
    }

    #[inline(always)]
    pub fn priority(self) -> Option<f32> {
        (self.0 as u32 & PRESENT != 0).then(|| f32::from_bits(self.0 as u32 & !PRESENT))
    }

    #[inline(always)]
    pub fn generation(self) -> u64 {
        self.0 >> 32
    }

    pub fn belongs_to(self, generation: u64) -> bool {
        self.priority().is_some() && self.generation() as u32 == generation as u32
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Shaping {
    pub alpha: f32,
    pub eps: f32,
}

impl Shaping {
    pub fn of(header: &Header) -> Self {
        let read = |word: &AtomicU64| f64::from_bits(word.load(Relaxed)) as f32;
        Self { alpha: read(&header.alpha), eps: read(&header.eps) }
    }

    #[inline(always)]
    pub fn mass(self, priority: f32) -> f32 {
        (priority + self.eps).powf(self.alpha).min(MAX_MASS)
    }
}

/// The bits of a node's sum, minimum and maximum.
pub(crate) struct Totals([u32; 3]);

impl Totals {
    pub fn mass(&self) -> f32 {
        f32::from_bits(self.0[0])
    }

    pub fn least(&self) -> f32 {
        f32::from_bits(INFINITY.wrapping_sub(self.0[1]))
    }

    pub fn greatest(&self) -> f32 {
        f32::from_bits(self.0[2])
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Tree<'a> {
    ring: Ring<'a>,
    map: &'a Mapping,
    levels: &'a [Level],
}

impl<'a> Ring<'a> {
    /// The tree, if the table keeps priorities.
    #[inline]
    pub fn tree(&self) -> Option<Tree<'a>> {
        (self.header.prioritized.load(SeqCst) != 0).then_some(Tree {
            ring: *self,
            map: self.map,
            levels: &self.body.levels,
        })
    }
}

impl<'a> Tree<'a> {
    pub fn shaping(&self) -> Shaping {
        Shaping::of(self.ring.header)
    }

    #[inline(always)]
    fn block(&self, level: usize, block: usize) -> usize {
        self.levels[level].offset + block * TREE_BLOCK
    }

    /// A node's mass, minimum or maximum, for `part` 0, 1 or 2.
    #[inline(always)]
    fn node(&self, level: usize, node: usize, part: usize) -> &'a AtomicU32 {
        self.map.at(self.block(level, node / 16) + part * LINE + node % 16 * 4)
    }

    #[inline(always)]
    pub fn leaf(&self, slot: usize) -> &'a AtomicU64 {
        self.map.word(self.block(0, slot / 16) + LINE + slot % 16 * 8)
    }

    #[inline(always)]
    pub fn load(&self, slot: usize) -> Leaf {
        Leaf(self.leaf(slot).load(Acquire))
    }

    /// Fetches what changing the priority of `slot` will touch.
    #[inline(always)]
    pub fn prefetch(&self, slot: usize) {
        self.map.prefetch(self.block(0, slot / 16), TREE_BLOCK);
    }

    #[inline(always)]
    fn totals(&self, simd: impl Blocks, level: usize, block: usize) -> Totals {
        let start = self.block(level, block);
        Totals(simd.totals(self.map.u32s(start), self.map.u32s(start + LINE), level == 0))
    }

    pub fn root(&self) -> Totals {
        self.totals(Plain, self.levels.len() - 1, 0)
    }

    /// The largest priority in `slots`, or zero.
    pub fn greatest(&self, slots: std::ops::Range<usize>) -> f32 {
        let (mut start, mut end, mut greatest) = (slots.start, slots.end, 0);
        for level in 0..self.levels.len() {
            let inner = (start.next_multiple_of(16), end / 16 * 16);
            let whole = inner.0 < inner.1 && level + 1 < self.levels.len();
            let (left, right) = if whole { inner } else { (end, end) };
            for node in (start..left).chain(right..end) {
                greatest = greatest.max(self.maximum(level, node));
            }
            if !whole {
                break;
            }
            (start, end) = (left / 16, right / 16);
        }
        f32::from_bits(greatest)
    }

    /// The largest priority among the slots that `accepts`, or zero. None of them has more than `bound`. After
    /// asking about `looks` slots it gives up, and the error is the largest so far.
    pub fn greatest_where(
        &self,
        bound: f32,
        mut looks: usize,
        accepts: &mut impl FnMut(usize) -> bool,
    ) -> Result<f32, f32> {
        let (mut best, bound) = (0, bound.to_bits());
        let finished = self.search(self.levels.len() - 1, 0, bound, &mut best, &mut |slot| {
            looks = looks.checked_sub(1)?;
            Some(accepts(slot))
        });
        finished.map(|()| f32::from_bits(best)).ok_or(f32::from_bits(best))
    }

    /// Raises `best` from the children of a block, the most promising first. Priorities compare as their bits.
    fn search(
        &self,
        level: usize,
        block: usize,
        bound: u32,
        best: &mut u32,
        accepts: &mut impl FnMut(usize) -> Option<bool>,
    ) -> Option<()> {
        let children = if level == 0 { self.ring.capacity as usize } else { self.levels[level - 1].blocks };
        let mut maxima: [u32; 16] = std::array::from_fn(|place| match block * 16 + place {
            child if child >= children => 0,
            child => self.maximum(level, child).min(bound),
        });
        loop {
            let (place, &greatest) = maxima.iter().enumerate().max_by_key(|&(_, &greatest)| greatest)?;
            if greatest <= *best {
                return Some(());
            } else if level > 0 {
                self.search(level - 1, block * 16 + place, bound, best, accepts)?;
            } else if accepts(block * 16 + place)? {
                *best = greatest;
            }
            maxima[place] = 0;
        }
    }

    /// The bits of the largest priority at or under a node.
    fn maximum(&self, level: usize, node: usize) -> u32 {
        match level {
            0 => self.leaf(node).load(Relaxed) as u32 & !PRESENT,
            _ => self.node(level, node, 2).load(Relaxed),
        }
    }

    /// Updates the tree above leaves that have changed. The caller's seat must be flagged busy.
    pub fn refresh(&self, slots: &[u32]) {
        refresh(self, &self.ring.header.passes, slots);
    }

    /// Draws `count` slots with their masses, all of them a level at a time so that their cache misses
    /// overlap. A draw that meets a change in flight and ends on nothing is left out.
    pub fn draw(&self, count: usize, random: &mut Random, slots: &mut Vec<u32>, masses: &mut Vec<f32>) {
        slots.clear();
        slots.resize(count, 0);
        masses.resize(count, 0.0);
        let (tree, nodes, found) = (*self, &mut slots[..], &mut masses[..]);
        dispatch!(|simd| tree.descend(simd, random, nodes, found));
        if !masses.iter().all(|&mass| mass > 0.0) {
            let mut kept = masses.iter().map(|&mass| mass > 0.0);
            slots.retain(|_| kept.next() == Some(true));
            masses.retain(|&mass| mass > 0.0);
        }
    }

    #[inline(always)]
    fn mass_bits(&self, shaping: Shaping, slot: usize) -> u32 {
        self.load(slot).priority().map_or(0, |priority| shaping.mass(priority).to_bits())
    }

    /// Whether every node above the first `slots` slots follows from what is below it.
    pub fn is_consistent(&self, slots: usize) -> bool {
        let shaping = self.shaping();
        // Another machine's `powf` may round the other way.
        let close = |slot| self.node(0, slot, 0).load(Relaxed).abs_diff(self.mass_bits(shaping, slot)) <= 2;
        let exact = |level: usize, node| {
            self.totals(Plain, level - 1, node).0
                == [0, 1, 2].map(|part| self.node(level, node, part).load(Relaxed))
        };
        // The root is not stored, so no parent would show a value in the rest of the top block.
        let top = self.levels.len() - 1;
        let parts = if top == 0 { 1 } else { 3 };
        let is_blank = |node| (0..parts).all(|part| self.node(top, node, part).load(Relaxed) == 0);
        (0..slots).all(close)
            && (slots.div_ceil(1 << (4 * top))..16).all(is_blank)
            && (1..self.levels.len())
                .all(|level| (0..slots.div_ceil(1 << (4 * level))).all(|node| exact(level, node)))
    }
}

/// The tree less some of its slots, for one reader: it has private copies of the blocks above those.
pub(crate) struct Remainder<'a> {
    tree: Tree<'a>,
    changed: HashMap<usize, [u32; 16]>,
}

impl<'a> Remainder<'a> {
    pub fn new(tree: Tree<'a>) -> Self {
        Self { tree, changed: HashMap::new() }
    }

    pub fn remove(&mut self, slot: usize) {
        let (mut node, mut mass) = (slot, 0f32);
        for level in 0..self.tree.levels.len() {
            let block = self.tree.block(level, node / 16);
            let masses = self.changed.entry(block).or_insert_with(|| self.tree.map.u32s(block));
            masses[node % 16] = mass.to_bits();
            (node, mass) = (node / 16, masses.map(f32::from_bits).iter().sum());
        }
    }

    /// As `Tree::draw`.
    pub fn draw(&self, count: usize, random: &mut Random, slots: &mut Vec<u32>, masses: &mut Vec<f32>) {
        let tree = self.tree;
        let mut descend = || {
            (0..tree.levels.len()).rev().try_fold((0, 0.0), |(node, _), level| {
                let block = (node < tree.levels[level].blocks).then(|| tree.block(level, node))?;
                let masses = self.changed.get(&block).copied().unwrap_or_else(|| tree.map.u32s(block));
                let place = Plain.choose(masses, random.random());
                Some((node * 16 + place, f32::from_bits(masses[place]))).filter(|&(_, mass)| mass > 0.0)
            })
        };
        let found =
            (0..count).filter_map(|_| descend()).filter(|&(slot, _)| slot < tree.ring.capacity as usize);
        (*slots, *masses) = found.map(|(slot, mass)| (slot as u32, mass)).unzip();
    }
}

/// Whether the word differed. An equal value is not stored: any store may be a stale one, and must be reported.
#[inline(always)]
fn store(word: &AtomicU32, bits: u32) -> bool {
    let differs = word.load(Relaxed) != bits;
    if differs {
        fail_point!("refresh.node_computed");
        word.store(bits, Relaxed);
    }
    differs
}

impl Tree<'_> {
    /// Takes each of `nodes` from the root down to a slot.
    #[inline(always)]
    fn descend(self, simd: impl Blocks, random: &mut Random, nodes: &mut [u32], masses: &mut [f32]) {
        let mut own = random.clone();
        for level in (0..self.levels.len()).rev() {
            let last =
                if level == 0 { self.ring.capacity as usize } else { self.levels[level - 1].blocks } - 1;
            let (blocks, below) = (self.block(level, 0), self.block(level.saturating_sub(1), 0));
            for (node, mass) in nodes.iter_mut().zip(masses.iter_mut()) {
                let block = blocks + *node as usize * TREE_BLOCK;
                // A fresh number at each level: rounding cannot build up, nor a stale parent mislead.
                let chosen = simd.choose(self.map.u32s(block), own.random());
                let child = *node as usize * 16 + chosen;
                *node = child.min(last) as u32;
                if level > 0 {
                    self.map.prefetch_line(below + *node as usize * TREE_BLOCK);
                } else {
                    *mass = if child <= last {
                        f32::from_bits(self.map.u32s::<1>(block + 4 * chosen)[0])
                    } else {
                        0.0
                    };
                }
            }
        }
        *random = own;
    }

    /// Recomputes nodes above the lowest level.
    #[inline(always)]
    fn recompute_parents(self, simd: impl Blocks, level: usize, nodes: &[u32], mut changed: impl FnMut(u32)) {
        for &node in nodes {
            let Totals(bits) = self.totals(simd, level - 1, node as usize);
            let words: &[AtomicU32; 48] = self.map.at(self.block(level, node as usize / 16));
            let place = node as usize % 16;
            if store(&words[place], bits[0])
                | store(&words[16 + place], bits[1])
                | store(&words[32 + place], bits[2])
            {
                changed(node);
            }
        }
    }
}

impl Levels for Tree<'_> {
    const SHIFT: u32 = 4;

    fn depth(&self) -> usize {
        self.levels.len()
    }

    #[inline(always)]
    fn recompute(&self, level: usize, nodes: &[u32], mut changed: impl FnMut(u32)) {
        if level > 0 {
            let tree = *self;
            return dispatch!(|simd| tree.recompute_parents(simd, level, nodes, changed));
        }
        let shaping = self.shaping();
        // Rows of one write usually share their priority, and so the cost of its power.
        let mut last = (0, 0);
        for &slot in nodes {
            let leaf = self.load(slot as usize);
            if leaf.0 as u32 != last.0 {
                last =
                    (leaf.0 as u32, leaf.priority().map_or(0, |priority| shaping.mass(priority).to_bits()));
            }
            if store(self.node(0, slot as usize, 0), last.1) {
                changed(slot);
            }
            if self.levels.len() > 1 {
                self.map.prefetch(self.block(1, slot as usize / 256), TREE_BLOCK);
            }
        }
    }
}
