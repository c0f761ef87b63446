//! The child process: it does one job on a table, and signals itself at one fail point.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rlrs_core::{Error, Reduction, Table};
use serde::{Deserialize, Serialize};

use crate::rows::{BATCH, Kind, PARENT, writer};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Job {
    /// Three batches, from this id on.
    Append(u64),
    /// The rows in `CHANGED`.
    Rewrite,
    /// Sets the priorities in `CHANGED` to `UPDATED`.
    Update,
    Prioritize,
    Empty,
    /// Counts the rows, which repairs after an earlier victim.
    Repair,
    Save,
    Restore,
}

/// Slots that hold the parent's steps of the same numbers.
pub const CHANGED: Range<u64> = 60..63;
pub const UPDATED: f64 = 9.0;
/// A line of the log: one call has returned.
pub const DONE: &str = "done";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Strike {
    pub point: String,
    /// How many times the point is passed first.
    pub after: usize,
    pub signal: i32,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// On the table of this `Kind`.
    Job(usize, Job),
    /// Its place in `SCENARIOS`, and its case.
    Scenario(usize, usize),
}

#[derive(Serialize, Deserialize)]
struct Orders {
    task: Task,
    directory: PathBuf,
    /// Without a strike, it logs each of these points that it passes.
    points: Vec<String>,
    strike: Option<Strike>,
}

/// It is killed when dropped, so that a failed check leaves no stopped process.
pub struct Victim {
    child: Child,
    log: PathBuf,
}

impl Victim {
    pub fn start(kind: Kind, job: Job, directory: &Path, points: &[String], strike: Option<Strike>) -> Self {
        Self::of(Task::Job(kind as usize, job), directory, points, strike)
    }

    pub fn of(task: Task, directory: &Path, points: &[String], strike: Option<Strike>) -> Self {
        let log = directory.join("log");
        File::create(&log).unwrap();
        let orders = Orders { task, directory: directory.into(), points: points.into(), strike };
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "victim::run", "--ignored", "--nocapture"])
            .env("RLRS_VICTIM", serde_json::to_string(&orders).unwrap())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { child, log }
    }

    /// Waits until it ends or stops, and returns its exit status or the signal.
    pub fn wait(&self) -> i32 {
        // SAFETY: all zeros is a valid `siginfo_t`, which `waitid` fills. The child is left for `drop` to reap.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let events = libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT;
            assert_eq!(libc::waitid(libc::P_PID, self.child.id(), &mut info, events), 0);
            info.si_status()
        }
    }

    pub fn finish(&mut self) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.child.id() as i32, libc::SIGCONT) };
        assert!(self.child.wait().unwrap().success(), "the victim failed after it was woken");
    }

    pub fn log(&self) -> Vec<String> {
        std::fs::read_to_string(&self.log).unwrap().lines().map(String::from).collect()
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "the body of a child process"]
fn run() {
    let Ok(orders) = std::env::var("RLRS_VICTIM") else { return };
    let Orders { task, directory, points, strike } = serde_json::from_str(&orders).unwrap();
    let path = directory.join("log");
    let log = move |line: &str| {
        let mut file = File::options().append(true).open(&path).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    };
    for point in points {
        let log = log.clone();
        fail::cfg_callback(point.clone(), move || log(&point)).unwrap();
    }
    if let Some(Strike { point, after, signal }) = strike {
        let passed = AtomicUsize::new(0);
        let strike = move || {
            if passed.fetch_add(1, Relaxed) == after {
                // SAFETY: neither signal runs a handler.
                unsafe { libc::raise(signal) };
            }
        };
        fail::cfg_callback(point, strike).unwrap();
    }

    match task {
        Task::Job(kind, job) => work(Kind::ALL[kind], job, &directory, log),
        Task::Scenario(number, case) => (crate::SCENARIOS[number].act)(case, &directory, &|| log(DONE)),
    }
}

fn work(kind: Kind, job: Job, directory: &Path, log: impl Fn(&str)) {
    let writer = writer(Table::open(&directory.join("table"), true).unwrap().0);
    let (table, saved) = (writer.table(), directory.join("saved"));
    let slots: Vec<_> = CHANGED.map(|slot| slot as i64).collect();
    let outcome = match job {
        Job::Append(first) => {
            for batch in 0..3 {
                kind.write(&writer, first + batch * BATCH);
                log(DONE);
            }
            return;
        }
        Job::Rewrite => {
            writer.rewrite(&slots, None, &CHANGED.map(|step| kind.row(PARENT + step, 1)).collect::<Vec<_>>())
        }
        Job::Update => table.update_priorities(&slots, Some(&[0; 3]), vec![UPDATED], Reduction::Max),
        Job::Prioritize => table.prioritize(2.0, 1.0),
        Job::Empty => table.clear(true),
        Job::Repair => table.len().map(drop),
        Job::Save => table.save(&saved, serde_json::Value::Null),
        Job::Restore => table.restore(&Table::open(&saved, false).unwrap().0, [0.into(); 2]),
    };
    match (job, outcome) {
        (_, Ok(())) => log(DONE),
        // The parent began to write, overwrote the rows, or evicted them, while this process was stopped.
        (Job::Restore | Job::Save, Err(Error::Busy(_))) | (Job::Rewrite, Err(Error::Index(_))) => {}
        (_, Err(error)) => panic!("{error}"),
    }
}
