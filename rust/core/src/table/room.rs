//! Whether a queue has room for a write.
//!
//! A plain queue is the ring, and its head passes only tickets that are spent. One whose write is still in flight
//! is given a moment, and is then spent for its writer, who finds that out at the commit and writes again. A
//! grouped queue has no such order to keep: any spent slot will do.

use std::ops::Range;
use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

use super::file::Table;
use super::marks::State;
use super::ring::Ticket;
use super::stamp::Stamp;
use super::stock::Stock;
use super::uses::Uses;
use crate::error::{Error, Result};
use crate::fork::lock;

/// How long a live writer's tickets may hold up another.
const GRACE: Duration = Duration::from_millis(100);

impl Stock<'_> {
    /// Spends a claimed ticket unless its row has come.
    pub fn void(&self, ticket: u64) {
        let ring = self.ring;
        let (slot, generation) = (ring.slot_of(Ticket(ticket)), ring.generation(Ticket(ticket)));
        // The word before the window: a later ticket's word is there only once this one has expired.
        while let Some(uses) = ring.settle(slot, true)
            && !uses.belongs_to(generation)
            && ticket >= ring.window().start
        {
            fail_point!("ticket.voiding");
            let _ = ring.uses(slot).compare_exchange(uses.0, Uses::new(generation, 0).0, SeqCst, SeqCst);
        }
    }

    /// The tickets that a write of `rows` rows would claim now, with those whose slots it must pass over, and the
    /// tickets that it would push out of the window. None if too few slots can be had.
    fn span(&self, rows: usize) -> Option<(Range<u64>, Range<u64>)> {
        let (ring, window) = (self.ring, self.ring.window());
        let (mut end, mut found, mut slot) = (window.end, 0, ring.slot_of(Ticket(window.end)));
        while found < rows {
            if end - window.end == ring.capacity {
                return None;
            }
            let holder = Stamp::load(ring.stamp(slot)).holder();
            found += usize::from(holder.is_none_or(|holder| !ring.table.is_alive(holder)));
            (end, slot) = (end + 1, if slot + 1 == ring.capacity as usize { 0 } else { slot + 1 });
        }
        Some((window.end..end, window.start..end.saturating_sub(ring.capacity)))
    }

    /// The unread row that keeps `ticket` in the window, if any: itself, or one that has it as an earlier frame.
    #[inline]
    fn keeper(&self, ticket: u64, state: State) -> Option<u64> {
        let (ring, history) = (self.ring, self.rules.queue.as_ref().map_or(0, |queue| queue.history));
        if state == State::Unread || history == 0 || ring.layout.next == 0 {
            return (state == State::Unread).then_some(ticket);
        }
        let later = std::iter::successors(ring.find(Ticket(ticket), 0), |&row| ring.successor(row, 0));
        later.take(history + 1).filter(|&row| ring.is_unread(row)).last().map(|row| row.ticket.0)
    }

    /// The newest unread row of a plain queue that is in the way of a waiting writer.
    pub fn blocker(&self) -> Option<u64> {
        let (window, wanted) = (self.ring.window(), self.ring.header.consumers.wanted.load(Relaxed));
        let end = (window.end + wanted.min(self.ring.capacity)).saturating_sub(self.ring.capacity);
        (window.start..end).filter_map(|ticket| self.keeper(ticket, self.state(ticket))).max()
    }

    /// How many more slots of a grouped queue a waiting writer needs.
    pub fn shortfall(&self) -> usize {
        let wanted = self.ring.header.consumers.wanted.load(Relaxed).min(self.ring.capacity);
        (self.len() + wanted as usize).saturating_sub(self.ring.capacity as usize)
    }

    /// The error of a write of `rows` rows that must wait for `slots` slots. Readers stop waiting for more.
    pub fn full(&self, rows: usize, slots: usize) -> Error {
        self.ring.header.consumers.wanted.store(slots as u64, Relaxed);
        Error::Full(rows)
    }

    /// Whether the write of this ticket has had its moment, or can never end.
    fn is_overdue(&self, ticket: u64) -> Result<bool> {
        let mut obstacle = lock(&self.ring.table.consumer.get().obstacle);
        let (known, since) =
            obstacle.filter(|&(known, _)| known == ticket).unwrap_or((ticket, Instant::now()));
        *obstacle = Some((known, since));
        Ok(since.elapsed() >= GRACE || self.ring.table.repair()?.is_none_or(|pending| pending == 0))
    }

    /// The tickets that a write to a plain queue may claim, if the head is still at their start.
    pub fn room(&self, rows: usize) -> Result<Range<u64>> {
        loop {
            let (tickets, leaving) = self.span(rows).ok_or(Error::Full(rows))?;
            let mut coming = Vec::new();
            for ticket in leaving {
                let state = self.state(ticket);
                if self.keeper(ticket, state).is_some() {
                    return Err(self.full(rows, (tickets.end - tickets.start) as usize));
                }
                coming.extend((state == State::Coming).then_some(ticket));
            }
            let Some(&oldest) = coming.first() else { return Ok(tickets) };
            if !self.is_overdue(oldest)? {
                return Err(Error::Full(rows));
            }
            coming.into_iter().for_each(|ticket| self.void(ticket));
        }
    }

    /// Fails with `Full` if a write to the queue would have to wait.
    pub fn require_room(&self, rows: usize) -> Result<()> {
        let capacity = self.ring.capacity as usize;
        if !self.rules.reuses_slots {
            return self.room(rows).map(drop);
        }
        if self.len() + rows > capacity {
            if self.ring.table.repair()?.is_some() {
                // A reader may have stopped before it counted what it took.
                let _busy = self.ring.table.busy(self.ring.table.holder()?, 0);
                self.reconcile(&(0..self.ring.used() as u32).collect::<Vec<_>>());
            }
            self.drop_orphans()?;
        }
        if self.len() + rows > capacity { Err(self.full(rows, rows)) } else { Ok(()) }
    }
}

impl Table {
    /// Whether it is a queue whose unread rows are in the way of a writer.
    pub fn holds_up_writer(&self) -> Result<bool> {
        let queue = self.ring()?.and_then(|ring| ring.stock()).filter(|stock| stock.rules.queue.is_some());
        Ok(queue.is_some_and(|own| {
            if own.rules.reuses_slots { own.shortfall() > 0 } else { own.blocker().is_some() }
        }))
    }

    /// Whether a write of so many rows could begin now.
    pub fn has_room(&self, rows: usize) -> Result<bool> {
        self.require_writable()?;
        let queue = self.ring()?.and_then(|ring| ring.stock()).filter(|stock| stock.rules.queue.is_some());
        match queue.map_or(Ok(()), |stock| stock.require_room(rows)) {
            Err(Error::Full(_)) => Ok(false),
            other => other.map(|()| true),
        }
    }
}
