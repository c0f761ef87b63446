//! Rows that change in place: by an update of some entries, or by giving way to a better row.

use std::borrow::Cow;
use std::path::Path as Directory;

use rlrs_core::row::{Container, DType, Flat, Kind as Leaf, Path};
use rlrs_core::{Compression, Origin, Outcome, Ranking, Reduction, Settings, Table, Writer};

use crate::promises::{Rows, check_at_rest, check_draws, check_in_flight, held_slots};
use crate::rows::{Kind, priority, writer};
use crate::scenario::{Scenario, Stage};

/// Each form of table, beside a few writes and beside a lap of them.
pub const PATCH: Scenario = Scenario {
    name: "patch",
    cases: 2 * FORMS,
    points: &["patch.", "rewrite."],
    play: play_patch,
    act: act_patch,
};
/// Each form of table, while it fills and when it is full.
pub const RANKED: Scenario =
    Scenario { name: "ranked", cases: 2 * FORMS, points: &["ranked."], play: play_ranked, act: act_ranked };

/// Fixed or heterogeneous, and plain or compressed.
const FORMS: usize = 4;
const CAPACITY: u64 = 12;
/// Slots, and the ids of their first rows.
const PATCHED: [u64; 3] = [4, 5, 6];
/// Ids below 256 are their own ranks. The victim's second call brings a row that is worse than any stored.
const OFFERED: [&[u64]; 3] = [&[100, 101], &[1, 102], &[103]];

fn kind(case: usize) -> Kind {
    if case % FORMS < 2 { Kind::Fixed } else { Kind::Compressed }
}

fn create(case: usize, directory: &Directory, ranking: Option<Ranking>) -> Writer {
    let keys = vec![Path::of(&["body"]), Path::of(&["frame"])];
    let settings = Settings {
        heterogeneous: case % 2 == 1,
        compress: (kind(case) == Kind::Compressed).then_some(Compression { keys, level: 1 }),
        ranking,
        ..Settings::default()
    };
    let table = Table::in_directory(CAPACITY, settings, &directory.join("table"), false).unwrap();
    table.prioritize(1.0, 0.0).unwrap();
    writer(table)
}

fn open(directory: &Directory) -> Writer {
    writer(Table::open(&directory.join("table"), true).unwrap().0)
}

fn write(kind: Kind, writer: &Writer, ids: impl IntoIterator<Item = u64>) {
    let (rows, priorities): (Vec<_>, _) = ids.into_iter().map(|id| (kind.row(id, 0), priority(id))).unzip();
    writer.write(&rows, Some(priorities), Origin::default()).unwrap();
}

/// Changes the two entries that show a row's version. A row with one of them alone is torn.
fn patch(kind: Kind, writer: &Writer, ids: &[u64]) -> Vec<Outcome> {
    let entries = |&id: &u64| {
        let mut part = Flat::new(0);
        part.open(Container::Dict, &[]).unwrap();
        for (key, bytes) in ["id", "body"].into_iter().zip(kind.leaves(id, 1)) {
            part.text_key(key).unwrap();
            part.leaf(Leaf::Tensor, DType::U8, &[bytes.len()], Cow::Owned(bytes)).unwrap();
        }
        part.close();
        part
    };
    let (slots, parts): (Vec<_>, Vec<_>) = ids.iter().map(|id| (*id as i64, entries(id))).unzip();
    writer.patch(&slots, Some(&vec![0; ids.len()]), &parts, None).unwrap()
}

fn act_patch(case: usize, directory: &Directory, done: &dyn Fn()) {
    let writer = open(directory);
    for ids in [&PATCHED[..1], &PATCHED[1..]] {
        patch(kind(case), &writer, ids);
        done();
    }
}

