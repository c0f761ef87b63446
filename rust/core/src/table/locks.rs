//! Which byte of a table's file is locked for what. docs/format.md lists them.

use std::ops::Range;

/// Shared by every process that has the table open.
pub const OPEN: u64 = 0;
/// Held by the process that is making a file, until it closes it.
pub const MAKER: u64 = 8193;
/// Each process that opens the table shares the one of these that its boot id picks.
pub const BOOTS: Range<u64> = 1 << 30..1 << 31;

pub fn seat(seat: usize) -> u64 {
    seat as u64 + 1
}

pub fn lane(lane: usize) -> u64 {
    lane as u64 + 4096
}

pub fn boot(id: u64) -> u64 {
    BOOTS.start + (id >> 1) % (BOOTS.end - BOOTS.start)
}
