//! Keeping a heterogeneous table within `max_bytes`.
//!
//! Each row records the bytes written before it, so the bytes from it to the head are one
//! subtraction. What a killed writer added is thus forgotten once the rows before it have gone.

use std::sync::atomic::Ordering::*;

use super::arena::Blob;
use super::ring::{Ring, Ticket};

impl Ring<'_> {
    /// What a row with this blob counts towards the budget. A key frame counts only in the row that brought it.
    pub fn budgeted(&self, slot: usize, blob: Blob) -> u32 {
        blob.len.saturating_add(if self.layout.packs > 0 { self.packed(slot, 0).value.len } else { 0 })
    }

    /// Adds a row that is being written to the total, and records in it the total before.
    #[inline]
    pub fn count_bytes(&self, slot: usize, blob: Blob) {
        if self.layout.bytes_before != 0 {
            let before = self.header.bytes.fetch_add(self.budgeted(slot, blob).into(), Relaxed);
            fail_point!("budget.counted");
            self.word(slot, self.layout.bytes_before).store(before, Relaxed);
        }
    }

    /// Accounts for rows that have grown by so many bytes, in one pass over the rows up to the newest of them.
    pub fn recount_bytes(&self, mut grown: Vec<(Ticket, i64)>) {
        grown.retain(|&(_, growth)| growth != 0 && self.layout.bytes_before != 0);
        grown.sort_unstable();
        let (mut from, mut growth) =
            (self.window().start, grown.iter().map(|&(_, growth)| growth).sum::<i64>());
        for (ticket, own) in grown {
            for older in from..=ticket.0 {
                self.word(self.slot_of(Ticket(older)), self.layout.bytes_before)
                    .fetch_sub(growth as u64, Relaxed);
            }
            fail_point!("budget.recounted");
            (from, growth) = (from.max(ticket.0 + 1), growth - own);
        }
    }

    /// Expires the oldest rows until the rest fit the budget. The caller's seat must be flagged busy.
    pub fn evict(&self) {
        let Some(budget) = self.body.schema.settings.max_bytes else { return };
        let (total, window) = (self.header.bytes.load(Relaxed), self.window());
        let last = (window.clone().filter_map(|ticket| self.find(Ticket(ticket), 0)))
            .take_while(|row| {
                let from_here =
                    total.wrapping_sub(self.word(row.slot, self.layout.bytes_before).load(Relaxed));
                i128::from(from_here as i64) > i128::from(budget)
            })
            .last();
        if let Some(last) = last {
            fail_point!("evict.decided");
            self.header.evicted.raise(last.ticket.0 + 1);
            fail_point!("evict.expired");
            let slots = (window.start..=last.ticket.0).map(|ticket| self.slot_of(Ticket(ticket)) as u32);
            self.reconcile(&slots.collect::<Vec<_>>());
        }
    }
}