fn play_patch(case: usize, stage: &mut Stage) {
    let (kind, writer) = (kind(case), create(case, stage.directory(), None));
    let (table, end) = (writer.table(), CAPACITY + if case < FORMS { 2 } else { CAPACITY });
    write(kind, &writer, 0..CAPACITY);
    stage.strike();
    let (held, stopped) = (held_slots(table), stage.is_stopped());
    let rows = if stopped { check_in_flight(kind, table, held) } else { check_at_rest(kind, table) };
    assert!(held <= 1 && rows.len() + held == CAPACITY as usize, "a row that was not in flight is lost");
    assert!((0..CAPACITY).all(|id| PATCHED.contains(&id) || rows.get(&id) == Some(&0)));
    assert!(PATCHED[..[0, 1, 3][stage.done()]].iter().all(|id| rows[id] == 1), "an update is lost");

    // The same rows are updated beside the victim. Only the one that it holds is passed over.
    let expected = PATCHED.map(|id| if rows.contains_key(&id) { Outcome::Updated } else { Outcome::Stale });
    assert_eq!(patch(kind, &writer, &PATCHED), expected);
    write(kind, &writer, CAPACITY..end);
    check_draws(kind, table);
    stage.wake();
    let is_kept = |id: &u64| *id >= CAPACITY || stopped || rows.contains_key(id);
    let version = |id| (id, u64::from(PATCHED.contains(&id)));
    let (found, mut kept): (_, Rows) =
        (check_at_rest(kind, table), (end - CAPACITY..end).filter(is_kept).map(version).collect());
    // A write that passes over a held slot goes one slot further.
    if stopped && held == 1 && case >= FORMS {
        kept.remove(&CAPACITY);
    }
    assert_eq!(found, kept, "an update has reached a slot's next row, or a row is lost");

    write(kind, &writer, 100..100 + CAPACITY);
    assert!(check_at_rest(kind, table).into_keys().eq(100..100 + CAPACITY), "a slot is leaked");
}

fn act_ranked(case: usize, directory: &Directory, done: &dyn Fn()) {
    let writer = open(directory);
    for ids in OFFERED {
        write(kind(case), &writer, ids.iter().copied());
        done();
    }
}

fn play_ranked(case: usize, stage: &mut Stage) {
    let ranking = Ranking { key: Path::of(&["id"]), reduction: Reduction::Max };
    let (kind, writer) = (kind(case), create(case, stage.directory(), Some(ranking)));
    let (table, first) = (writer.table(), if case < FORMS { CAPACITY - 3 } else { CAPACITY + 2 });
    let mut acknowledged: Vec<_> = (10..10 + first).rev().collect();
    write(kind, &writer, acknowledged.clone());
    // Each of the best rows is there, but for `spare` places that rows in flight have taken.
    let check_best = |rows: Rows, acknowledged: &mut Vec<u64>, spare: usize| {
        acknowledged.sort_unstable();
        let mut best = acknowledged.iter().rev().take(CAPACITY as usize - spare);
        assert!(best.all(|id| rows.contains_key(id)), "{rows:?} are not the best of {acknowledged:?}");
    };
    stage.strike();
    let (done, stopped) = (stage.done(), stage.is_stopped());
    acknowledged.extend(OFFERED[..done].concat());
    let in_flight = OFFERED.get(done).map_or(0, |ids| ids.len());
    let look = || if stopped { check_in_flight(kind, table, 1) } else { check_at_rest(kind, table) };
    check_best(look(), &mut acknowledged, in_flight);

    for id in [50, 2, 150, 51, 151] {
        write(kind, &writer, [id]);
        acknowledged.push(id);
    }
    check_draws(kind, table);
    check_best(look(), &mut acknowledged, in_flight);
    stage.wake();
    let rows = check_at_rest(kind, table);
    let unfinished = OFFERED[done..].concat().into_iter();
    acknowledged.extend(unfinished.filter(|id| stopped || rows.contains_key(id)));
    assert_eq!(rows.len() as u64, CAPACITY, "a slot is leaked");
    check_best(rows, &mut acknowledged, 0);

    write(kind, &writer, 200..200 + CAPACITY);
    assert!(check_at_rest(kind, table).into_keys().eq(200..200 + CAPACITY), "a slot is leaked");
    assert_eq!((held_slots(table), table.summary().unwrap().live_writers), (0, 1), "a hold is leaked");
}
