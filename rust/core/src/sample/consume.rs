//! Drawing from a table that consumes, uniformly or by priority: unread rows alone, and none twice in a batch.

use std::collections::{HashMap, HashSet};

use rand::RngExt;

use super::queue::make_way;
use super::reader::Reader;
use crate::error::{Error, NothingToDraw, Result};
use crate::random::Random;
use crate::table::stock::Stock;
use crate::table::tree::{Remainder, Tree};

/// How often a draw starts again because the table changed under it.
const ROUNDS: usize = 8;

/// Offers each unread row at most once, in a random order, until the reader is full. The order is a shuffle of
/// their ranks, of which only the places that have changed are kept.
fn uniformly(reader: &mut Reader, stock: Stock, tried: &mut HashSet<u32>, random: &mut Random) -> Result<()> {
    let (mut left, mut moved, mut slots) = (stock.len(), HashMap::new(), Vec::new());
    moved.reserve(reader.missing().min(left));
    while reader.missing() > 0 && left > 0 {
        slots.clear();
        for _ in 0..reader.missing().min(left) {
            let place = random.random_range(0..left);
            left -= 1;
            let last = moved.get(&left).copied().unwrap_or(left);
            let slot = stock.nth(moved.insert(place, last).unwrap_or(place));
            slots.extend(
                slot.map(|slot| slot as u32)
                    .filter(|&slot| tried.insert(slot) && stock.ring.has_unread(slot)),
            );
        }
        reader.take(&slots, &[], random)?;
    }
    Ok(())
}

/// Each row is drawn in proportion to its mass among those that have not been drawn yet.
fn by_priority(reader: &mut Reader, tree: Tree, tried: &mut HashSet<u32>, random: &mut Random) -> Result<()> {
    let (mut slots, mut masses, mut remainder) = (Vec::new(), Vec::new(), None::<Remainder>);
    while reader.missing() > 0 {
        let count = reader.missing().min(1 << 16);
        match &remainder {
            Some(remainder) => remainder.draw(count, random, &mut slots, &mut masses),
            None => tree.draw(count, random, &mut slots, &mut masses),
        }
        if slots.is_empty() {
            break;
        }
        let drawn = slots
            .iter()
            .zip(&masses)
            .filter(|&(&slot, _)| tried.insert(slot) && reader.ring.has_unread(slot));
        let (new, masses): (Vec<u32>, Vec<f32>) = drawn.unzip();
        let missing = reader.missing();
        reader.take(&new, &masses, random)?;
        if let Some(remainder) = &mut remainder {
            slots.iter().for_each(|&slot| remainder.remove(slot as usize));
        } else if 2 * (missing - reader.missing()) < count {
            // Most of the mass is in rows that have been tried.
            let remainder = remainder.insert(Remainder::new(tree));
            tried.iter().for_each(|&slot| remainder.remove(slot as usize));
        }
    }
    Ok(())
}

/// Fills the reader as far as the unread rows go.
pub(super) fn fill(reader: &mut Reader, stock: Stock, tree: Option<Tree>, random: &mut Random) -> Result<()> {
    let passes = || stock.ring.header.consumers.passes.load(std::sync::atomic::Ordering::SeqCst);
    stock.ring.table.repair_if_due()?;
    for _ in 0..ROUNDS {
        let (before, mut tried) = (passes(), HashSet::with_capacity(reader.wanted.min(stock.len())));
        tried.extend(reader.chosen());
        match tree {
            Some(tree) => by_priority(reader, tree, &mut tried, random)?,
            None => uniformly(reader, stock, &mut tried, random)?,
        }
        let is_short = reader.missing() > 0 && reader.wanted - reader.missing() < stock.len();
        if !is_short || (!make_way(reader.walk(), stock)? && before == passes()) {
            break;
        }
    }
    match stock.len() {
        _ if reader.missing() < reader.wanted => Ok(()),
        0 => Err(Error::Empty(NothingToDraw::NothingUnread)),
        unread => Err(Error::Empty(NothingToDraw::UnreadIncomplete(unread))),
    }
}
