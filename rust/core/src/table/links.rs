//! The links between the rows of an episode. Each is checked by ticket when it is followed.

use std::sync::atomic::AtomicU32;

use super::guarded::guard;
use super::ring::{Pick, Ring, Ticket};
use crate::sync::{AtomicU64, Ordering::*};

/// What comes after a row. It starts as `Open` or `End`, and `Open` changes at most once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Next {
    /// Not written yet. It names the row itself, so that a late link cannot land on the slot's next row.
    Open(Ticket),
    End,
    /// `same`: that row holds this one's `next` values, so this one's blob is garbage.
    Row {
        ticket: Ticket,
        same: bool,
    },
}

impl Next {
    pub fn encode(self) -> u64 {
        guard(match self {
            Self::End => 0,
            Self::Open(own) => own.0 << 2 | 1,
            Self::Row { ticket, same } => ticket.0 << 2 | 2 | u64::from(same),
        })
    }

    #[inline(always)]
    pub fn decode(word: u64) -> Self {
        let ticket = Ticket(word >> 10);
        match word >> 8 & 3 {
            0 => Self::End,
            1 => Self::Open(ticket),
            state => Self::Row { ticket, same: state == 3 },
        }
    }
}

/// What comes before a row that is being written.
#[derive(Clone, Copy)]
pub(crate) enum Before {
    /// It starts its episode.
    Nothing,
    /// Perhaps a step that the table does not have, so no stack of frames may treat it as a start.
    Unknown,
    Row(Ticket),
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn next_word(&self, slot: usize) -> &'a AtomicU64 {
        self.word(slot, self.layout.next)
    }

    #[inline(always)]
    pub fn next(&self, slot: usize) -> Next {
        Next::decode(self.next_word(slot).load(Acquire))
    }

    /// How many tickets back the previous row of the episode is. Zero in an episode's first row.
    #[inline(always)]
    pub fn back(&self, slot: usize) -> &'a AtomicU32 {
        self.map.at(self.at(slot, self.layout.check + 4))
    }

    /// Sets the links of a row that is being written.
    pub fn start_links(&self, held: Pick, before: Before, ends: bool) {
        // A distance that does not fit is longer than any table, so that row is gone either way.
        let back = match before {
            Before::Nothing => 0,
            Before::Unknown => u32::MAX,
            Before::Row(previous) => u32::try_from(held.ticket.0 - previous.0).unwrap_or(u32::MAX),
        };
        self.back(held.slot).store(back, Relaxed);
        let next = if ends { Next::End } else { Next::Open(held.ticket) };
        self.next_word(held.slot).store(next.encode(), Relaxed);
    }

    /// Says what follows the row `ticket`, if that row is still there.
    pub fn close_link(&self, ticket: Ticket, next: Next) {
        fail_point!("link.closing");
        let word = self.next_word(self.slot_of(ticket));
        let _ = word.compare_exchange(Next::Open(ticket).encode(), next.encode(), AcqRel, Relaxed);
    }

    #[inline(always)]
    pub fn successor(&self, row: Pick, oldest: u64) -> Option<Pick> {
        let Next::Row { ticket, .. } = self.next(row.slot) else { return None };
        let distance =
            ticket.0.checked_sub(row.ticket.0).filter(|distance| (1..self.capacity).contains(distance))?;
        let slot = row.slot + distance as usize;
        let slot = if slot < self.capacity as usize { slot } else { slot - self.capacity as usize };
        self.observe(slot, oldest)
            .filter(|next| next.ticket == ticket && u64::from(self.back(slot).load(Relaxed)) == distance)
    }

    pub fn starts_episode(&self, row: Pick) -> bool {
        self.back(row.slot).load(Relaxed) == 0
    }

    pub fn predecessor(&self, row: Pick, oldest: u64) -> Option<Pick> {
        let back = u64::from(self.back(row.slot).load(Relaxed));
        self.find(Ticket(row.ticket.0.checked_sub(back).filter(|_| back > 0)?), oldest)
    }
}
