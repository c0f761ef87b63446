//! What a table that consumes its rows says about that, and what each process remembers of it.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::row::Path;

pub const MAX_USES: u32 = 4095;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Consumption {
    /// How many batches a row is in before it is spent.
    pub uses: u32,
    /// A new row takes the slot of a spent one, and not the ring's next.
    pub reuses_slots: bool,
    /// Writers wait for room, and overwrite no unread row.
    pub queue: Option<Queue>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    /// How many earlier steps an unread row keeps from being overwritten.
    pub history: usize,
    pub groups: Option<Groups>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Groups {
    pub key: Path,
    pub size: usize,
}

impl Consumption {
    pub fn grouping(&self) -> Option<&Groups> {
        self.queue.as_ref()?.groups.as_ref()
    }

    /// Whether it can go on with rows that were kept by the `saved` rules.
    pub(crate) fn can_hold(&self, saved: &Option<Self>) -> bool {
        let (groups, is_out_of_turn) =
            saved.as_ref().map_or((None, false), |own| (own.grouping(), own.reuses_slots));
        self.queue.is_none() || (self.grouping(), self.reuses_slots) == (groups, is_out_of_turn)
    }

    /// Whether a table can work by it, given whether its rows are linked and whether it has a byte budget.
    pub(crate) fn is_sound(&self, linked: bool, budgeted: bool) -> bool {
        let fits_queue = |queue: &Queue| {
            let is_grouped = queue.groups.as_ref().is_some_and(|groups| groups.size > 0);
            self.uses == 1 && !budgeted && [is_grouped, queue.groups.is_some()] == [self.reuses_slots; 2]
        };
        (1..=MAX_USES).contains(&self.uses)
            && !(self.reuses_slots && (linked || budgeted))
            && self.queue.as_ref().is_none_or(fits_queue)
    }
}

#[derive(Default)]
pub(crate) struct Consumer {
    /// A seat has one decision at a time.
    pub deciding: Mutex<()>,
    pub backlog: Mutex<Backlog>,
    /// The oldest ticket in flight that was in a write's way, and since when it has been.
    pub obstacle: Mutex<Option<(u64, Instant)>>,
    /// The table's origin, and for each key how many rows this process has given to an unfinished group since.
    pub begun: Mutex<(u64, HashMap<u64, usize>)>,
}

/// Where a queue's next rows are. It is only a hint: a spent row never comes back, but any other may be spent.
#[derive(Default)]
pub(crate) struct Backlog {
    /// The first ticket that has not been looked at, and those before it that were not spent then.
    pub next: u64,
    pub passed: Vec<u64>,
    /// The tickets of whole groups, oldest first.
    pub groups: VecDeque<Vec<u64>>,
}
