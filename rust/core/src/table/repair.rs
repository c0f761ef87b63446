//! Taking a seat, and repairing what a process that died in the middle of a change left unfinished.

use std::time::{Duration, Instant};

use super::file::Table;
use super::seat::ONE_CHANGE;
use super::stamp::{Holder, SEATS};
use crate::error::{Contention, Error, Result};
use crate::fork::lock;
use crate::sync::Ordering::*;

const REPAIR_EVERY: Duration = Duration::from_millis(1);

impl Table {
    /// This process's seat, taken on first use.
    #[inline]
    pub(crate) fn holder(&self) -> Result<Holder> {
        let seating = self.seating();
        if let Some(&own) = seating.own.get() {
            return Ok(own);
        }
        self.require_writable()?;
        let _alone = lock(&seating.searching);
        for seat in 0..SEATS {
            if let Some(&own) = seating.own.get() {
                return Ok(own);
            }
            if let Some(holder) = self.occupy(seat)? {
                return Ok(*seating.own.get_or_init(|| holder));
            }
        }
        Err(Error::Busy(Contention::SeatsHeld(SEATS)))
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
                ring.note_holes(ring.window().end);
                fail_point!("repair.holes_noted");
                seat.busy.store(ONE_CHANGE, SeqCst);
                fail_point!("repair.tickets_dropped");
                ring.rebuild_priorities(ring.touched());
                fail_point!("repair.tree_rebuilt");
            }
            seat.busy.store(0, SeqCst);
        }
        Ok(Some(holder))
    }

    /// Repairs after every process that died in the middle of a change. Returns how many tickets the others
    /// have yet to publish, or None if nobody is changing anything.
    pub(crate) fn repair(&self) -> Result<Option<u64>> {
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

    /// `repair`, for calls too frequent to look at every seat each time.
    pub(crate) fn repair_if_due(&self) -> Result<()> {
        let now = Instant::now();
        match self.seating().last_repair.try_lock() {
            Ok(mut last) if last.is_none_or(|last| now - last >= REPAIR_EVERY) => *last = Some(now),
            _ => return Ok(()),
        }
        self.repair().map(drop)
    }
}
