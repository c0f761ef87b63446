//! A real process is killed, and stopped, at every fail point in the engine's source.
//!
//! Each job is first run unharmed, to list the points that it passes. Then it is run again on a new table for
//! each point and each blow, and the parent checks the table's promises.

mod changes;
mod promises;
mod queues;
mod resets;
mod rows;
mod scenario;
mod victim;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use promises::{Rows, check_at_rest, check_draws, check_in_flight, held_slots};
use rlrs_core::{FILE_NAME, Table, Writer};
use rows::{BATCH, CAPACITY, EARLIER_VICTIM, Kind, MAX_BYTES, PARENT, SAVED, VICTIM, writer};
use scenario::Scenario;
use serde_json::Value::Null;
use tempfile::TempDir;
use victim::{CHANGED, DONE, Job, Strike, Victim};

/// The features that bring their own tables and checks.
const SCENARIOS: &[Scenario] = &[
    // One on each line.
    changes::PATCH,
    changes::RANKED,
    queues::SCENARIO,
    queues::LAPPED,
    resets::SCENARIO,
    windows::SCENARIO,
];

/// Each job, and how many batches the table has before it: none, part of a lap, or more than a lap.
const JOBS: [(Job, u64); 11] = [
    (Job::Append(VICTIM), 0),
    (Job::Append(VICTIM), 12),
    (Job::Rewrite, 8),
    (Job::Update, 8),
    (Job::Prioritize, 3),
    (Job::Empty, 2),
    (Job::Empty, 12),
    (Job::Repair, 12),
    (Job::Save, 4),
    (Job::Restore, 2),
    (Job::Restore, 12),
];
/// So many of the newest acknowledged rows fit any of the tables, beside a victim's unfinished batch.
const KEPT: usize = 60;
const LAP: u64 = CAPACITY.div_ceil(BATCH) + 1;
const SAVED_ROWS: std::ops::Range<u64> = SAVED..SAVED + 3 * BATCH;
const SEGMENT: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Kill,
    /// The parent writes this many batches before it wakes the victim.
    Stop(u64),
}

fn points_in(directory: &Path) -> Vec<String> {
    let in_entry = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => points_in(&path),
        path => (fs::read_to_string(path).unwrap().split("fail_point!(\"").skip(1))
            .map(|rest| rest.split_once('"').unwrap().0.to_string())
            .collect(),
    };
    fs::read_dir(directory).unwrap().flat_map(in_entry).collect()
}

/// A table, and what its parent knows must be in it.
struct Scene {
    kind: Kind,
    job: Job,
    directory: TempDir,
    /// None while the parent has the table closed, and so has no seat.
    writer: Option<Writer>,
    next: u64,
    /// Oldest first.
    acknowledged: Vec<u64>,
}

impl Scene {
    fn new(kind: Kind, job: Job, batches: u64) -> Self {
        let directory = scenario::scratch();
        let own = Some(writer(kind.create(&directory.path().join("table"))));
        let mut scene = Self { kind, job, directory, writer: own, next: PARENT, acknowledged: Vec::new() };
        scene.write(batches);
        if matches!(job, Job::Save | Job::Restore) {
            let other = writer(kind.create(&scene.path("other")));
            SAVED_ROWS.step_by(BATCH as usize).for_each(|first| kind.write(&other, first));
            other.table().save(&scene.path("saved"), Null).unwrap();
        }
        match job {
            // What this one leaves is for the next to clear up. With `store_once` it is a row without its successor.
            Job::Repair => scene.kill_earlier(Job::Append(EARLIER_VICTIM), "append.row_published"),
            Job::Save => {
                scene.kill_earlier(Job::Append(EARLIER_VICTIM), "link.closing");
                scene.kill_earlier(Job::Save, "save.created");
            }
            Job::Restore => scene.writer = None,
            _ => {}
        }
        scene
    }

    fn kill_earlier(&self, job: Job, point: &str) {
        let strike =
            Strike { point: point.into(), after: usize::from(job != Job::Save), signal: libc::SIGKILL };
        if point != "link.closing" || self.kind == Kind::StoreOnce {
            assert_eq!(
                Victim::start(self.kind, job, self.directory.path(), &[], Some(strike)).wait(),
                libc::SIGKILL
            );
        }
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.directory.path().join(name)
    }

    fn writer(&mut self) -> &Writer {
        let path = self.path("table");
        self.writer.get_or_insert_with(|| writer(Table::open(&path, true).unwrap().0))
    }

