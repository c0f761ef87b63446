//! The unread rows of a table that consumes: a word for each slot, and a tree that counts them.
//!
//! A node of the tree is always recomputed from the sixteen below it, as the priority tree's are, so no kill can
//! leave a count wrong for good. The words alone decide what is given out.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use super::consumption::Consumption;
use super::guarded::is_guarded;
use super::marks::State;
use super::refresh::{Levels, refresh};
use super::ring::{Pick, Ring, Ticket};
use super::stamp::Stamp;
use super::uses::Uses;

/// Of the tree of the largest table.
const MOST_LEVELS: usize = 8;
/// Finding a row through the tree costs about as much as looking at so many words.
const SPARSE: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Stock<'a> {
    pub ring: Ring<'a>,
    pub rules: &'a Consumption,
    /// Where each level of the tree is in the body.
    levels: [usize; MOST_LEVELS],
}

/// What a checkpoint keeps of a row's consumption.
#[derive(Clone, Copy, Default)]
pub(super) struct Carried {
    /// None from a table that does not consume.
    left: Option<u32>,
    /// Its group's key, and its place in the order of arrival.
    group: [u64; 2],
}

impl Carried {
    pub fn spend(&mut self) {
        self.left = Some(0);
    }
}

impl<'a> Ring<'a> {
    #[inline]
    pub fn stock(&self) -> Option<Stock<'a>> {
        let rules = self.body.schema.settings.consumption.as_ref()?;
        let mut end = self.layout.uses + (self.capacity as usize).next_multiple_of(16) * 8;
        let mut levels = [0; MOST_LEVELS];
        for (offset, level) in levels.iter_mut().zip(&self.body.levels) {
            (*offset, end) = (end, end + level.blocks.next_multiple_of(16) * 4);
        }
        Some(Stock { ring: *self, rules, levels })
    }

    /// Whether the row has been used up. None ever is in a table that does not consume.
    #[inline]
    pub fn is_spent(&self, row: Pick) -> bool {
        self.layout.uses != 0 && self.row_state(row) == State::Spent
    }

    /// Whether a sampler may give the row out.
    #[inline]
    pub fn is_unread(&self, row: Pick) -> bool {
        self.layout.uses == 0 || self.row_state(row) == State::Unread
    }

    pub fn has_unread(&self, slot: u32) -> bool {
        self.observe(slot as usize, 0).is_some_and(|row| self.is_unread(row))
    }

    fn row_state(&self, row: Pick) -> State {
        self.state_of(row.slot, self.generation(row.ticket)).unwrap_or(State::Spent)
    }

    pub(super) fn carried(&self, row: Pick) -> Carried {
        let left = || if self.is_unread(row) { self.decided_uses(row.slot).left() } else { 0 };
        let word = |at| self.word(row.slot, self.layout.group + at).load(Relaxed);
        Carried {
            left: (self.layout.uses != 0).then(left),
            group: if self.layout.group == 0 { [0; 2] } else { [0, 8].map(word) },
        }
    }

    pub(super) fn set_carried(&self, held: Pick, carried: Carried) {
        let Some(rules) = &self.body.schema.settings.consumption else { return };
        let left = carried.left.unwrap_or(rules.uses).min(rules.uses);
        self.uses(held.slot).store(Uses::new(self.generation(held.ticket), left).0, SeqCst);
        if self.layout.group != 0 {
            let [key, arrival] = carried.group;
            self.set_group(held.slot, [key, arrival, 0]);
            self.header.consumers.arrivals.fetch_max(arrival.saturating_add(1), SeqCst);
        }
    }

    /// Sets a held slot's group words: its key, its arrival and its writer.
    pub fn set_group(&self, slot: usize, words: [u64; 3]) {
        for (at, value) in [0, 8, 16].into_iter().zip(words) {
            self.word(slot, self.layout.group + at).store(value, Relaxed);
        }
    }
}

