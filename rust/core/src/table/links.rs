//! The links between the rows of an episode, and from its last row to the first of its stream's next one. Each is
//! checked by ticket when it is followed.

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
    /// It starts its episode, and this is the step that its environment took before the reset.
    Reset(Ticket),
}

/// How many tickets back a row's previous one is: zero for none, and with the top bit if a reset came between.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Back(pub u32);

impl Back {
    pub const UNKNOWN: Self = Self(u32::MAX);
    const RESET: u32 = 1 << 31;

    fn new(row: Ticket, before: Before) -> Self {
        // A distance that does not fit is longer than any table, so that row is gone either way.
        let from = |previous: Ticket| u32::try_from(row.0 - previous.0).ok().filter(|&far| far < Self::RESET);
        match before {
            Before::Nothing => Self(0),
            Before::Unknown => Self::UNKNOWN,
            Before::Row(previous) => from(previous).map_or(Self::UNKNOWN, Self),
            Before::Reset(previous) => from(previous)
                .map(|far| Self(far | Self::RESET))
                .filter(|back| back.is_start())
                .unwrap_or(Self(0)),
        }
    }

    #[inline(always)]
    fn is_start(self) -> bool {
        self.0 == 0 || (self.0 >= Self::RESET && self != Self::UNKNOWN)
    }

    /// To the stream's previous row, in this episode or the one before.
    pub fn distance(self) -> u64 {
        (self.0 & !Self::RESET).into()
    }