    fn table(&mut self) -> &Table {
        self.writer().table()
    }

    fn write(&mut self, batches: u64) {
        for _ in 0..batches {
            let (kind, first) = (self.kind, self.next);
            kind.write(self.writer(), first);
            self.acknowledged.extend(first..first + BATCH);
            self.next += BATCH;
        }
    }

    /// No acknowledged row is lost, but for `spare` of those in the middle of a rewrite.
    fn check_kept(&self, rows: &Rows, spare: usize) {
        let lost: Vec<_> =
            self.acknowledged.iter().rev().take(KEPT).filter(|id| !rows.contains_key(id)).collect();
        let rewritten = PARENT + CHANGED.start - 1..PARENT + CHANGED.end;
        assert!(
            lost.len() <= spare && lost.iter().all(|id| rewritten.contains(id)),
            "rows {lost:?} are lost"
        );
    }

    /// A rewrite hides its row, and with `store_once` the one before.
    fn at_stake(&self) -> usize {
        usize::from(self.job == Job::Rewrite) * (1 + usize::from(self.kind == Kind::StoreOnce))
    }

    fn checkpoint(&self) -> Rows {
        check_at_rest(self.kind, &Table::open(&self.path("saved"), false).unwrap().0)
    }

    /// Returns whether the blow met a held slot.
    fn strike(&mut self, point: &str, after: usize, blow: Blow) -> bool {
        let signal = if blow == Blow::Kill { libc::SIGKILL } else { libc::SIGSTOP };
        let strike = Strike { point: point.into(), after, signal };
        let held_before = self.writer.as_ref().map_or(0, |writer| held_slots(writer.table()));
        let mut victim = Victim::start(self.kind, self.job, self.directory.path(), &[], Some(strike));
        assert_eq!(victim.wait(), signal, "the point was not reached");
        let (kind, held) = (self.kind, held_slots(self.table()) > held_before);
        let (before, done) = (self.acknowledged.clone(), victim.log().len() as u64);
        match self.job {
            Job::Append(first) => self.acknowledged.extend(first..first + done * BATCH),
            Job::Empty | Job::Restore => self.acknowledged.clear(),
            Job::Save => {
                let (saved, is_new) = (self.checkpoint(), point == "save.renamed");
                let expected = if is_new { before.clone() } else { SAVED_ROWS.collect() };
                assert!(
                    saved.into_keys().filter(|id| !(VICTIM..SAVED).contains(id)).eq(expected),
                    "the checkpoint is partial"
                );
            }
            _ => {}
        }
        match blow {
            Blow::Kill => {
                let rows = check_at_rest(kind, self.table());
                self.check_kept(&rows, self.at_stake());
                if self.job == Job::Empty {
                    assert!(rows.is_empty() || rows.len() >= before.len().min(KEPT), "half emptied");
                }
            }
            Blow::Stop(batches) => self.work_beside(&mut victim, point, batches, &before),
        }
        self.check_nothing_leaked();
        held
    }

    /// Goes on working while the victim is stopped, and then lets it finish.
    fn work_beside(&mut self, victim: &mut Victim, point: &str, batches: u64, before: &[u64]) {
        let (kind, hidden) = (self.kind, self.at_stake());
        let (done, stopped_at) = (victim.log().len() as u64, self.acknowledged.len());
        self.write(batches);
        check_draws(kind, self.table());
        let rows = check_in_flight(kind, self.table(), hidden);
        self.check_kept(&rows, hidden);
        if self.job == Job::Save {
            let saved = self.path("saved");
            self.table().save(&saved, Null).unwrap();
        }

        victim.finish();
        let (rows, finished) = (check_at_rest(kind, self.table()), victim.log() == [DONE]);
        match self.job {
            Job::Append(first) => {
                // The interrupted batch may have had its tickets before the parent's rows.
                let (start, end) = (first + done * BATCH, first + (done + 1) * BATCH);
                self.acknowledged.splice(stopped_at..stopped_at, start..end);
                self.acknowledged.extend(end..first + 3 * BATCH);
            }
            Job::Rewrite if batches < LAP => {
                assert!(CHANGED.into_iter().all(|step| rows[&(PARENT + step)] == 1))
            }
            Job::Empty | Job::Restore if finished => {
                assert!(before.iter().all(|id| !rows.contains_key(id)), "an old row is left");
                if self.job == Job::Restore && batches < LAP {
                    assert!(SAVED_ROWS.into_iter().all(|id| rows.contains_key(&id)), "a saved row is lost");
                }
                // The parent's rows may have come first, unless the victim had chosen its tickets.
                if !["copy.tickets_claimed", "copy.row_read", "copy.row_placed", "empty.expired"]
                    .contains(&point)
                {
                    self.acknowledged.clear();
                }
            }
            Job::Save => drop(self.checkpoint()),
            _ => {}
        }
        self.check_kept(&rows, 0);
    }

