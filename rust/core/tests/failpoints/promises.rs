//! The table's promises, as checks. They read the file by docs/format.md where the engine would be its own judge.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use rlrs_core::row::Array;
use rlrs_core::{Collation, Error, Order, Recipe, Request, Slicing, Table};

use crate::rows::{Kind, ends_episode, priority};
use crate::victim::UPDATED;

/// The version of each readable row, by its id.
pub type Rows = BTreeMap<u64, u64>;

fn integers(array: &Array) -> Vec<usize> {
    array.bytes().as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as usize).collect()
}

/// How many slots have a writer's stamp.
pub fn held_slots(table: &Table) -> usize {
    let read = |offset: u64, len: u64| {
        let mut bytes = vec![0; len as usize];
        table.file().read_exact_at(&mut bytes, offset).unwrap();
        bytes
    };
    let word = |offset| u64::from_le_bytes(read(offset, 8).try_into().unwrap());
    let (header, place) = (151_552, word(40));
    if place >> 63 == 0 {
        return 0;
    }
    let start = header + ((place & 0xFFFF_FFFF) - 1) * 64;
    let description: serde_json::Value = serde_json::from_slice(&read(start + 16, word(start))).unwrap();
    let stride = description["layout"]["stride"].as_u64().unwrap();
    let body = (header + (place >> 32 & 0x7FFF_FFFF) * 64).next_multiple_of(4096);
    read(body, table.capacity() * stride).chunks(stride as usize).filter(|slot| slot[0] & 3 == 1).count()
}

/// Every readable row, which must be whole, and its slot.
fn read_all(kind: Kind, table: &Table) -> (Vec<(u64, u64)>, Vec<usize>) {
    let slots: Vec<_> = (0..table.used().unwrap() as i64).collect();
    if slots.is_empty() {
        return Default::default();
    }
    let request = Request { collation: Collation::Rows, ..Request::default() };
    let batch = table.read(&slots, true, &Recipe::default(), request).unwrap();
    (kind.decode(batch.value), integers(&batch.index))
}

/// Draws give whole rows, and with links only true neighbours.
pub fn check_draws(kind: Kind, table: &Table) {
    let slices =
        (kind == Kind::StoreOnce).then(|| Slicing { slice_len: Some(2), strict: true, ..Slicing::default() });
    let recipe = Recipe { order: Order::Prioritized, slices, ..Recipe::default() };
    let request = Request { size: 32, collation: Collation::Rows, ..Request::default() };
    let rows = kind.decode(table.sample(&recipe, request).unwrap().unwrap().value);
    assert_eq!(rows.len(), 32);
    for &[(first, _), (second, _)] in rows.as_chunks().0.iter().filter(|_| kind == Kind::StoreOnce) {
        assert!(second == first + 1 && !ends_episode(first), "{first} is linked to {second}");
    }
}

/// What holds beside a stopped process. `hidden` rows may be in the middle of a rewrite.
pub fn check_in_flight(kind: Kind, table: &Table, hidden: usize) -> Rows {
    let rows = read_all(kind, table).0;
    assert!(table.len().unwrap() as usize <= rows.len() + hidden, "len is too high");
    rows.into_iter().collect()
}

/// What holds once nothing is in flight.
pub fn check_at_rest(kind: Kind, table: &Table) -> Rows {
    let len = table.len().unwrap() as usize;
    let (rows, slots) = read_all(kind, table);
    assert_eq!(len, rows.len(), "len is not exact");
    let verdict = table.verify().unwrap();
    assert_eq!(verdict.faults, Vec::<String>::new());

    let (leaves, totals) = (table.all_priorities().unwrap(), table.priorities().unwrap().unwrap());
    for (&(id, _), slot) in rows.iter().zip(slots) {
        assert!([priority(id), UPDATED].contains(&leaves[slot].into()), "row {id} has another's priority");
    }
    let leaves: Vec<f64> = leaves.into_iter().filter(|leaf| !leaf.is_nan()).map(f64::from).collect();
    assert_eq!(leaves.len() as u64, verdict.rows, "a priority has no row");
    // Small whole numbers, so the sums are exact.
    let mass: f64 = leaves.iter().map(|leaf| (leaf + totals.eps).powf(totals.alpha)).sum();
    assert_eq!((totals.mass, totals.max), (mass, leaves.into_iter().reduce(f64::max)), "the tree is wrong");
    if len == 0 {
        assert!(matches!(
            table.sample(&Recipe::default(), Request { size: 1, ..Request::default() }),
            Err(Error::Empty(_))
        ));
    }
    let distinct: Rows = rows.into_iter().collect();
    assert_eq!(distinct.len(), len, "a row is stored twice");
    distinct
}
