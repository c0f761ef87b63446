//! A queue gives a stream's rows in order, wherever its writer is struck while it completes their windows.

use std::borrow::Cow;
use std::path::Path as Directory;

use rlrs_core::row::{Container, DType, Flat, Kind, Path, Value};
use rlrs_core::{
    Consumption, Cutoff, Episodes, Error, Origin, Queue, Queueing, Recipe, Request, Settings, Steps, Table,
    Writer,
};

use crate::rows::writer;
use crate::scenario::{Scenario, Stage};

pub const SCENARIO: Scenario = Scenario {
    name: "windows",
    cases: CASES.len(),
    points: &["enqueue.", "decision.end", "link.", "write."],
    play,
    act,
};

/// Whether each write starts an episode, with no flag to end the one before, and whether episodes are linked.
const CASES: [(bool, bool); 3] = [(false, false), (true, false), (true, true)];
const CAPACITY: u64 = 32;
const ROWS: u64 = 5;
const WRITES: u64 = 3;
const N_STEP: u64 = 3;
const PARENT: u64 = 1000;

fn write(writer: &Writer, first: u64, starts: bool) -> Result<Vec<u64>, Error> {
    let row = |step: u64| {
        let mut row = Flat::new(0);
        let leaf = |row: &mut Flat, key, value: u64| {
            row.text_key(key).unwrap();
            row.leaf(Kind::Tensor, DType::U64, &[], Cow::Owned(value.to_le_bytes().into())).unwrap();
        };
        row.open(Container::Dict, &[]).unwrap();
        leaf(&mut row, "step", step);
        leaf(&mut row, "is_init", u64::from(starts && step == first));
        row.text_key("next").and_then(|()| row.open(Container::Dict, &[])).unwrap();
        leaf(&mut row, "reward", 1);
        row.close();
        row.close();
        row
    };
    writer.write(&(first..first + ROWS).map(row).collect::<Vec<_>>(), None, Origin::default())
}

/// Takes all that can be given, and adds the victim's steps, with the lengths of their windows.
fn drain(table: &Table, given: &mut Vec<(u64, u64)>) {
    let recipe = Recipe {
        queue: Some(Queueing { version_key: Path::default(), cutoff: Cutoff::new(f64::NEG_INFINITY) }),
        steps: Steps { n_step: Some((N_STEP as usize, 1.0)), ..Steps::default() },
        ..Recipe::default()
    };
    loop {
        let mut batch = match table.sample(&recipe, Request { size: 2, ..Request::default() }) {
            Err(Error::Empty(_)) => return,
            other => other.unwrap().unwrap(),
        };
        assert!(table.consume(&batch.claim).unwrap());
        let [steps, lengths] = ["step", "steps_to_next_obs"].map(|key| {
            let Some(Value::Leaf(_, all)) = batch.value.get(&Path::of(&[key]).0) else { panic!("no {key}") };
            all.bytes().as_chunks().0.iter().map(|&each| u64::from_le_bytes(each)).collect::<Vec<_>>()
        });
        given.extend(steps.into_iter().zip(lengths).filter(|&(step, _)| step < PARENT));
    }
}

fn play(case: usize, stage: &mut Stage) {
    let (restarts, across) = CASES[case];
    let episodes = Some(Episodes { init_key: Path::of(&["is_init"]), across, ..Episodes::default() });
    let consumption = Some(Consumption { uses: 1, reuses_slots: false, queue: Some(Queue::default()) });
    let settings = Settings { episodes, consumption, ..Settings::default() };
    let table = Table::in_directory(CAPACITY, settings, stage.directory(), false).unwrap();
    let (own, mut given) = (writer(table.clone()), Vec::new());
    write(&own, PARENT, true).unwrap();
    stage.strike();
    drain(&table, &mut given);
    stage.wake();
    // A lap of other rows cuts short the windows that the victim has left open.
    for first in (1..=CAPACITY.div_ceil(ROWS) + 1).map(|turn| PARENT + turn * ROWS) {
        let has_written = (0..CAPACITY).any(|_| {
            drain(&table, &mut given);
            write(&own, first, false).is_ok()
        });
        assert!(has_written, "a writer is held up");
    }
    let count = given.len() as u64;
    assert!(count >= ROWS * stage.done() as u64 && count.is_multiple_of(ROWS), "a row is lost");
    let length = |step: u64| N_STEP.min(if restarts { ROWS - step % ROWS } else { count - step });
    assert_eq!(given, (0..count).map(|step| (step, length(step))).collect::<Vec<_>>());
    assert_eq!(table.verify().unwrap().faults, Vec::<String>::new());
}

fn act(case: usize, directory: &Directory, done: &dyn Fn()) {
    let own = writer(Table::open(directory, true).unwrap().0);
    for turn in 0..WRITES {
        write(&own, turn * ROWS, turn == 0 || CASES[case].0).unwrap();
        done();
    }
}
