//! Queues and other tables that consume: no row is given twice, and only a killed reader's own batch is lost.

use std::borrow::Cow;
use std::io::Write;
use std::path::Path as Directory;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rlrs_core::row::{Container, DType, Flat, Kind as Leaf, Path, Value};
use rlrs_core::{
    Consumption, Cutoff, Episodes, Error, Groups, Order, Origin, Queue, Queueing, Recipe, Request, Settings,
    Table, Writer,
};

use crate::rows::{CAPACITY, EARLIER_VICTIM, Kind, PARENT, VICTIM, writer};
use crate::scenario::{Scenario, Stage};

/// The rows in a write, and in a batch. A group is as many, and comes in two writes if it is cut.
const ROWS: u64 = 8;
const WRITES: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// Linked rows, whose `next` values are stored once.
    Plain,
    Grouped,
    /// No queue: priorities, and slots that are reused.
    Consuming,
}

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Write,
    Read,
    /// After another writer has been killed at this point.
    WriteAfter(&'static str),
}

const CASES: [(Shape, Job); 8] = [
    (Shape::Plain, Job::Write),
    (Shape::Plain, Job::Read),
    (Shape::Grouped, Job::Write),
    (Shape::Grouped, Job::Read),
    (Shape::Consuming, Job::Write),
    (Shape::Consuming, Job::Read),
    (Shape::Plain, Job::WriteAfter("enqueue.claimed")),
    (Shape::Grouped, Job::WriteAfter("decision.ended")),
];

pub const SCENARIO: Scenario = Scenario {
    name: "queues",
    cases: CASES.len(),
    points: &[
        "enqueue.",
        "decision.",
        "uses.",
        "stock.",
        "reuse.",
        "ticket.",
        "orphans.",
        "fragments.",
        "append.row_",
    ],
    play,
    act,
};

/// A writer finds that others have gone round the ring past its tickets.
pub const LAPPED: Scenario =
    Scenario { name: "lapped", cases: 1, points: &["enqueue.slot_given_up"], play, act: act_when_lapped };

struct Handle {
    shape: Shape,
    writer: Writer,
    /// The ids that it has been given.
    seen: Vec<u64>,
}

impl Handle {
    fn create(shape: Shape, directory: &Directory) -> Self {
        let groups =
            (shape == Shape::Grouped).then(|| Groups { key: Path::of(&["key"]), size: ROWS as usize });
        let queue = (shape != Shape::Consuming).then_some(Queue { history: 0, groups });
        let episodes = (shape == Shape::Plain).then(|| Episodes {
            end_keys: vec![Path::of(&["next", "done"])],
            init_key: Path::of(&["is_init"]),
            store_once: vec![Path::of(&["frame"])],
            ..Episodes::default()
        });
        let consumption = Some(Consumption { uses: 1, reuses_slots: shape != Shape::Plain, queue });
        let settings =
            Settings { heterogeneous: shape == Shape::Grouped, episodes, consumption, ..Settings::default() };
        let table = Table::in_directory(CAPACITY, settings, &directory.join("table"), false).unwrap();
        table.prioritize(1.0, 0.0).unwrap();
        Self { shape, writer: writer(table), seen: Vec::new() }
    }

    fn open(shape: Shape, directory: &Directory) -> Self {
        Self {
            shape,
            writer: writer(Table::open(&directory.join("table"), true).unwrap().0),
            seen: Vec::new(),
        }
    }