    /// After a lap, every slot and all the arena are in use again, and a save leaves one file.
    fn check_nothing_leaked(&mut self) {
        let kind = self.kind;
        self.write(LAP);
        check_draws(kind, self.table());
        let rows = check_at_rest(kind, self.table());
        assert!(
            rows.keys().rev().eq(self.acknowledged.iter().rev().take(rows.len())),
            "a row is out of turn"
        );
        let summary = self.table().summary().unwrap();
        if kind == Kind::Heterogeneous {
            assert!((MAX_BYTES - 12_000..=MAX_BYTES).contains(&summary.row_bytes), "the budget has drifted");
        } else {
            assert_eq!((summary.rows, held_slots(self.table())), (CAPACITY, 0), "a slot is leaked");
        }
        assert!(
            summary.arena_bytes <= MAX_BYTES + 12 * SEGMENT,
            "the arena has {} bytes",
            summary.arena_bytes
        );
        assert_eq!(summary.live_writers, 1, "a seat is leaked");
        if self.job == Job::Save {
            let saved = self.path("saved");
            self.table().save(&saved, Null).unwrap();
            let files: Vec<_> =
                fs::read_dir(&saved).unwrap().map(|entry| entry.unwrap().file_name()).collect();
            assert_eq!(files, [FILE_NAME]);
            assert_eq!(self.checkpoint(), rows);
        }
    }
}

/// One test and one thread: a process that is being started briefly shares its parent's locks.
#[test]
fn a_kill_or_a_stop_at_any_step_breaks_no_promise() {
    let points = points_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut unreached: BTreeSet<_> = points.iter().cloned().collect();
    assert!(unreached.len() == points.len() && !points.is_empty(), "each point needs a name of its own");
    let mut failures = Vec::new();
    let only = std::env::var("RLRS_SCENARIO").ok();
    for (number, each) in SCENARIOS.iter().enumerate() {
        if only.as_ref().is_none_or(|name| name == each.name) {
            let reached = scenario::run(number, each, &points, &mut failures);
            println!("{}: {} points in {} cases", each.name, reached.len(), each.cases);
            unreached.retain(|point| !reached.contains(point));
        }
    }
    for kind in Kind::ALL.into_iter().filter(|_| only.is_none()) {
        let (mut strikes, mut on_held_slots) = (0, 0);
        for (job, batches) in JOBS {
            // The others do nothing with compressed values that these do not.
            if kind == Kind::Compressed
                && !matches!((job, batches), (Job::Append(_), 12) | (Job::Rewrite, _) | (Job::Restore, 2))
            {
                continue;
            }
            let mut passes = BTreeMap::<String, usize>::new();
            let scene = Scene::new(kind, job, batches);
            let unharmed = Victim::start(kind, job, scene.directory.path(), &points, None);
            assert_eq!(unharmed.wait(), 0);
            for point in unharmed.log().into_iter().filter(|line| line != DONE) {
                *passes.entry(point).or_default() += 1;
            }
            for (point, count) in passes {
                unreached.remove(&point);
                let mut blows = vec![(0, Blow::Kill), (count / 2, Blow::Kill)];
                blows.extend([(count / 2, Blow::Stop(1)), (count / 3, Blow::Stop(LAP))]);
                blows.dedup();
                for (after, blow) in blows {
                    match std::panic::catch_unwind(|| {
                        Scene::new(kind, job, batches).strike(&point, after, blow)
                    }) {
                        Ok(held) => on_held_slots += usize::from(held && blow == Blow::Kill),
                        Err(_) => {
                            failures.push(format!("{kind:?}, {job:?} after {batches} batches: {blow:?} at pass {after} of {point}"));
                            println!("That was {}.", failures[failures.len() - 1]);
                        }
                    }
                    strikes += 1;
                }
            }
        }
        println!("{kind:?}: {strikes} kills and stops; {on_held_slots} kills met a held slot");
        assert!(on_held_slots >= 10);
    }
    assert!(failures.is_empty(), "{} strikes broke a promise", failures.len());
    assert!(unreached.is_empty() || only.is_some(), "no job reaches {unreached:?}");
}