impl Stock<'_> {
    #[inline(always)]
    fn node(&self, level: usize, node: usize) -> &AtomicU32 {
        self.ring.map.at(self.levels[level] + 4 * node)
    }

    /// What the sixteen words or nodes under a node add up to.
    #[inline(always)]
    fn sum(&self, level: usize, node: usize) -> u32 {
        if level == 0 {
            let words: &[AtomicU64; 16] = self.ring.map.at(self.ring.layout.uses + 128 * node);
            return words.iter().map(|word| u32::from(Uses(word.load(Relaxed)).counts())).sum();
        }
        let counts: [u32; 16] = self.ring.map.u32s(self.levels[level - 1] + 64 * node);
        counts.into_iter().fold(0, u32::wrapping_add)
    }

    /// How many rows are unread. Exact when no change is in flight.
    pub fn len(&self) -> usize {
        let window = self.ring.window();
        (self.node(self.depth() - 1, 0).load(Acquire) as usize).min((window.end - window.start) as usize)
    }

    /// The slot of the unread row that has `rank` others before it, unless a change gets in the way.
    pub fn nth(&self, mut rank: usize) -> Option<usize> {
        let mut node = 0;
        for level in (0..self.depth() - 1).rev() {
            let counts: [u32; 16] = self.ring.map.u32s(self.levels[level] + 64 * node);
            let child = counts.iter().position(|&count| match rank.checked_sub(count as usize) {
                Some(rest) => {
                    rank = rest;
                    false
                }
                None => true,
            })?;
            node = Some(16 * node + child).filter(|&node| node < self.ring.body.levels[level].blocks)?;
        }
        let slots = 16 * node..(16 * node + 16).min(self.ring.capacity as usize);
        slots.filter(|&slot| Uses(self.ring.uses(slot).load(Relaxed)).counts()).nth(rank)
    }

    /// None while a process is changing the table. Otherwise a count that the end of every change raises.
    pub fn calm(&self) -> Option<u64> {
        std::sync::atomic::fence(SeqCst);
        let is_idle = self.ring.table.seats().iter().all(|seat| seat.busy.load(SeqCst) == 0);
        is_idle.then(|| self.ring.header.consumers.passes.load(SeqCst))
    }

    /// What `look` finds, unless a process was changing the table meanwhile.
    pub fn undisturbed<T>(&self, look: impl FnOnce() -> T) -> Option<T> {
        let (before, found) = (self.calm()?, look());
        (self.calm() == Some(before)).then_some(found)
    }

    /// The slots whose rows have uses left, or are coming. The tree shows them only between changes.
    pub fn occupied(&self) -> Vec<usize> {
        let used = self.ring.used();
        let by_tree = || self.undisturbed(|| (0..self.len()).map(|rank| self.nth(rank)).collect())?;
        let by_words =
            || (0..used).filter(|&slot| Uses(self.ring.uses(slot).load(SeqCst)).left() > 0).collect();
        (self.len() < used / SPARSE).then(by_tree).flatten().unwrap_or_else(by_words)
    }

    /// How many slots from `slot` on the tree shows to be all unread.
    pub fn full_run(&self, slot: usize) -> usize {
        let spans = (0..self.depth()).map(|level| (level, 16usize << (4 * level)));
        let is_full = |&(level, span): &(usize, usize)| {
            slot.is_multiple_of(span) && self.node(level, slot / span).load(Relaxed) as usize == span
        };
        spans.take_while(is_full).last().map_or(0, |(_, span)| span)
    }

    /// Updates the counts above these slots. The caller's seat must be flagged busy.
    pub fn recount(&self, slots: impl Iterator<Item = usize>) {
        let mut nodes: Vec<u32> = Vec::new();
        for node in slots.map(|slot| slot as u32 / 16) {
            if nodes.last() != Some(&node) {
                nodes.push(node);
            }
        }
        refresh(self, &self.ring.header.consumers.passes, &nodes);
    }

    /// Gives a held slot's new row all its uses.
    pub fn renew(&self, held: Pick) {
        let uses = Uses::new(self.ring.generation(held.ticket), self.rules.uses);
        self.ring.uses(held.slot).store(uses.0, SeqCst);
    }

    /// Spends the words of those of `slots` that have no live row, and counts again. Safe beside any other change.
    pub(super) fn reconcile(&self, slots: &[u32]) {
        let ring = self.ring;
        std::sync::atomic::fence(SeqCst);
        let oldest = ring.window().start;
        for slot in slots.iter().map(|&slot| slot as usize) {
            // The word first: if a writer comes in between, the exchange below fails.
            let Some(uses) = ring.settle(slot, false).filter(|uses| uses.left() > 0) else { continue };
            let stamp = Stamp::load(ring.stamp(slot));
            let is_gone = match stamp.holder() {
                Some(holder) => !ring.table.is_alive(holder),
                None => !stamp.is_ready() || ring.ticket(slot).load(Relaxed) < oldest,
            };
            Stamp::end_reads();
            if is_gone && stamp.is_current(ring.stamp(slot)) {
                let _ = ring.uses(slot).compare_exchange(uses.0, uses.with_left(0).0, SeqCst, SeqCst);
            }
        }
        self.recount(slots.iter().map(|&slot| slot as usize));
    }

    /// After a power loss a word may be older or newer than its row. An older one never saw the row read.
    pub(super) fn recover(&self, stale: &impl Fn() -> bool) {
        let ring = self.ring;
        for slot in 0..ring.capacity as usize {
            let (uses, row) = (Uses(ring.uses(slot).load(SeqCst)), ring.observe(slot, 0));
            let generation = row.map(|row| ring.generation(row.ticket));
            let wanted = match generation {
                // Its ticket may be given out again.
                None => Uses(0),
                Some(own) if !is_guarded(uses.0) => Uses::new(own, self.rules.uses),
                Some(own) if uses.belongs_to(own) => uses,
                Some(own) => Uses::new(own, if uses.is_after(own) { 0 } else { self.rules.uses }),
            };
            if wanted != uses && stale() {
                let _ = ring.uses(slot).compare_exchange(uses.0, wanted.0, SeqCst, SeqCst);
            }
            if row.is_some() && ring.layout.group != 0 {
                let arrival = ring.word(slot, ring.layout.group + 8).load(Relaxed);
                ring.header.consumers.arrivals.fetch_max(arrival.saturating_add(1), SeqCst);
            }
        }
    }

    /// What is wrong with the words of the first `slots` slots, or, if nothing `is_changing`, with their counts.
    pub(super) fn fault(&self, slots: usize, is_changing: impl Fn() -> bool) -> Option<String> {
        let (ring, passes) = (self.ring, &self.ring.header.consumers.passes);
        if let Some(slot) = (0..slots).find(|&slot| !is_guarded(ring.uses(slot).load(Relaxed))) {
            return Some(format!("slot {slot} has a damaged count of uses"));
        }
        let (before, was_changing) = (passes.load(SeqCst), is_changing());
        let adds_up = (0..self.depth()).all(|level| {
            (0..slots.div_ceil(16 << (4 * level)))
                .all(|node| self.node(level, node).load(Relaxed) == self.sum(level, node))
        });
        (!adds_up && !was_changing && !is_changing() && before == passes.load(SeqCst))
            .then(|| "the count of unread rows does not match the rows".into())
    }

    /// The state of a ticket that has been claimed.
    #[inline]
    pub fn state(&self, ticket: u64) -> State {
        let (ring, ticket) = (self.ring, Ticket(ticket));
        match ring.state_of(ring.slot_of(ticket), ring.generation(ticket)) {
            _ if ticket.0 < ring.window().start => State::Spent,
            Some(state) => state,
            None if self.rules.reuses_slots => State::Spent,
            None => State::Coming,
        }
    }
}

impl Levels for Stock<'_> {
    const SHIFT: u32 = 4;

    fn depth(&self) -> usize {
        self.ring.body.levels.len()
    }

    #[inline(always)]
    fn recompute(&self, level: usize, nodes: &[u32], mut changed: impl FnMut(u32)) {
        for &node in nodes {
            let (word, sum) = (self.node(level, node as usize), self.sum(level, node as usize));
            if word.load(Relaxed) != sum {
                fail_point!("stock.node_computed");
                word.store(sum, Relaxed);
                changed(node);
            }
        }
    }
}
