//! Seats: how a process knows that another has died, without trusting process ids or clocks.
//!
//! A process that changes rows or priorities locks one byte of the file for as long as it lives. The kernel
//! releases the lock at its death, and only then.

use super::file::Table;
use super::header::Seat;
use super::local::Seating;
use super::stamp::{Holder, SEATS};
use crate::error::{During, Result};
use crate::fork::lock;
use crate::os::{self, Lock, Locks};
use crate::sync::{AtomicU64, Ordering::*};

pub(super) const ONE_CHANGE: u64 = 1 << 40;

/// Flags a change as under way. If the process dies before it drops, somebody repairs the table.
pub(crate) struct Busy<'a> {
    word: &'a AtomicU64,
    amount: u64,
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.word.fetch_sub(self.amount, SeqCst);
    }
}

impl Table {
    pub(super) fn seating(&self) -> &Seating {
        &self.local.get().seating
    }

    pub(crate) fn seats(&self) -> &[Seat] {
        let header = self.header();
        &header.seats[..SEATS.min(header.seats_used.load(Acquire) as usize)]
    }

    pub(super) fn set_lock(&self, seat: usize, wanted: bool) -> Result<bool> {
        let action = || "Cannot lock a seat of the table".to_string();
        let (locks, seats) = &mut *lock(&self.seating().held);
        let locks = match locks {
            Some(locks) => locks,
            None => locks.insert(Locks::new(&self.file).during(action)?),
        };
        if wanted && seats.contains(&seat) {
            return Ok(false);
        }
        let kind = if wanted { Lock::Exclusive } else { Lock::Released };
        let done = os::try_lock(locks.file(&self.file), super::locks::seat(seat), kind).during(action)?;
        seats.retain(|&held| held != seat);
        seats.extend((wanted && done).then_some(seat));
        Ok(done)
    }

    pub(super) fn is_occupied(&self, seat: usize) -> bool {
        lock(&self.seating().held).1.contains(&seat) || os::is_locked(&self.file, super::locks::seat(seat))
    }

    pub(crate) fn is_alive(&self, holder: Holder) -> bool {
        let incarnation = self.header().seats[holder.seat].incarnation.load(Acquire);
        holder == Holder::new(holder.seat, incarnation) && self.is_occupied(holder.seat)
    }

    /// Flags a change that holds `tickets` unpublished tickets.
    #[inline]
    pub(crate) fn busy(&self, holder: Holder, tickets: usize) -> Busy<'_> {
        let (word, amount) = (&self.header().seats[holder.seat].busy, ONE_CHANGE + tickets as u64);
        word.fetch_add(amount, SeqCst);
        Busy { word, amount }
    }

    /// How many live processes hold a seat, this one included.
    pub fn live_writers(&self) -> usize {
        (0..self.seats().len()).filter(|&seat| self.is_occupied(seat)).count()
    }
}
