//! A writer is struck while it links episodes to each other, and others write on, round the ring.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path as Directory;

use rlrs_core::row::{Container, DType, Flat, Kind, Path, Value};
use rlrs_core::{Episodes, Origin, Reach, Recipe, Request, Settings, Slicing, Steps, Table, Writer};

use crate::rows::writer;
use crate::scenario::{Scenario, Stage};

pub const SCENARIO: Scenario = Scenario { name: "resets", cases: 2, points: &["link."], play, act };

const CAPACITY: u64 = 24;
/// Each has a stream whose steps count from here. Every third ends an episode.
const PARENT: u64 = 3000;
const VICTIM: u64 = 6000;

fn write(writer: &Writer, steps: std::ops::Range<u64>) {
    let row = |step: u64| {
        let mut row = Flat::new(0);
        row.open(Container::Dict, &[]).unwrap();
        for (key, value) in [("step", step), ("done", u64::from(step % 3 == 2))] {
            row.text_key(key).unwrap();
            row.leaf(Kind::Tensor, DType::U64, &[], Cow::Owned(value.to_le_bytes().into())).unwrap();
        }
        row.close();
        row
    };
    writer.write(&steps.map(row).collect::<Vec<_>>(), None, Origin::default()).unwrap();
}

/// The steps that another follows, after checking that it is the right one.
fn followed(table: &Table) -> BTreeSet<u64> {
    let recipe = Recipe {
        slices: Some(Slicing { slice_len: Some(2), strict: true, ..Slicing::default() }),
        steps: Steps { reach: Reach { across: true, span: [0; 2] }, ..Steps::default() },
        ..Recipe::default()
    };
    let mut batch = table.sample(&recipe, Request { size: 1000, ..Request::default() }).unwrap().unwrap();
    let Some(Value::Leaf(_, steps)) = batch.value.get(&Path::of(&["step"]).0) else { panic!("no steps") };
    let check = |pair: &[[u8; 8]; 2]| {
        let [first, second] = pair.map(u64::from_le_bytes);
        assert_eq!(second, first + 1);
        first
    };
    steps.bytes().as_chunks().0.as_chunks().0.iter().map(check).collect()
}

/// In case 1 the parent laps the victim, so that a late link meets the slot's next row.
fn play(case: usize, stage: &mut Stage) {
    let (end_keys, init_key) = (vec![Path::of(&["done"])], Path::of(&["is_init"]));
    let episodes = Some(Episodes { end_keys, init_key, across: true, ..Episodes::default() });
    let settings = Settings { episodes, ..Settings::default() };
    let table = Table::in_directory(CAPACITY, settings, stage.directory(), false).unwrap();
    let own = writer(table.clone());
    write(&own, PARENT..PARENT + 3);
    stage.strike();
    let (done, end) = (stage.done() as u64, PARENT + [9, 3 + 2 * CAPACITY][case]);
    write(&own, PARENT + 3..end);
    let before = followed(&table);
    assert!((end - 9..end - 1).all(|step| before.contains(&step)));
    assert!(case == 1 || (1..4 * done).all(|step| before.contains(&(VICTIM + step - 1))));
    stage.wake();
    let after = followed(&table);
    assert!((end - 9..end - 1).all(|step| after.contains(&step)));
    assert_eq!(table.verify().unwrap().faults, Vec::<String>::new());
}

fn act(_: usize, directory: &Directory, done: &dyn Fn()) {
    let own = writer(Table::open(directory, true).unwrap().0);
    for first in [0, 4, 8] {
        write(&own, VICTIM + first..VICTIM + first + 4);
        done();
    }
}
