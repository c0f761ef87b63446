//! Choosing slots in a table whose new rows take the place of spent ones.
//!
//! The window only covers the slots that have been used. A row has the ticket of the one before it in its slot plus
//! the capacity, as in a ranked table.

use std::collections::HashSet;
use std::sync::atomic::Ordering::*;

use crate::table::follow::Entries;
use crate::table::ring::{Pick, Ticket};
use crate::table::stamp::{Holder, Stamp};
use crate::table::stock::Stock;

/// A slot that has been taken, and still has its old ticket and bytes.
#[derive(Clone, Copy)]
struct Taken {
    slot: usize,
    seen: Stamp,
    held: Stamp,
}

/// The search of one write.
pub(super) struct Reuse<'a> {
    stock: Stock<'a>,
    /// How many slots, from the window's first on, it has looked at.
    searched: usize,
    /// Slots that the write has filled, which it overwrites last, and how many of its rows they are.
    own: (HashSet<usize>, usize),
}

impl<'a> Reuse<'a> {
    pub fn new(stock: Stock<'a>) -> Self {
        Self { stock, searched: 0, own: Default::default() }
    }

    /// Takes the slot if nobody holds it, and if it has no unread row or `overwrites`.
    fn take(&self, slot: usize, holder: Holder, overwrites: bool) -> Option<Taken> {
        let ring = self.stock.ring;
        // The stamp first: a row that arrives after this fails the exchange.
        let seen = Stamp::load(ring.stamp(slot));
        let has_row = || seen.is_ready() && ring.ticket(slot).load(Relaxed) >= ring.window().start;
        let is_free = || ring.settle(slot, false).is_some_and(|uses| uses.left() == 0 || !has_row());
        if seen.holder().is_some_and(|other| ring.table.is_alive(other)) || !(overwrites || is_free()) {
            return None;
        }
        let held = seen.take(ring.stamp(slot), holder)?;
        fail_point!("reuse.slot_held");
        Some(Taken { slot, seen, held })
    }

    /// Takes up to `count` free slots, the first ones of the window before unused ones.
    fn take_free(&mut self, holder: Holder, count: usize) -> Vec<Taken> {
        let (ring, window, mut taken) =
            (self.stock.ring, self.stock.ring.window(), Vec::with_capacity(count));
        while taken.len() < count && self.searched < ring.capacity as usize {
            let ticket = window.start + self.searched as u64;
            let slot = ring.slot_of(Ticket(ticket));
            let run = (self.stock.full_run(slot) as u64).min(window.end.saturating_sub(ticket)) as usize;
            self.searched += run.max(1);
            taken.extend((run == 0).then(|| self.take(slot, holder, false)).flatten());
        }
        taken
    }

    /// Gives the slots their new tickets, and brings them into the window.
    fn number(&self, taken: &[Taken], held: &mut Vec<Pick>) {
        let (ring, header) = (self.stock.ring, self.stock.ring.header);
        let (window, mut end, mut opened) = (ring.window(), 0, 0);
        held.clear();
        for &Taken { slot, seen, held: stamp } in taken {
            let (first, last) =
                (ring.ticket_in_lap(slot, window.start), ring.last_ticket(slot, seen, window.start));
            (end, opened) = (end.max(first + 1), opened + u64::from(first >= window.end));
            held.push(Pick { slot, ticket: Ticket(last.map_or(first, |last| last + ring.capacity)), stamp });
        }
        let Some(highest) = held.iter().map(|row| row.ticket.0).max() else { return };
        header.highest.raise(highest + 1);
        header.slots_touched.fetch_max(held.iter().map(|row| row.slot as u64 + 1).max().unwrap_or(0), SeqCst);
        if opened > 0 {
            header.consumers.cursor.store(0, Relaxed);
            header.head.fetch_max(end, SeqCst);
            if end - window.end > opened {
                ring.note_holes(end);
            }
        }
        fail_point!("reuse.window_grown");
        std::sync::atomic::fence(SeqCst);
        // An emptying that has not seen these tickets may have put its origin below them.
        let is_emptied = ring.window().start != window.start;
        for row in held {
            if is_emptied {
                row.ticket = Ticket(row.slot as u64);
            } else if row.ticket.0 >= window.start + ring.capacity {
                ring.note_change(row.slot, Entries::ALL);
            }
            ring.ticket(row.slot).store(row.ticket.0, Relaxed);
        }
    }

    /// Takes up to `count` slots: free ones, and then those of unread rows in turn. `written` are the write's so far.
    pub fn take_any(&mut self, holder: Holder, count: usize, written: &[u64], held: &mut Vec<Pick>) {
        let (ring, mut taken) = (self.stock.ring, self.take_free(holder, count));
        if taken.is_empty() {
            self.own.0.extend(written[self.own.1..].iter().map(|&slot| slot as usize));
            self.own.1 = written.len();
            let is_lapping = self.own.0.len() + count > ring.capacity as usize;
            for _ in 0..ring.capacity {
                let turn = ring.header.consumers.cursor.fetch_add(1, Relaxed) % ring.capacity;
                let slot = ring.slot_of(Ticket(ring.window().start + turn));
                let is_spared = self.own.0.contains(&slot) && self.own.0.len() < ring.capacity as usize;
                taken.extend((!is_spared).then(|| self.take(slot, holder, true)).flatten());
                if taken.len() == count {
                    break;
                }
            }
            if is_lapping || taken.is_empty() {
                self.own.0.clear();
            }
        }
        self.number(&taken, held);
    }

    /// Takes `count` free slots, or none. The error is how many there were.
    pub fn take_all(&mut self, holder: Holder, count: usize, held: &mut Vec<Pick>) -> Result<(), usize> {
        let (ring, taken) = (self.stock.ring, self.take_free(holder, count));
        if taken.len() == count {
            self.number(&taken, held);
            return Ok(());
        }
        for &Taken { slot, seen, held } in &taken {
            match seen.is_ready() {
                true => held.publish(ring.stamp(slot)),
                false => _ = held.free(ring.stamp(slot)),
            }
        }
        Err(taken.len())
    }
}
