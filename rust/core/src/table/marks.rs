//! Reading a row's word of uses, and removing its mark, by the protocol in `uses`.

use super::ring::Ring;
use super::stamp::Holder;
use super::uses::{Change, Decision, Outcome, Uses};
use crate::sync::{AtomicU64, Ordering::*};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    /// Its write has not ended.
    Coming,
    Unread,
    /// It has been used up, or will never come. This is final.
    Spent,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn uses(&self, slot: usize) -> &'a AtomicU64 {
        self.map.word(self.layout.uses + 8 * slot)
    }

    /// The slot's word as its mark's decision leaves it, or while that is open as it is.
    #[inline(always)]
    pub(super) fn decided_uses(&self, slot: usize) -> Uses {
        loop {
            let uses = Uses(self.uses(slot).load(SeqCst));
            let Some(mark) = uses.mark() else { return uses };
            let outcome = Decision(self.header.seats[mark.seat].decision.load(SeqCst)).outcome(mark);
            match outcome {
                Some(Outcome::Open) => return uses,
                Some(outcome) => return uses.decided(mark.change, outcome == Outcome::Committed),
                // Only a power loss leaves a mark without its decision. Neither kind then costs the row.
                None if self.uses(slot).load(SeqCst) == uses.0 => return uses.with_left(uses.left()),
                None => {}
            }
        }
    }

    /// None if the slot's word is another generation's.
    #[inline(always)]
    pub fn state_of(&self, slot: usize, generation: u64) -> Option<State> {
        let uses = self.decided_uses(slot);
        uses.belongs_to(generation).then(|| match uses.mark() {
            Some(mark) if mark.change == Change::Birth => State::Coming,
            _ if uses.left() == 0 => State::Spent,
            _ => State::Unread,
        })
    }

    /// Removes the slot's mark, and returns its word. A live process's open decision is aborted if `overrules`,
    /// and otherwise gives None.
    #[inline]
    pub fn settle(&self, slot: usize, overrules: bool) -> Option<Uses> {
        let word = self.uses(slot);
        loop {
            let uses = Uses(word.load(SeqCst));
            let Some(mark) = uses.mark() else { return Some(uses) };
            let place = &self.header.seats[mark.seat].decision;
            let decision = Decision(place.load(SeqCst));
            let decided = match decision.outcome(mark) {
                Some(Outcome::Open) => {
                    if !overrules && self.table.is_alive(Holder::new(mark.seat, decision.incarnation())) {
                        return None;
                    }
                    let _ =
                        place.compare_exchange(decision.0, decision.with(Outcome::Aborted).0, SeqCst, SeqCst);
                    continue;
                }
                Some(outcome) => uses.decided(mark.change, outcome == Outcome::Committed),
                None => uses.with_left(uses.left()),
            };
            fail_point!("uses.settling");
            let _ = word.compare_exchange(uses.0, decided.0, SeqCst, SeqCst);
        }
    }
}
