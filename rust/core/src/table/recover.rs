//! Recovery from a power loss, after which any page may be older than its neighbours.
//!
//! Nobody uses the table until its boot id is current. Every step is an exchange on a word that was read
//! while the id was still stale, so several processes can recover at once, and one that stalls or dies in
//! the middle holds up nobody and spoils nothing when it wakes.

use std::sync::atomic::Ordering::*;

use super::file::Table;
use super::guarded::is_guarded;
use super::links::Next;
use super::local::SEGMENT;
use super::locks;
use super::ring::Ring;
use super::stamp::Stamp;
use crate::error::{Contention, During, Error, Result};
use crate::os;

impl Table {
    /// Refuses a table that is open under another boot id. No power was lost there, and recovery would take
    /// slots from live writers. It announces before it looks, so of two that race at most one goes on.
    pub(super) fn require_one_machine(&self) -> Result<()> {
        let boot = self.announce_boot()?;
        let (own, stale) = (locks::boot(boot), || self.header().boot.load(SeqCst) != boot);
        let others = [locks::BOOTS.start..own, own + 1..locks::BOOTS.end];
        // A process of this boot makes the id current before it shows that it has the table open.
        if others.into_iter().any(|bytes| os::any_is_locked(&self.file, bytes))
            || (os::is_locked(&self.file, locks::OPEN) && stale())
        {
            return Err(Error::Busy(Contention::OpenElsewhere));
        }
        Ok(())
    }

    /// Drops torn rows and rebuilds what follows from the others, if the machine has restarted since the
    /// table was last open. Returns how many rows it dropped.
    pub(super) fn recover(&self) -> Result<u64> {
        let (header, boot) = (self.header(), os::boot_id().during(|| "Cannot read the boot id".into())?);
        let stale = || header.boot.load(SeqCst) != boot;
        if !stale() {
            return Ok(0);
        }
        let before = header.dropped.load(SeqCst);
        if let Some(ring) = self.ring()? {
            ring.recover_arena(&stale)?;
            ring.recover_rows(&stale);
            ring.stock().inspect(|stock| stock.recover(&stale));
            ring.note_holes(ring.window().end);
            let _busy = self.busy(self.holder()?, 0);
            ring.rebuild_priorities(ring.capacity as usize);
        }
        header.boot.store(boot, SeqCst);
        Ok(header.dropped.load(SeqCst).wrapping_sub(before))
    }
}

impl Ring<'_> {
    /// Counts every segment as in use. The next sweep finds out which are not.
    fn recover_arena(&self, stale: &impl Fn() -> bool) -> Result<()> {
        let (listed, found) =
            (self.segments(), if self.layout.has_arena() { self.segments_in_file()? } else { 0 });
        let map = self.arena(found)?;
        if stale() {
            let _ = self.header.segments.compare_exchange(listed as u64, found as u64, SeqCst, SeqCst);
        }
        for word in (0..found).map(|segment| map.word(segment * SEGMENT)) {
            let stamp = Stamp::load(word);
            if !stamp.is_ready() && stale() {
                stamp.settle(word);
            }
        }
        Ok(())
    }

    fn recover_rows(&self, stale: &impl Fn() -> bool) {
        let (oldest, mut scratch) = (self.window().start, Vec::new());
        for slot in 0..self.capacity as usize {
            let stamp = Stamp::load(self.stamp(slot));
            let ticket = self.ticket(slot).load(Relaxed);
            if stamp.is_empty() {
                continue;
            }
            // An expired row's blob may be gone, but its ticket must still be believable.
            let whole = self
                .observe(slot, 0)
                .is_some_and(|row| self.fault(row, ticket >= oldest, &mut scratch).is_none());
            if whole && self.reuses_slots() {
                self.header.highest.raise(ticket + 1);
                let first = self.ticket_in_lap(slot, oldest);
                self.header.head.fetch_max(if ticket >= oldest { first + 1 } else { 0 }, SeqCst);
            } else if whole {
                self.header.head.fetch_max(ticket + 1, SeqCst);
            } else if stale() && stamp.free(self.stamp(slot)) && stamp.holder().is_none() {
                self.header.dropped.fetch_add(1, SeqCst);
            }
        }
        if self.layout.next != 0 {
            (0..self.used()).for_each(|slot| self.recover_link(slot, stale, &mut scratch));
        }
    }

    /// Undoes a link to a row that was lost, whose ticket may be given out again.
    fn recover_link(&self, slot: usize, stale: &impl Fn() -> bool, scratch: &mut Vec<u8>) {
        let Some(row) = self.observe(slot, self.window().start) else { return };
        let word = self.next_word(slot).load(Acquire);
        let Next::Row { ticket, same } = Next::decode(word) else { return };
        if !is_guarded(word) || self.successor(row, 0).is_some() || !stale() {
            return;
        }
        // Its own copy of its `next` values may have outlasted the row that replaced it.
        if !same || self.layout.blob == 0 || self.blob_is_whole(self.blob(slot), scratch) {
            let _ =
                self.next_word(slot).compare_exchange(word, Next::Open(row.ticket).encode(), SeqCst, SeqCst);
        } else if ticket.0 >= self.window().end {
            // A ticket that no row can have after this one: the link stays broken for good.
            let broken = Next::Row { ticket: row.ticket, same };
            let _ = self.next_word(slot).compare_exchange(word, broken.encode(), SeqCst, SeqCst);
        }
    }
}
