//! Scenarios: a feature's own table, job and checks, in a file of its own. `SCENARIOS` in main.rs lists them.
//!
//! `RLRS_SCENARIO=name` runs one alone.

use std::collections::BTreeMap;
use std::path::Path;

use tempfile::TempDir;

use crate::victim::{DONE, Strike, Task, Victim};

pub struct Scenario {
    pub name: &'static str,
    /// It is played with each `case` below this.
    pub cases: usize,
    /// The victim is struck at the points whose names start with one of these.
    pub points: &'static [&'static str],
    /// The parent's part: it makes a table in the stage's directory, calls `strike`, and checks the promises.
    pub play: fn(case: usize, stage: &mut Stage),
    /// The victim's part. It calls `done` after each call of the engine that has returned.
    pub act: fn(case: usize, directory: &Path, done: &dyn Fn()),
}

pub struct Stage<'a> {
    /// The scenario's place in the list, and the case.
    task: (usize, usize),
    directory: TempDir,
    points: &'a [String],
    /// None in the first run, which only lists the points that the victim passes.
    strike: Option<Strike>,
    victim: Option<Victim>,
}

/// In memory where it can be, since every save syncs.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

impl Stage<'_> {
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Runs the victim until it is killed or stopped, or in the first run to its end.
    pub fn strike(&mut self) {
        let points = if self.strike.is_some() { &[] } else { self.points };
        let task = Task::Scenario(self.task.0, self.task.1);
        let victim = Victim::of(task, self.directory.path(), points, self.strike.clone());
        assert_eq!(victim.wait(), self.strike.as_ref().map_or(0, |strike| strike.signal));
        self.victim = Some(victim);
    }

    /// Runs a victim of another `case`, and kills it at `point`.
    pub fn kill_earlier(&self, case: usize, point: &str) {
        let strike = Strike { point: point.into(), after: 0, signal: libc::SIGKILL };
        let victim = Victim::of(Task::Scenario(self.task.0, case), self.directory.path(), &[], Some(strike));
        assert_eq!(victim.wait(), libc::SIGKILL);
    }

    pub fn is_stopped(&self) -> bool {
        self.strike.as_ref().is_some_and(|strike| strike.signal == libc::SIGSTOP)
    }

    /// Lets a stopped victim finish.
    pub fn wake(&mut self) {
        if self.is_stopped() {
            self.victim.as_mut().unwrap().finish();
        }
    }

    /// How often the victim has called `done`.
    pub fn done(&self) -> usize {
        self.victim.as_ref().unwrap().log().iter().filter(|line| *line == DONE).count()
    }
}

/// Kills and stops the victim at the first and at a middle pass of each point. Returns the points that it reached.
pub fn run(number: usize, scenario: &Scenario, points: &[String], failures: &mut Vec<String>) -> Vec<String> {
    let is_meant = |point: &&String| scenario.points.iter().any(|start| point.starts_with(start));
    let (points, mut reached): (Vec<String>, _) =
        (points.iter().filter(is_meant).cloned().collect(), Vec::new());
    for case in 0..scenario.cases {
        let play = |strike| {
            let mut stage =
                Stage { task: (number, case), directory: scratch(), points: &points, strike, victim: None };
            (scenario.play)(case, &mut stage);
            stage.victim.expect("a scenario calls strike").log()
        };
        let mut passes = BTreeMap::<String, usize>::new();
        play(None)
            .into_iter()
            .filter(|line| line != DONE)
            .for_each(|point| *passes.entry(point).or_default() += 1);
        for (point, count) in passes {
            let mut blows =
                [0, count / 2].map(|after| [(after, libc::SIGKILL), (after, libc::SIGSTOP)]).to_vec();
            blows.dedup();
            for (after, signal) in blows.into_flattened() {
                let strike = Strike { point: point.clone(), after, signal };
                if std::panic::catch_unwind(|| play(Some(strike.clone()))).is_err() {
                    failures.push(format!("{}, case {case}: {strike:?}", scenario.name));
                    println!("That was {}.", failures[failures.len() - 1]);
                }
            }
            reached.push(point);
        }
    }
    reached
}
