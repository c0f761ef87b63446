//! Making the priority tree's leaves agree with the rows, after rows have gone or a writer has died.

use std::sync::atomic::Ordering::*;

use super::ring::{Pick, Ring, Ticket};
use super::stamp::Stamp;
use super::tree::Leaf;

impl Ring<'_> {
    /// Gives each of these slots a leaf if it holds a live row, and none if not. Safe beside any other
    /// change. The caller's seat must be flagged busy.
    pub fn reconcile(&self, slots: &[u32]) {
        self.stock().inspect(|stock| stock.reconcile(slots));
        let Some(tree) = self.tree() else { return };
        // With the fence that follows a publication: either this sees the row, or its writer sees the window.
        std::sync::atomic::fence(SeqCst);
        let oldest = self.window().start;
        for slot in slots.iter().map(|&slot| slot as usize) {
            // The leaf first: if a writer comes in between, the exchange below fails.
            let (leaf, stamp) = (tree.load(slot), Stamp::load(self.stamp(slot)));
            let ticket = Ticket(self.ticket(slot).load(Relaxed));
            let wanted = match stamp.holder() {
                Some(holder) if self.table.is_alive(holder) => continue,
                _ if !stamp.is_ready() || ticket.0 < oldest => Leaf(0),
                _ if self.is_spent(Pick { slot, ticket, stamp }) => Leaf(0),
                _ if leaf.belongs_to(self.generation(ticket))
                    && leaf.priority().is_some_and(f32::is_finite) =>
                {
                    continue;
                }
                _ => Leaf::new(self.generation(ticket), 1.0),
            };
            Stamp::end_reads();
            if wanted != leaf && stamp.is_current(self.stamp(slot)) {
                fail_point!("reconcile.decided");
                let _ = tree.leaf(slot).compare_exchange(leaf.0, wanted.0, SeqCst, Relaxed);
                fail_point!("reconcile.leaf_set");
                if wanted != Leaf(0) && ticket.0 < self.window().start {
                    let _ = tree.leaf(slot).compare_exchange(wanted.0, 0, SeqCst, Relaxed);
                }
            }
        }
        tree.refresh(slots);
    }

    /// `reconcile` for the first `slots` slots.
    pub fn rebuild_priorities(&self, slots: usize) {
        if self.tree().is_some() || self.layout.uses != 0 {
            for start in (0..slots).step_by(4096) {
                self.reconcile(&(start as u32..slots.min(start + 4096) as u32).collect::<Vec<_>>());
            }
        }
    }
}
