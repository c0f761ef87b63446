//! The arena: a sweep beside a writer, and a reader beside the reuse of its blob's segment. Key frames too.

use crate::ring::append;
use crate::sync::Ordering::*;
use crate::table::arena::Blob;
use crate::table::local::{Pin, SEGMENT};
use crate::table::ring::Pick;
use crate::table::stamp::Stamp;
use crate::table::{DATA, ROW, Table};
use crate::{race, with_preemptions};

/// Each blob fills one segment.
const LEN: usize = SEGMENT - DATA;

/// Writes a row of `byte`, and then ends the process if it is the `last`.
fn write(table: &Table, byte: u8, last: bool) {
    let mut log = table.rows().log(table.holder().unwrap(), true, LEN);
    let mut bytes = vec![0; LEN];
    bytes[0] = byte;
    let blob = log.append([&bytes[..]].into_iter()).unwrap();
    let fill = |row: Pick| {
        table.rows().set_blob(row.slot, blob);
        true
    };
    append(table, fill).unwrap();
    drop(log);
    if last {
        table.die();
    }
}

/// The byte of the live row in `slot`.
fn read(table: &Table, slot: usize) -> Option<u8> {
    let (ring, mut byte) = (table.rows(), [0]);
    let row = ring.observe(slot, ring.window().start)?;
    let copied = ring.read_blob(ring.blob(slot), 0, &mut byte);
    ring.is_intact(&[row]).then(|| copied.map(|()| byte[0]).unwrap())
}

fn is_free(table: &Table, slot: usize) -> bool {
    Stamp::load(table.segment_stamp(table.rows().blob(slot).position as usize / SEGMENT)).is_empty()
}

fn sweep(table: &Table) {
    table.rows().make_room(0).unwrap();
}

#[test]
fn a_sweep_frees_no_segment_of_a_row_that_is_published_meanwhile() {
    with_preemptions(2, || {
        let table = Table::new(1, true);
        table.rows().make_room(2 * LEN).unwrap();
        race(&table, sweep, &table.writer(), |own| write(own, 1, true));
        assert_eq!((is_free(&table, 0), read(&table, 0)), (false, Some(1)));
    });
}

#[test]
fn a_late_sweep_frees_no_segment_that_has_been_used_again() {
    with_preemptions(2, || {
        let table = Table::new(1, true);
        write(&table.writer(), 1, true);
        table.clear(false).unwrap();
        race(&table, sweep, &table.writer(), |own| write(own, 2, true));
        assert_eq!((is_free(&table, 0), read(&table, 0)), (false, Some(2)));
    });
}

#[test]
fn a_reader_drops_an_expired_row_whose_segment_is_used_again() {
    with_preemptions(2, || {
        let table = Table::new(2, true);
        write(&table.writer(), 1, true);
        let evict_and_write = |own: &Table| {
            own.rows().header.evicted.raise(1);
            write(own, 2, false);
        };
        assert_ne!(race(&table, |own| read(own, 0), &table.writer(), evict_and_write).0, Some(2));
        assert_eq!((read(&table, 1), table.rows().header.segments.load(Relaxed)), (Some(2), 1));
    });
}

/// Stores a key frame of `byte` that no row names, and lets go of its segment.
fn key_frame(table: &Table, byte: u8) -> (Blob, Pin) {
    let (mut log, mut pin) = (table.rows().log(table.holder().unwrap(), true, 2 * LEN), Pin::default());
    let blob = log.append([&vec![byte; LEN][..]].into_iter()).unwrap();
    log.pin(blob, &mut pin).unwrap();
    log.append([&[0][..]].into_iter()).unwrap();
    (blob, pin)
}

/// Writes a row that names the key frame, unless that has gone.
fn refer(table: &Table, (key, pin): &(Blob, Pin)) -> bool {
    let mut log = table.rows().log(table.holder().unwrap(), true, 0);
    let fill = |row: Pick| {
        table.rows().set_blob_at(row.slot, ROW + 16, *key);
        true
    };
    log.hold(pin) && append(table, fill).is_some()
}

fn has_key_frame(table: &Table, key: Blob, byte: u8) -> bool {
    let mut found = [0];
    table.rows().read_blob(key, 0, &mut found).unwrap();
    found == [byte] && !Stamp::load(table.segment_stamp(key.position as usize / SEGMENT)).is_empty()
}

#[test]
fn a_row_gets_a_key_frame_only_if_no_sweep_can_free_it() {
    with_preemptions(2, || {
        let table = Table::with_packs(1, true, 1);
        let writer = table.writer();
        let key = key_frame(&writer, 1);
        let (is_written, ()) = race(&writer, |own| refer(own, &key), &table, sweep);
        sweep(&table);
        assert_eq!(has_key_frame(&table, key.0, 1), is_written);
    });
}

#[test]
fn a_row_gets_no_key_frame_whose_segment_has_been_used_again() {
    with_preemptions(2, || {
        let table = Table::with_packs(1, true, 1);
        let writer = table.writer();
        let key = key_frame(&writer, 1);
        let (is_written, ()) =
            race(&writer, |own| refer(own, &key), &table.writer(), |own| drop(key_frame(own, 2)));
        assert!(!is_written || has_key_frame(&table, key.0, 1));
    });
}
