//! Drawing with replacement, uniformly or by priority.
//!
//! A draw that lands on a slot which cannot start a unit is drawn again, which keeps the others in proportion.
//! If that goes on, a draw by priority leaves out the slots that it has tried, since a few may have most of the
//! mass. When it has cost about as much as looking at every slot, one scan lists the slots that can.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;

use super::consume;
use super::reader::Reader;
use super::request::{Recipe, nothing_stored};
use super::steps::Walk;
use crate::buffer::afford;
use crate::error::{Error, NothingToDraw, Result};
use crate::random::Random;
use crate::table::ring::{Ring, Ticket};
use crate::table::tree::{Remainder, Tree};

const SCANS: usize = 40;
/// In a table no larger than this, writers in flight can hide every row for a moment.
const SMALL: u64 = 4096;

pub(super) fn fill(reader: &mut Reader, tree: Option<Tree>, random: &mut Random) -> Result<()> {
    let ring = reader.ring;
    if let Some(stock) = ring.stock() {
        return consume::fill(reader, stock, tree, random);
    }
    let (mut slots, mut masses) = (Vec::new(), Vec::new());
    let window = ring.window();
    let usual = reader.work + 8 * (reader.wanted * reader.len + 8);
    let (limit, mut remainder) = (usual + (window.end - window.start) as usize / 4, None);
    while reader.missing() > 0 {
        let window = ring.window();
        if window.is_empty() {
            return Err(nothing_stored());
        }
        if reader.work > limit {
            return fill_by_scan(reader, tree, random);
        }
        let (missing, count) = (reader.missing(), reader.missing().min(1 << 16));
        if reader.work > usual && remainder.is_none() {
            remainder = tree.map(Remainder::new);
        }
        match (&remainder, tree) {
            (Some(remainder), _) => {
                remainder.draw(count, random, &mut slots, &mut masses);
                reader.work += 3 * count;
            }
            (None, Some(tree)) => tree.draw(count, random, &mut slots, &mut masses),
            (None, None) => uniformly(ring, window, count, random, &mut slots),
        }
        reader.work += count - slots.len();
        reader.take(&slots, &masses, random)?;
        if let Some(remainder) = &mut remainder {
            reader.turned_down(&slots, missing).for_each(|slot| remainder.remove(slot as usize));
        }
    }
    Ok(())
}

#[inline]
pub(super) fn uniformly(
    ring: Ring,
    window: Range<u64>,
    count: usize,
    random: &mut Random,
    slots: &mut Vec<u32>,
) {
    let (first, capacity) = (ring.slot_of(Ticket(window.start)) as u32, ring.capacity as u32);
    let span = (window.end - window.start).max(1) as u32;
    slots.clear();
    slots.extend((0..count).map(|_| {
        let slot = first + random.random_range(0..span);
        slot.min(slot.wrapping_sub(capacity))
    }));
}

/// Each slot that can start a unit, with its mass, and the longest run of usable steps.
pub(super) fn weighed_starts(
    walk: Walk,
    len: usize,
    recipe: &Recipe,
    tree: Option<Tree>,
) -> Result<(Vec<(u32, f32)>, usize)> {
    afford(walk.ring.window().count(), 40)?;
    let (starts, longest) = walk.starts(len, recipe.strict());
    let mass = |slot: u32| {
        tree.map_or(1.0, |tree| tree.load(slot as usize).priority().map_or(0.0, |p| tree.shaping().mass(p)))
    };
    Ok((starts.into_iter().map(|slot| (slot, mass(slot))).filter(|&(_, mass)| mass > 0.0).collect(), longest))
}

fn fill_by_scan(reader: &mut Reader, tree: Option<Tree>, random: &mut Random) -> Result<()> {
    let ring = reader.ring;
    for scan in 1..=SCANS {
        let busy = ring.table.repair()?.is_some();
        let window = ring.window();
        let (starts, longest) = weighed_starts(reader.walk(), reader.len, reader.recipe, tree)?;
        let mut total = 0.0;
        let ends: Vec<f64> = (starts.iter().map(|&(_, mass)| f64::from(mass)))
            .map(|mass| {
                total += mass;
                total
            })
            .collect();
        for _ in 0..if starts.is_empty() { 0 } else { 8 } {
            let draw = |_| {
                let point = random.random::<f64>() * total;
                starts[ends.partition_point(|&end| end <= point).min(starts.len() - 1)]
            };
            let (slots, masses): (Vec<u32>, Vec<f32>) = (0..reader.missing()).map(draw).unzip();
            reader.take(&slots, if tree.is_some() { &masses } else { &[] }, random)?;
            if reader.missing() == 0 {
                return Ok(());
            }
        }
        let changing = busy || window != ring.window() || ring.table.repair()?.is_some();
        if starts.is_empty() && (scan == SCANS || !changing || window.end - window.start > SMALL) {
            return Err(nothing_to_draw(reader, longest));
        }
        if scan > 4 {
            std::thread::sleep(Duration::from_micros(100) * scan as u32);
        }
    }
    Err(Error::Empty(NothingToDraw::Overwritten))
}

/// Why a table whose longest run of usable steps is `longest` gives the reader nothing.
pub(super) fn nothing_to_draw(reader: &Reader, longest: usize) -> Error {
    let strict = reader.recipe.strict() == Some(true);
    Error::Empty(if longest == 0 && reader.ring.table.is_empty().unwrap_or(true) {
        NothingToDraw::NothingStored
    } else if longest == 0 {
        NothingToDraw::IncompleteWindows
    } else if strict && longest < reader.len {
        NothingToDraw::ShortEpisodes { len: reader.len, longest }
    } else {
        NothingToDraw::ZeroProbability
    })
}
