//! The two words that say whether a row is unread: its own, and the decision that it may be waiting for.
//!
//! Rows are given out, and enter a queue, many at a time and all or none. A process opens a decision in its seat,
//! marks each row's word with it, and commits it with one exchange. Anybody who meets a mark can read the
//! outcome from the seat, or abort the decision if it is still open. So nobody waits for a process that has
//! stopped halfway, and one that dies leaves either all of its change or none.

use super::guarded::guard;

const GENERATIONS: u64 = 1 << 22;
const SERIALS: u64 = 1 << 9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    /// The row is in a queue if the decision commits.
    Birth = 1,
    /// The row has one use less if it commits.
    Use = 2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mark {
    pub change: Change,
    pub seat: usize,
    serial: u64,
}

/// A guarded word. From bit 8 up: 12 bits of uses left, 2 of a mark's change, 11 of its seat, 9 of its serial, and
/// 22 of one more than the row's generation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Uses(pub u64);

impl Uses {
    #[inline(always)]
    pub fn new(generation: u64, left: u32) -> Self {
        Self(guard(((generation + 1) % GENERATIONS) << 34 | u64::from(left)))
    }

    #[inline(always)]
    pub fn left(self) -> u32 {
        (self.0 >> 8) as u32 & 0xFFF
    }

    #[inline(always)]
    pub fn belongs_to(self, generation: u64) -> bool {
        self.0 >> 42 == (generation + 1) % GENERATIONS
    }

    /// Whether it is that of one of the slot's later rows.
    pub fn is_after(self, generation: u64) -> bool {
        (1..GENERATIONS / 2).contains(&((self.0 >> 42).wrapping_sub(generation + 1) % GENERATIONS))
    }

    #[inline(always)]
    pub fn mark(self) -> Option<Mark> {
        let change = match self.0 >> 20 & 3 {
            0 => return None,
            1 => Change::Birth,
            _ => Change::Use,
        };
        Some(Mark { change, seat: (self.0 >> 22 & 0x7FF) as usize, serial: (self.0 >> 33) % SERIALS })
    }

    /// Whether `len` counts it.
    #[inline(always)]
    pub fn counts(self) -> bool {
        self.left() != 0 && self.0 >> 20 & 3 != Change::Birth as u64
    }

    /// It must have no mark yet.
    #[inline(always)]
    pub fn marked(self, mark: Mark) -> Self {
        Self(guard(self.0 >> 8 | (mark.change as u64) << 12 | (mark.seat as u64) << 14 | mark.serial << 25))
    }

    /// Without a mark.
    #[inline(always)]
    pub fn with_left(self, left: u32) -> Self {
        Self(guard(self.0 >> 42 << 34 | u64::from(left)))
    }

    /// What it becomes once the decision of its mark has committed, or has not.
    #[inline(always)]
    pub fn decided(self, change: Change, is_committed: bool) -> Self {
        self.with_left(match (change, is_committed) {
            (Change::Birth, false) => 0,
            (Change::Use, true) => self.left().saturating_sub(1),
            _ => self.left(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Aborted = 0,
    Open = 1,
    Committed = 2,
}

/// A seat's latest decision: its holder's incarnation in the high half, then a serial number, then its outcome.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decision(pub u64);

impl Decision {
    /// The open one that follows it.
    pub fn next(self, incarnation: u64) -> Self {
        Self(incarnation << 32 | u64::from((self.0 as u32 | 3).wrapping_add(1))).with(Outcome::Open)
    }

    pub fn with(self, outcome: Outcome) -> Self {
        Self(self.0 & !3 | outcome as u64)
    }

    pub fn incarnation(self) -> u64 {
        self.0 >> 32
    }

    pub fn mark(self, change: Change, seat: usize) -> Mark {
        Mark { change, seat, serial: (self.0 >> 2) % SERIALS }
    }

    /// None if the mark is another decision's. All of that one's marks were then removed before this one began.
    pub fn outcome(self, mark: Mark) -> Option<Outcome> {
        let outcome = match self.0 & 3 {
            1 => Outcome::Open,
            2 => Outcome::Committed,
            _ => Outcome::Aborted,
        };
        ((self.0 >> 2) % SERIALS == mark.serial).then_some(outcome)
    }
}