    /// What it becomes where that row is lost.
    pub fn broken(self) -> Self {
        if self.is_start() { Self(0) } else { Self::UNKNOWN }
    }
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn next_word(&self, slot: usize) -> &'a AtomicU64 {
        self.word(slot, self.layout.next)
    }

    /// Whether it has links, in its slots or beside them.
    #[inline(always)]
    pub fn has_links(&self) -> bool {
        self.layout.next != 0 || self.overlay.is_some()
    }

    /// False for a row whose links are kept beside its slot, until they have been worked out.
    pub fn is_linked(&self, row: Pick) -> bool {
        self.overlay.is_none_or(|overlay| overlay.get(row.slot, self.generation(row.ticket)).is_some())
    }

    /// The `next` word and the distance back of a row whose slot has neither.
    fn overlaid(&self, slot: usize) -> (u64, u32) {
        let ticket = Ticket(self.ticket(slot).load(Relaxed));
        let known = self.overlay.and_then(|overlay| overlay.get(slot, self.generation(ticket)));
        known.unwrap_or_else(|| (Next::Open(ticket).encode(), Back::UNKNOWN.0))
    }

    /// The `next` word. After an episode's end it has a distance and no ticket, so a copy can keep it as it is.
    #[inline(always)]
    pub fn next_bits(&self, slot: usize) -> u64 {
        if self.layout.next != 0 { self.next_word(slot).load(Acquire) } else { self.overlaid(slot).0 }
    }

    #[inline(always)]
    pub fn next(&self, slot: usize) -> Next {
        Next::decode(self.next_bits(slot))
    }

    /// Where a slot keeps its [`Back`].
    #[inline(always)]
    pub fn back(&self, slot: usize) -> &'a AtomicU32 {
        self.map.at(self.at(slot, self.layout.check + 4))
    }

    #[inline(always)]
    pub fn back_of(&self, slot: usize) -> Back {
        Back(if self.layout.next != 0 { self.back(slot).load(Relaxed) } else { self.overlaid(slot).1 })
    }

    /// Sets the links of a row that is being written.
    pub fn start_links(&self, held: Pick, before: Before, ends: bool) {
        self.back(held.slot).store(Back::new(held.ticket, before).0, Relaxed);
        let next = if ends { Next::End } else { Next::Open(held.ticket) };
        self.next_word(held.slot).store(next.encode(), Relaxed);
    }

    /// Says what follows the row `ticket`, if that row is still there.
    pub fn close_link(&self, ticket: Ticket, next: Next) {
        fail_point!("link.closing");
        let word = self.next_word(self.slot_of(ticket));
        let _ = word.compare_exchange(Next::Open(ticket).encode(), next.encode(), AcqRel, Relaxed);
    }

    /// Leads to a committed row of a queue from the step before it, if its writer has not got that far. Only the
    /// writer knows whether it repeats that step's `next` values, so those are kept.
    #[inline]
    pub fn finish_link(&self, ticket: Ticket) {
        if self.layout.next != 0
            && let Some(row) = self.find(ticket, 0)
            && let Some(previous) = self.previous_ticket(row)
            && self.next(self.slot_of(previous)) == Next::Open(previous)
            && self.table.writable
            && self.is_intact(&[row])
        {
            self.close_link(previous, Next::Row { ticket, same: false });
        }
    }

    /// Ends the episode at the row `last`, if that is still there, and says that its stream goes on at `first`.
    ///
    /// If the slot gets a new row just now, the link may land on that. It then leads to no row that leads back.
    pub fn link_across(&self, last: Ticket, first: Ticket) {
        let (slot, distance) = (self.slot_of(last), first.0 - last.0);
        let seen = self.next_word(slot).load(Acquire);
        let is_free = seen == Next::End.encode() || seen == Next::Open(last).encode();
        if is_free && distance < self.capacity && self.ticket(slot).load(Relaxed) == last.0 {
            fail_point!("link.crossing");
            let _ = self.next_word(slot).compare_exchange(seen, guard(distance << 2), AcqRel, Relaxed);
        }
    }

    /// The row that is `distance` tickets later, if it leads back here with this `flag`.
    #[inline(always)]
    fn later(&self, row: Pick, distance: u64, flag: u32, oldest: u64) -> Option<Pick> {
        let slot =
            row.slot + Some(distance).filter(|distance| (1..self.capacity).contains(distance))? as usize;
        let slot = if slot < self.capacity as usize { slot } else { slot - self.capacity as usize };
        self.observe(slot, oldest).filter(|next| {
            next.ticket.0 == row.ticket.0.wrapping_add(distance)
                && self.back_of(slot).0 == distance as u32 | flag
        })
    }

    /// The next step of its episode.
    #[inline(always)]
    pub fn successor(&self, row: Pick, oldest: u64) -> Option<Pick> {
        let Next::Row { ticket, .. } = self.next(row.slot) else { return None };
        self.later(row, ticket.0.checked_sub(row.ticket.0)?, 0, oldest)
    }

    /// The first row of the episode that its environment played next, if this row is the last of one.
    pub fn after_reset(&self, row: Pick, oldest: u64) -> Option<Pick> {
        let word = Some(self.next_bits(row.slot)).filter(|&word| Next::decode(word) == Next::End)?;
        self.later(row, word >> 10, Back::RESET, oldest)
    }

    #[inline(always)]
    pub fn starts_episode(&self, row: Pick) -> bool {
        self.back_of(row.slot).is_start()
    }

    /// The ticket of the step before it in its episode, whether or not that row can be read now.
    #[inline(always)]
    pub fn previous_ticket(&self, row: Pick) -> Option<Ticket> {
        let Back(distance @ 1..Back::RESET) = self.back_of(row.slot) else { return None };
        row.ticket.0.checked_sub(distance.into()).map(Ticket)
    }

    pub fn predecessor(&self, row: Pick, oldest: u64) -> Option<Pick> {
        self.find(self.previous_ticket(row)?, oldest)
    }

    /// The last row of the episode that its environment played before, if this row is the first of one.
    pub fn before_reset(&self, row: Pick, oldest: u64) -> Option<Pick> {
        let back = Some(self.back_of(row.slot)).filter(|back| back.is_start() && back.0 != 0)?;
        self.find(Ticket(row.ticket.0.checked_sub(back.distance())?), oldest)
    }
}