    /// In a grouped queue, the rows of each writer have one key.
    fn row(&self, id: u64) -> Flat<'static> {
        if self.shape == Shape::Plain {
            return Kind::StoreOnce.row(id, 0);
        }
        let mut row = Flat::new(0);
        row.open(Container::Dict, &[]).unwrap();
        for (name, value) in [("id", id), ("key", id / PARENT)] {
            row.text_key(name).unwrap();
            row.leaf(Leaf::Tensor, DType::I64, &[], Cow::Owned(value.to_le_bytes().into())).unwrap();
        }
        row.close();
        row
    }

    /// Writes `ROWS` rows, and reads while there is no room.
    fn write(&mut self, first: u64) {
        let rows: Vec<_> = (first..first + ROWS).map(|id| self.row(id)).collect();
        let start = Instant::now();
        for part in rows.chunks(if self.shape == Shape::Grouped { 5 } else { rows.len() }) {
            while let Err(error) = self.writer.write(part, None, Origin::default()) {
                assert!(
                    matches!(error, Error::Full(_)) && start.elapsed().as_secs() < 20,
                    "a writer is held up"
                );
                if !self.read() {
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
        }
    }

    /// False if there is nothing to read.
    fn read(&mut self) -> bool {
        let queue = Queueing { version_key: Path::default(), cutoff: Cutoff::new(f64::NEG_INFINITY) };
        let recipe = match self.shape {
            Shape::Consuming => Recipe { order: Order::Prioritized, ..Recipe::default() },
            _ => Recipe { queue: Some(queue), ..Recipe::default() },
        };
        let table = self.writer.table();
        let mut batch = match table.sample(&recipe, Request { size: ROWS as usize, ..Request::default() }) {
            Err(Error::Empty(_)) => return false,
            other => other.unwrap().unwrap(),
        };
        if !table.consume(&batch.claim).unwrap() {
            return true;
        }
        let ids: Vec<u64> = if self.shape == Shape::Plain {
            Kind::StoreOnce.decode(batch.value).into_iter().map(|(id, _)| id).collect()
        } else {
            let Some(Value::Leaf(_, ids)) = batch.value.get(&Path::of(&["id"]).0) else { panic!("no ids") };
            ids.bytes().as_chunks().0.iter().map(|&id| u64::from_le_bytes(id)).collect()
        };
        let is_group = ids[0].is_multiple_of(ROWS) && ids.iter().copied().eq(ids[0]..ids[0] + ROWS);
        assert!(is_group || self.shape != Shape::Grouped, "{ids:?} are no group");
        self.seen.extend(ids);
        true
    }

    fn drain(&mut self) {
        while self.read() {}
    }

    /// Leaves the ids that it has been given for the parent.
    fn report(&mut self, directory: &Directory) {
        let bytes: Vec<u8> = self.seen.drain(..).flat_map(u64::to_le_bytes).collect();
        let mut file =
            std::fs::File::options().append(true).create(true).open(directory.join("seen")).unwrap();
        file.write_all(&bytes).unwrap();
    }
}

fn act(case: usize, directory: &Directory, done: &dyn Fn()) {
    // The case after the last ones is that of the earlier victim.
    let (shape, job) = CASES[case % CASES.len()];
    let (mut own, first) =
        (Handle::open(shape, directory), if case < CASES.len() { VICTIM } else { EARLIER_VICTIM });
    // Enough to go past the earlier victim's tickets.
    let count = if (shape, job) == CASES[6] { CAPACITY / ROWS + 1 } else { WRITES };
    for turn in 0..count {
        match job {
            Job::Read => _ = own.read(),
            _ => own.write(first + turn * ROWS),
        }
        own.report(directory);
        done();
    }
}

fn act_when_lapped(case: usize, directory: &Directory, done: &dyn Fn()) {
    let (path, has_lapped) = (directory.to_path_buf(), AtomicBool::new(false));
    let lap = move || {
        if !has_lapped.swap(true, Relaxed) {
            let mut other = Handle::open(Shape::Plain, &path);
            (0..CAPACITY / ROWS + 1).for_each(|turn| other.write(EARLIER_VICTIM + turn * ROWS));
            other.drain();
            other.report(&path);
        }
    };
    // It is in the middle of its write, and holds no lock but that of its own streams.
    fail::cfg_callback("enqueue.held", lap).unwrap();
    act(case, directory, done);
}

fn play(case: usize, stage: &mut Stage) {
    let (shape, job) = CASES[case];
    let (mut own, mut written) = (Handle::create(shape, stage.directory()), PARENT..PARENT);
    let mut write = |own: &mut Handle, count: u64, keeps_up: bool| {
        for _ in 0..count {
            own.write(written.end);
            written.end += ROWS;
            _ = keeps_up && own.read();
        }
    };
    write(&mut own, 11, true);
    write(&mut own, WRITES + 1, false);
    if let Job::WriteAfter(point) = job {
        stage.kill_earlier(case + CASES.len(), point);
    }
    stage.strike();
    let acknowledged = stage.done() as u64;
    own.drain();
    write(&mut own, 2 * CAPACITY / ROWS + 1, true);
    own.drain();
    stage.wake();
    own.drain();

    let table = own.writer.table().clone();
    assert_eq!(
        (table.unread().unwrap(), table.priorities().unwrap().unwrap().mass),
        (0, 0.0),
        "a row is left"
    );
    assert_eq!(table.verify().unwrap().faults, Vec::<String>::new());
    let is_parents = |id: &&u64| **id < VICTIM;
    assert!(
        shape == Shape::Consuming || own.seen.iter().filter(is_parents).is_sorted(),
        "a row is out of turn"
    );
    let theirs = std::fs::read(stage.directory().join("seen")).unwrap_or_default();
    let mut all: Vec<u64> = theirs.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id)).collect();
    all.extend(&own.seen);
    all.sort_unstable();
    assert!(all.is_sorted_by(|one, next| one < next), "a row is given twice");

    // A writer that finds no room reads.
    let at_stake = if stage.is_stopped() || job == Job::Write { 0 } else { ROWS as usize };
    let lost = written.clone().count() - all.iter().filter(is_parents).count();
    assert!(lost == 0 || lost == at_stake, "{lost} rows are lost");
    let victims = all.iter().filter(|id| (VICTIM..EARLIER_VICTIM).contains(id)).count() as u64;
    if job != Job::Read {
        let least = ROWS * if stage.is_stopped() { stage.done() as u64 } else { acknowledged };
        assert!(victims + (at_stake - lost) as u64 >= least, "an acknowledged row is lost");
        assert!(shape == Shape::Consuming || victims.is_multiple_of(ROWS), "a write came in part");
    }

    // Every slot can be used again.
    own.seen.clear();
    let next = written.end;
    (0..CAPACITY / ROWS).for_each(|turn| own.write(next + turn * ROWS));
    assert_eq!((own.seen.len(), table.unread().unwrap()), (0, CAPACITY), "a slot is leaked");
}
