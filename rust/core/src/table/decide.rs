//! Making a decision: using up rows, or putting them into a queue, all or none. `uses` has the protocol.

use std::sync::MutexGuard;
use std::time::Duration;

use super::file::Table;
use super::patience::Patience;
use super::ring::Ticket;
use super::stamp::Holder;
use super::stock::Stock;
use super::uses::{Change, Decision, Mark, Outcome, Uses};
use crate::error::Result;
use crate::fork::lock;
use crate::sync::{AtomicU64, Ordering::*};

/// How long another's open decision is given to end before it is aborted.
const COURTESY: Duration = Duration::from_micros(500);

/// The rows that a batch uses, until [`Table::consume`] makes that so. Empty if its table does not consume.
#[derive(Default)]
pub struct Claim(pub(crate) Vec<u64>);

/// An open decision. The seat must be flagged busy until it has ended.
pub(crate) struct Deciding<'a> {
    stock: Stock<'a>,
    place: &'a AtomicU64,
    open: Decision,
    mark: Mark,
    marked: Vec<(usize, Uses)>,
    _alone: MutexGuard<'a, ()>,
}

impl<'a> Deciding<'a> {
    pub fn open(stock: Stock<'a>, holder: Holder, change: Change, rows: usize) -> Self {
        let (seat, alone) =
            (&stock.ring.header.seats[holder.seat], lock(&stock.ring.table.consumer.get().deciding));
        let open = Decision(seat.decision.load(SeqCst)).next(seat.incarnation.load(SeqCst));
        seat.decision.store(open.0, SeqCst);
        fail_point!("decision.opened");
        let (mark, marked) = (open.mark(change, holder.seat), Vec::with_capacity(rows));
        Self { stock, place: &seat.decision, open, mark, marked, _alone: alone }
    }

    /// Replaces the slot's word by `new` with the decision's mark, if it is still as it was `seen`.
    #[inline(always)]
    pub fn mark(&mut self, slot: usize, seen: Uses, new: Uses) -> bool {
        let new = new.marked(self.mark);
        let is_marked = self.stock.ring.uses(slot).compare_exchange(seen.0, new.0, SeqCst, SeqCst).is_ok();
        if is_marked {
            self.marked.push((slot, new));
            fail_point!("decision.row_marked");
        }
        is_marked
    }

    /// Commits if that is `wanted` and nobody has aborted the decision, and says whether it did.
    pub fn end(self, wanted: bool) -> bool {
        let end = self.open.with(if wanted { Outcome::Committed } else { Outcome::Aborted });
        fail_point!("decision.ending");
        let is_committed = self.place.compare_exchange(self.open.0, end.0, SeqCst, SeqCst).is_ok() && wanted;
        fail_point!("decision.ended");
        for &(slot, uses) in &self.marked {
            let decided = uses.decided(self.mark.change, is_committed);
            let _ = self.stock.ring.uses(slot).compare_exchange(uses.0, decided.0, SeqCst, SeqCst);
            fail_point!("decision.mark_removed");
        }
        self.stock.recount(self.marked.iter().map(|&(slot, _)| slot));
        is_committed
    }
}

impl Stock<'_> {
    /// Takes one use from each of these rows. False, with nothing changed, if one has none left.
    pub fn spend(&self, tickets: &[u64]) -> Result<bool> {
        let (ring, holder) = (self.ring, self.ring.table.holder()?);
        let _busy = ring.table.busy(holder, 0);
        let mut deciding = Deciding::open(*self, holder, Change::Use, tickets.len());
        let mut patience = Patience::new(COURTESY);
        let has_all = tickets.iter().all(|&ticket| {
            let (slot, generation) = (ring.slot_of(Ticket(ticket)), ring.generation(Ticket(ticket)));
            loop {
                // A row that is listed twice is used once.
                if Uses(ring.uses(slot).load(SeqCst)).mark() == Some(deciding.mark) {
                    break true;
                }
                let settled = ring.settle(slot, false).or_else(|| ring.settle(slot, !patience.pauses()));
                match settled {
                    Some(uses) if uses.left() == 0 || !uses.belongs_to(generation) => break false,
                    Some(uses) if deciding.mark(slot, uses, uses) => break true,
                    _ => {}
                }
            }
        });
        let is_committed = deciding.end(has_all);
        if is_committed && ring.tree().is_some() {
            ring.reconcile(
                &tickets.iter().map(|&ticket| ring.slot_of(Ticket(ticket)) as u32).collect::<Vec<_>>(),
            );
        }
        Ok(is_committed)
    }

    /// Spends rows that nobody gets, and adds them to `count`.
    pub fn discard(&self, tickets: &[u64], count: &AtomicU64) -> Result<bool> {
        let is_done = tickets.is_empty() || self.spend(tickets)?;
        if is_done && !tickets.is_empty() {
            count.fetch_add(tickets.len() as u64, Relaxed);
        }
        Ok(is_done)
    }
}

impl Table {
    /// Uses the rows of a batch. False if another reader was first: nothing has changed, and the batch is void.
    pub fn consume(&self, claim: &Claim) -> Result<bool> {
        match self.ring()?.and_then(|ring| ring.stock()) {
            Some(stock) if !claim.0.is_empty() => stock.spend(&claim.0),
            _ => Ok(true),
        }
    }

    /// `len`, less the rows that have been consumed.
    pub fn unread(&self) -> Result<u64> {
        let Some(stock) = self.ring()?.and_then(|ring| ring.stock()) else { return self.len() };
        self.repair()?;
        Ok(stock.len() as u64)
    }

    /// Whether its first write has made it a table that consumes.
    pub fn consumes(&self) -> bool {
        self.body().is_ok_and(|body| body.is_some_and(|body| body.schema.layout.uses != 0))
    }

    /// The rows that a queue has passed over as stale, and those that it could never have given.
    pub fn skipped(&self) -> (u64, u64) {
        let counts = &self.header().consumers;
        (counts.stale.load(Relaxed), counts.dropped.load(Relaxed))
    }
}
