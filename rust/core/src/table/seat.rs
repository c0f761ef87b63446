//! Seats: how a process knows that another has died, without trusting process ids or clocks.
//!
//! A process that changes rows or priorities locks one byte of the file for as long as it lives. The kernel
//! releases the lock at its death, and only then.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::Table;
use super::header::Seat;
use super::stamp::{Holder, SEATS};
use crate::error::{During, Error, Result};
use crate::fork::lock;
use crate::os::{self, Lock, Locks};
use crate::sync::{AtomicU64, Ordering::*};

const ONE_CHANGE: u64 = 1 << 40;
const PATROL_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Tenure {
    own: OnceLock<Holder>,
    /// Lets one thread at a time look for the process's seat.
    seating: Mutex<()>,
    /// The lock descriptor and the seats that it holds. The kernel does not keep threads apart.
    held: Mutex<(Option<Locks>, Vec<usize>)>,
    patrolled: Mutex<Option<Instant>>,
}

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
    fn tenure(&self) -> &Tenure {
        &self.local.get().tenure
    }

    pub(crate) fn seats(&self) -> &[Seat] {
        let header = self.header();
        &header.seats[..SEATS.min(header.seats_used.load(Acquire) as usize)]
    }

    /// This process's seat, taken on first use.
    #[inline]
    pub(crate) fn holder(&self) -> Result<Holder> {
        let tenure = self.tenure();
        if let Some(&own) = tenure.own.get() {
            return Ok(own);
        }
        self.require_writable()?;
        let _alone = lock(&tenure.seating);
        for seat in 0..SEATS {
            if let Some(&own) = tenure.own.get() {
                return Ok(own);
            }
            if let Some(holder) = self.occupy(seat)? {
                return Ok(*tenure.own.get_or_init(|| holder));
            }
        }
        Err(Error::Busy(format!("All {SEATS} seats of this table are held by live processes.")))
    }

    fn set_lock(&self, seat: usize, wanted: bool) -> Result<bool> {
        let action = || "Cannot lock a seat of the table".to_string();
        let (locks, seats) = &mut *lock(&self.tenure().held);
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

    /// Takes a seat if it is vacant, and repairs what its last holder left unfinished.
    fn occupy(&self, number: usize) -> Result<Option<Holder>> {
        if !self.set_lock(number, true)? {
            return Ok(None);
        }
        let (header, seat) = (self.header(), &self.header().seats[number]);
        fail_point!("seat.locked");
        header.seats_used.fetch_max(number as u64 + 1, SeqCst);
        // From here on the last holder's stamps count as dead, even if this process stalls.
        let holder = Holder::new(number, seat.incarnation.fetch_add(1, SeqCst).wrapping_add(1));
        fail_point!("seat.taken");
        if seat.busy.load(Acquire) != 0 {
            if let Some(ring) = self.ring()? {
                ring.doubt(ring.window().end);
                fail_point!("repair.doubted");
                seat.busy.store(ONE_CHANGE, SeqCst);
                fail_point!("repair.tickets_dropped");
                ring.rebuild_priorities(ring.touched());
                fail_point!("repair.tree_rebuilt");
            }
            seat.busy.store(0, SeqCst);
        }
        Ok(Some(holder))
    }

    fn is_occupied(&self, seat: usize) -> bool {
        lock(&self.tenure().held).1.contains(&seat) || os::is_locked(&self.file, super::locks::seat(seat))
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

    /// Repairs after every process that died in the middle of a change. Returns how many tickets the others
    /// have yet to publish, or None if nobody is changing anything.
    pub(crate) fn patrol(&self) -> Result<Option<u64>> {
        let mut pending = None;
        for (number, seat) in self.seats().iter().enumerate() {
            let busy = seat.busy.load(SeqCst);
            if busy == 0 {
                continue;
            }
            if self.writable && !self.is_occupied(number) && self.occupy(number)?.is_some() {
                fail_point!("repair.finished");
                self.set_lock(number, false)?;
            } else {
                *pending.get_or_insert(0) += busy % ONE_CHANGE;
            }
        }
        Ok(pending)
    }

    /// `len`, if there is nothing to repair and no rows to count. It reads in the order that `len` does.
    pub fn settled_len(&self) -> Option<u64> {
        let header = self.header();
        let floor = header.origin.get().max(header.evicted.get());
        let head = header.head.load(SeqCst).max(floor);
        let oldest = floor.max(head.saturating_sub(self.capacity()));
        let is_quiet = self.seats().iter().all(|seat| seat.busy.load(SeqCst) == 0);
        (is_quiet && header.doubt_until.get() <= oldest).then_some(head - oldest)
    }

    /// `patrol`, for calls too frequent to look at every seat each time.
    pub(crate) fn patrol_if_due(&self) -> Result<()> {
        let now = Instant::now();
        match self.tenure().patrolled.try_lock() {
            Ok(mut last) if last.is_none_or(|last| now - last >= PATROL_EVERY) => *last = Some(now),
            _ => return Ok(()),
        }
        self.patrol().map(drop)
    }

    /// How many live processes hold a seat, this one included.
    pub fn live_writers(&self) -> usize {
        (0..self.seats().len()).filter(|&seat| self.is_occupied(seat)).count()
    }
}
