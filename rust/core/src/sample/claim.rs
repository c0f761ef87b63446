//! Which rows a batch uses, in a table that consumes.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use super::request::Recipe;
use crate::table::Claim;
use crate::table::links::Next;
use crate::table::ring::{Pick, Ring};

/// Each unit uses the row in the slot that was `chosen` for it. An episode's last slice also uses its later rows,
/// which start no slice and would otherwise stay for ever, in the way of every draw.
#[inline]
pub(super) fn of(ring: Ring, recipe: &Recipe, chosen: &[u32], rows: &[Pick], lengths: &[usize]) -> Claim {
    let Some(slices) = recipe.slices.as_ref().filter(|_| ring.layout.uses != 0 && !rows.is_empty()) else {
        return Claim(if ring.layout.uses == 0 {
            Vec::new()
        } else {
            rows.iter().map(|row| row.ticket.0).collect()
        });
    };
    let tickets: HashMap<usize, u64> = rows.iter().map(|row| (row.slot, row.ticket.0)).collect();
    let ticket = |slot: usize| tickets.get(&slot).copied().unwrap_or_else(|| ring.ticket(slot).load(Relaxed));
    let mut used: Vec<u64> = chosen.iter().map(|&slot| ticket(slot as usize)).collect();
    let (reach, mut start) = (recipe.steps.reach, 0);
    for &length in lengths.iter().filter(|_| !reach.across && reach.span == [0; 2]) {
        let slice = &rows[start..start + length];
        if slice.last().is_some_and(|last| ring.next(last.slot) == Next::End) {
            used.extend(slice[1..].iter().filter(|&&row| ring.is_unread(row)).map(|row| row.ticket.0));
        }
        start += if slices.pads() { rows.len() / lengths.len() } else { length };
    }
    Claim(used)
}
