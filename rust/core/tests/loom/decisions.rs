//! Decisions: rows are used, or enter a queue, all or none, whoever else meets their marks.

use std::sync::Arc;

use crate::sync::Ordering::*;
use crate::table::Table;
use crate::table::decide::Deciding;
use crate::table::marks::State;
use crate::table::uses::{Change, Uses};
use crate::{race, with_preemptions};

/// Two rows, with so many uses each.
fn stocked(uses: u32) -> Arc<Table> {
    let table = Table::new(2, false);
    (0..2).for_each(|slot| table.rows().uses(slot).store(Uses::new(0, uses).0, SeqCst));
    table.holder().unwrap();
    table
}

fn spend(table: &Table, tickets: &[u64]) -> bool {
    table.rows().stock().unwrap().spend(tickets).unwrap()
}

/// With nothing in flight.
fn left(table: &Table) -> [u32; 2] {
    [0, 1].map(|slot| table.rows().settle(slot, true).unwrap().left())
}

#[test]
fn two_readers_never_get_one_row_and_a_loser_uses_none() {
    with_preemptions(2, || {
        let table = stocked(1);
        let won = race(&table, |own| spend(own, &[0, 1]), &table.writer(), |own| spend(own, &[1, 0]));
        assert_ne!(won, (true, true));
        assert_eq!(left(&table), [u32::from(won == (false, false)); 2]);
    });
}

#[test]
fn each_use_is_counted_once_while_a_seat_goes_on_to_its_next_decision() {
    with_preemptions(2, || {
        let table = stocked(3);
        let twice = |own: &Table| u32::from(spend(own, &[0])) + u32::from(spend(own, &[0]));
        let (ours, theirs) = race(&table, twice, &table.writer(), |own| spend(own, &[0]));
        assert_eq!(left(&table), [3 - ours - u32::from(theirs), 3]);
    });
}

#[test]
fn a_write_enters_a_queue_whole_or_not_at_all_though_it_is_overruled() {
    with_preemptions(2, || {
        let table = stocked(0);
        let write = |own: &Table| {
            let mut deciding =
                Deciding::open(own.rows().stock().unwrap(), own.holder().unwrap(), Change::Birth, 2);
            let has_all = (0..2).all(|slot| deciding.mark(slot, Uses::new(0, 0), Uses::new(1, 1)));
            deciding.end(has_all)
        };
        let look_and_overrule = |own: &Table| {
            let seen = [0, 1].map(|slot| own.rows().state_of(slot, 1) == Some(State::Unread));
            own.rows().settle(0, true);
            seen
        };
        let (is_committed, seen) = race(&table, write, &table.writer(), look_and_overrule);
        assert!(seen[0] <= seen[1] && seen[1] <= is_committed, "a write was seen in part, or too early");
        assert_eq!(left(&table), [u32::from(is_committed); 2]);
    });
}

#[test]
fn a_reader_that_dies_before_its_commit_costs_no_row() {
    with_preemptions(2, || {
        let table = stocked(1);
        let die = |own: &Table| {
            let mut deciding =
                Deciding::open(own.rows().stock().unwrap(), own.holder().unwrap(), Change::Use, 2);
            (0..2).for_each(|slot| _ = deciding.mark(slot, Uses::new(0, 1), Uses::new(0, 1)));
            own.die();
        };
        assert!(race(&table, |own| spend(own, &[1]), &table.writer(), die).0);
        assert_eq!(left(&table), [1, 0]);
    });
}
