//! One stamp, its writers and a reader.

use std::sync::Arc;

use loom::thread::spawn;

use crate::sync::{AtomicU64, Ordering::*};
use crate::table::stamp::{Holder, Stamp};
use crate::{race, with_preemptions};

/// A stamp and a row of two words, which are equal in every whole row.
#[derive(Default)]
struct Slot {
    stamp: AtomicU64,
    row: [AtomicU64; 2],
}

impl Slot {
    /// Returns whether it took the slot. Without `finish`, the writer dies in the middle.
    fn write(&self, seat: usize, finish: bool, holders_are_dead: bool) -> bool {
        let seen = Stamp::load(&self.stamp);
        if seen.holder().is_some() && !holders_are_dead {
            return false;
        }
        let Some(held) = seen.take(&self.stamp, Holder::new(seat, 1)) else { return false };
        self.row[0].store(seat as u64, Relaxed);
        if finish {
            self.row[1].store(seat as u64, Relaxed);
            held.publish(&self.stamp);
        }
        true
    }

    fn read(&self) -> Option<[u64; 2]> {
        let seen = Stamp::load(&self.stamp);
        let row = [self.row[0].load(Relaxed), self.row[1].load(Relaxed)];
        Stamp::end_reads();
        (seen.is_ready() && seen.is_current(&self.stamp)).then_some(row)
    }
}

fn assert_whole(row: Option<[u64; 2]>) {
    assert!(row.is_none_or(|[first, second]| first == second && first != 0), "torn row {row:?}");
}

#[test]
fn a_reader_never_sees_a_mix_of_two_writers() {
    with_preemptions(2, || {
        let slot = Arc::new(Slot::default());
        slot.write(3, true, false);
        let theirs = slot.clone();
        let other = spawn(move || theirs.write(1, true, false));
        let (row, written) = race(&slot, Slot::read, &slot, |slot| slot.write(2, true, false));
        assert_whole(row);
        assert!(other.join().unwrap() || written);
        assert_whole(Some(slot.read().unwrap()));
    });
}

#[test]
fn a_dead_writers_half_row_is_never_read() {
    with_preemptions(3, || {
        let slot = Arc::new(Slot::default());
        slot.write(1, true, false);
        let writers = |slot: &Slot| slot.write(2, false, false) && slot.write(3, true, true);
        let (row, written) = race(&slot, Slot::read, &slot, writers);
        assert_whole(row);
        assert_eq!((written, slot.read()), (true, Some([3, 3])));
    });
}
