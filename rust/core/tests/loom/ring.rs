//! The ring: claiming, taking, publishing, reading, emptying, and counting.

use std::sync::Arc;

use crate::sync::Ordering::*;
use crate::table::ring::Pick;
use crate::table::stamp::Stamp;
use crate::table::{ROW, Table};
use crate::{race, with_preemptions};

/// One try at appending a row, in the order of `write::append`. `fill` says whether the writer lives on.
pub fn append(table: &Table, fill: impl FnOnce(Pick) -> bool) -> Option<Pick> {
    let (ring, holder, mut held) = (table.rows(), table.holder().unwrap(), Vec::new());
    let busy = table.busy(holder, 1);
    ring.take_all(ring.claim(1), holder, &mut held);
    let row = held.pop()?;
    if fill(row) {
        row.stamp.publish(ring.stamp(row.slot));
    } else {
        std::mem::forget(busy);
        table.die();
    }
    Some(row)
}

/// Both halves of a row are one more than its ticket. A writer that writes only one dies there.
fn write(table: &Table, halves: usize) -> Option<u64> {
    let fill = |row: Pick| {
        (0..halves)
            .for_each(|half| table.rows().word(row.slot, ROW + 8 * half).store(row.ticket.0 + 1, Relaxed));
        halves == 2
    };
    append(table, fill).map(|row| row.ticket.0)
}

/// The ticket of the live row in `slot`, which must be whole.
fn read(table: &Table, slot: usize) -> Option<u64> {
    let ring = table.rows();
    let row = ring.observe(slot, ring.window().start)?;
    let halves = [0, 8].map(|half| ring.word(slot, ROW + half).load(Relaxed));
    ring.is_intact(&[row]).then(|| {
        assert_eq!(halves, [row.ticket.0 + 1; 2], "torn row");
        row.ticket.0
    })
}

/// With nothing in flight: the live tickets, which `len` must count exactly.
fn stored(table: &Table) -> Vec<u64> {
    let mut tickets: Vec<_> =
        (0..table.rows().capacity as usize).filter_map(|slot| read(table, slot)).collect();
    assert_eq!(table.len().unwrap(), tickets.len() as u64, "len is not exact");
    tickets.sort();
    tickets
}

fn filled(capacity: u64, rows: u64) -> Arc<Table> {
    let table = Table::new(capacity, false);
    (0..rows).for_each(|ticket| assert_eq!(write(&table, 2), Some(ticket)));
    table
}

fn len(table: &Table) -> u64 {
    table.len().unwrap()
}

#[test]
fn a_row_that_is_being_overwritten_is_read_whole_or_not_at_all() {
    with_preemptions(2, || {
        let table = filled(1, 1);
        let (_, written) = race(&table, |own| read(own, 0), &table.writer(), |own| write(own, 2));
        assert_eq!((written, stored(&table)), (Some(1), vec![1]));
    });
}

#[test]
fn of_two_writers_a_lap_apart_the_earlier_never_replaces_the_later() {
    with_preemptions(2, || {
        let table = filled(1, 1);
        let written = race(&table, |own| write(own, 2), &table.writer(), |own| write(own, 2));
        assert_eq!(stored(&table), Vec::from_iter(written.0.max(written.1).filter(|&ticket| ticket == 2)));
    });
}

#[test]
fn a_dead_writers_slot_is_taken_again_and_its_half_row_never_read() {
    with_preemptions(2, || {
        let table = filled(1, 1);
        let (dying, heir) = (table.writer(), table.writer());
        let (_, written) =
            race(&table, |own| read(own, 0), &heir, move |own| [write(&dying, 1), write(own, 2)]);
        assert_eq!((written, stored(&table)), ([Some(1), Some(2)], vec![2]));
    });
}

#[test]
fn an_emptying_drops_the_old_rows_and_knows_every_slot_that_was_used() {
    with_preemptions(3, || {
        let table = filled(3, 1);
        let ((), written) =
            race(&table, |own| own.clear(false).unwrap(), &table.writer(), |own| write(own, 2));
        assert_eq!(stored(&table), Vec::from_iter(written.filter(|&ticket| ticket == 3)));
        let ring = table.rows();
        assert!((ring.touched()..3).all(|slot| Stamp::load(ring.stamp(slot)).is_empty()));
    });
}

#[test]
fn len_counts_no_row_before_it_can_be_read() {
    with_preemptions(3, || {
        let table = filled(2, 1);
        let count = |own: &Table| assert!(len(own) < 2 || read(own, 1).is_some(), "len is too high");
        race(&table, count, &table.writer(), |own| write(own, 2));
        assert_eq!(stored(&table), [0, 1]);
    });
}

#[test]
fn len_never_counts_the_row_of_a_writer_that_dies() {
    with_preemptions(3, || {
        let table = filled(2, 1);
        assert!(race(&table, len, &table.writer(), |own| write(own, 1)).0 <= 1, "len is too high");
        assert_eq!(stored(&table), [0]);
    });
}

#[test]
fn len_is_not_too_high_while_another_process_repairs() {
    with_preemptions(2, || {
        let table = filled(2, 1);
        write(&table.writer(), 1);
        let (ours, theirs) = race(&table, len, &table.visitor(), len);
        assert!(ours.max(theirs) <= 1, "len is too high");
        assert_eq!(stored(&table), [0]);
    });
}

#[test]
fn len_never_counts_a_ticket_whose_slot_was_passed_over() {
    with_preemptions(3, || {
        let table = filled(1, 0);
        let stopped = table.writer();
        stopped.rows().take_all(stopped.rows().claim(1), stopped.holder().unwrap(), &mut Vec::new());
        // So that this process has counted the holes once, and may trust that count for too long.
        stopped.rows().note_holes(1);
        assert_eq!(len(&table), 0);
        assert_eq!(race(&table, len, &table.writer(), |own| write(own, 2)), (0, None));
        assert_eq!(stored(&table), [0u64; 0]);
    });
}
